"""Dependencies, prompt functions, validators and files, also across crashes."""

from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, pairwise

import pytest

from effectagent import Agent, Approve, Refuse, Retry, Supply, ToolContext, ask, ask_user, run_pure
from effectagent.backends.local import attachments as files
from effectagent.backends.stores.memory import MemoryStore
from effectagent.domain import Image, InvalidOutput, RunEnded
from effectagent.kernel import gather, intercept, service, sleep
from effectagent.layers import approvals
from effectagent.presets import encode_entry
from effectagent.services.tools import Questions
from effectagent.testing import FunctionModel, ScriptedModel, call, crash_everywhere, doubles
from effectagent.testing.faults import Crashed, Fuse
from tests.support import Bench, echo

PAUSE = approvals(lambda _: "pause")


@dataclass
class Shop:
    name: str
    key: str = "a-secret-key"
    paid: list[int] = field(default_factory=list)


@dataclass
class Total:
    cents: int


async def refund(context: ToolContext[Shop], amount: int) -> str:
    context.deps.paid.append(amount)
    return f"{context.deps.name} paid {amount}."


async def modest(context: ToolContext[Shop], total: Total) -> None:
    if total.cents > 10:
        raise Retry(f"{context.deps.name} pays at most 10.")


def test_dependencies_reach_tools_prompts_validators_and_subagents_but_not_the_log():
    def signed(context, text):
        return text.endswith(context.deps.name)

    async def clerking(context):
        return f"Clerk of {context.deps.name}."

    clerk = Agent(name="clerk", tools=[refund], prompt=clerking, validate=signed)
    agent = Agent(deps=Shop, subagents=[clerk], prompt=lambda c: f"Serve {c.deps.name}.")
    lines = [call("refund", amount=5), "Paid.", "Paid. Acme"]
    bench = Bench(call("task", agent="clerk", prompt="Pay."), "Done.", agents={"clerk": lines})
    shop = Shop("Acme")
    bench.run(agent.ask("Go.", session="s", deps=shop)).unwrap()
    assert shop.paid == [5] and bench.results()[0].text.startswith("Paid. Acme")
    assert {r.system.split("\n")[0] for r in bench.requests()} == {"Serve Acme.", "Clerk of Acme."}
    assert shop.key not in "".join(map(encode_entry, bench.log() + bench.log("s/t1.1")))


def test_runs_at_once_keep_their_own_dependencies():
    def reply(request):
        yield from sleep(1)
        return request.messages[-1].text if len(request.messages) > 1 else call("refund", amount=1)

    agent, names = Agent(deps=Shop, tools=[refund]), ["A", "B", "C"]
    runs = gather([agent.ask("Go.", deps=Shop(name)) for name in names])
    answers = run_pure(runs, doubles(FunctionModel(reply)), seed=1).unwrap()
    assert [answer.text for answer in answers] == [f"{name} paid 1." for name in names]


def test_an_agent_run_by_a_tool_has_its_own_dependencies():
    async def consult(context: ToolContext[Shop]) -> str:
        await Agent(deps=Shop, tools=[refund]).ask("Pay.", deps=inner)
        return context.deps.name

    inner, outer = Shop("In"), Shop("Out")
    bench = Bench(call("consult"), call("refund", amount=1), "Paid.", "Done.")
    bench.run(Agent(deps=Shop, tools=[consult]).ask("Go.", deps=outer)).unwrap()
    assert (inner.paid, outer.paid, bench.results()[0].text) == ([1], [], "Out")


def test_missing_dependencies_fail_before_anything_happens():
    bench, agent = Bench(), Agent(deps=Shop, tools=[refund])
    for work in agent.ask("Go.", session="s"), agent.resume("s"), agent.compact("s"):
        assert "pass it deps=" in bench.run(work).failure().message
    assert bench.requests() == []


@pytest.mark.parametrize(
    ("options", "given", "problem"),
    [
        ({"tools": [refund]}, None, "refund needs dependencies: declare the agent with deps=Shop"),
        ({"tools": [refund], "deps": Total}, Total(1), "needs Shop .* has deps=Total"),
        ({"subagents": [Agent(name="clerk", deps=Shop)]}, None, "subagent clerk needs"),
        ({}, Shop("A"), "declare the agent with deps=Shop"),
    ],
)
def test_dependencies_that_do_not_match_are_refused(options, given, problem):
    with pytest.raises(TypeError, match=problem):
        Agent(**options).ask("Go.", deps=given)


def test_an_answer_is_final_only_once_it_is_valid_and_its_schema_stays_out_of_the_message():
    bench = Bench("Lots.", '{"cents": 99}', '{"cents": 9}')
    work = Agent(deps=Shop, validate=modest).ask("Sum?", session="s", output=Total, deps=Shop("A"))
    assert bench.run(work).unwrap().value == Total(9)
    assert [event.answer.text for event in bench.heard(RunEnded)] == ['{"cents": 9}']
    last = bench.requests()[-1]
    assert (last.messages[0].text, bench.view().info.title) == ("Sum?", "Sum?")
    assert "A pays at most 10" in last.messages[-1].text
    assert '"cents"' in last.system and last.output_schema["required"] == ["cents"]


@pytest.mark.parametrize("retries", [0, 2])
def test_retries_have_a_set_count(retries):
    bench = Bench(*["No."] * (retries + 1))
    error = bench.ask(validate=lambda text: text != "No.", output_retries=retries).failure()
    assert isinstance(error, InvalidOutput) and len(bench.requests()) == retries + 1
    assert bench.view().answer is None


def test_a_validator_that_returns_something_else_is_a_mistake():
    with pytest.raises(TypeError, match="return None, or raise Retry"):
        Bench("Yes.").ask(validate=lambda text: "Too short.")


@pytest.mark.parametrize("aside", [False, True])
def test_resuming_never_skips_a_check(aside):
    script = call("echo", text="a"), *['{"cents": 0}'] * aside, '{"cents": 1}'
    bench = Bench(*script, layers=[PAUSE])
    options = {"tools": [echo], "permissions": [ask("echo")]}
    agent = Agent(**options, validate=lambda _: None)
    (question,) = bench.run(agent.ask("Sum?", session="s", output=Total)).failure().questions
    if aside:
        bench.run(agent.ask("Well?", session="s", aside=True)).unwrap()
    bench.run(agent.decide(question, "once")).unwrap()
    before = bench.log()
    assert "output=" in bench.run(agent.resume("s")).failure().message
    assert "validate=" in bench.run(Agent(**options).resume("s", output=Total)).failure().message
    assert bench.log() == before
    assert bench.run(agent.resume("s", output=Total)).unwrap().value == Total(1)


def test_a_finished_run_can_be_asked_for_structure():
    bench = Bench("Nine.", '{"cents": 9}')
    bench.ask().unwrap()
    assert bench.run(bench.agent.resume("s", output=Total)).unwrap().value == Total(9)


def test_a_message_during_the_check_withdraws_the_draft():
    async def slow(text):
        await sleep(2)

    bench, agent = Bench("First.", "Second."), Agent(validate=slow)
    sending = sleep(1).bind(lambda _: agent.send("s", "More."))
    answer, seen = bench.run(gather([agent.ask("Go.", session="s"), sending])).unwrap()
    assert (answer.text, seen) == ("Second.", True)


@pytest.mark.parametrize(("tools", "told"), [([echo], False), (["read"], True), (["bash"], True)])
def test_only_an_agent_with_a_file_or_shell_tool_is_told_the_folder(tools, told):
    bench = Bench("Hello.")
    bench.ask(tools=tools)
    assert ("/workspace" in bench.requests()[0].system) == told


def test_files_go_with_the_prompt(tmp_path):
    (path := tmp_path / "Receipt.PDF").write_bytes(b"%PDF-1.7")
    bench = Bench("Read.")
    bench.run(Agent().ask("?", files=[path, Image("image/PNG; x=1", b"png")])).unwrap()
    expected = Image("application/pdf", b"%PDF-1.7"), Image("image/png", b"png")
    assert bench.requests()[0].messages[0].images == expected
    with pytest.raises(TypeError, match="list of Path"):
        Agent().ask("?", files=[str(path)])
    address = Image("image/png", "data:image/png;base64,cG5n")
    assert "base64" in bench.run(Agent().ask("?", files=[address])).failure().message


@pytest.mark.parametrize(
    ("name", "size", "problem"),
    [
        ("gone.pdf", None, "No such file"),
        ("notes.bin", 99, "no picture, PDF or text"),
        ("blank.png", 0, "empty"),
        ("huge.pdf", files.MAX_BYTES + 1, "larger than 50 MB"),
    ],
)
def test_a_file_that_cannot_be_sent_is_refused(name, size, problem, tmp_path):
    if size is not None:
        with open(tmp_path / name, "wb") as file:
            file.truncate(size)
    assert problem in Bench().run(Agent().ask("?", files=[tmp_path / name])).failure().message


async def book(context: ToolContext) -> str:
    return (await service(Questions).ask(context, "Which day?", {})).value


def _ruling(question):
    if question.schema is not None:
        return Supply("Monday")
    return Approve({"amount": 3}) if question.arguments["amount"] < 99 else Refuse("Too much.")


@pytest.mark.parametrize(
    ("line", "person", "paid"),
    [
        (call("refund", amount=5), PAUSE, {3}),
        (call("refund", amount=5), approvals(_ruling), {3}),
        (call("book"), PAUSE, set()),
        ([call("refund", amount=99), call("ask_user", question="When?")], PAUSE, set()),
        (call("task", agent="clerk", prompt="Pay."), PAUSE, {3}),
    ],
    ids=["edited later", "edited at once", "asked by a tool", "refused and supplied", "subagent"],
)
@pytest.mark.slow
def test_a_crash_anywhere_loses_no_answer_and_pays_nothing_twice(line, person, paid):
    family = {"tools": [refund, book, ask_user], "subagents": [Agent(name="clerk", tools=[refund])]}
    agent = Agent(deps=Shop, permissions=[ask("refund")], **family)
    shop, marks, clerk = Shop("A"), [], [call("refund", amount=5), "Paid."]

    def world():
        marks.append(len(shop.paid))
        return doubles(ScriptedModel(line, "Done.", agents={"clerk": clerk})).add(person)

    outcomes = crash_everywhere(agent, "Go.", world, deps=shop, decide=_ruling)
    assert {outcome.unwrap().text for outcome in outcomes} == {"Done."}
    assert set(shop.paid) == paid and max(b - a for a, b in pairwise(marks)) == len(paid)


def test_a_crash_anywhere_lets_no_invalid_answer_through():
    def world():
        return doubles(ScriptedModel('{"cents": 99}', '{"cents": 3}'))

    agent = Agent(deps=Shop, validate=modest)
    outcomes = crash_everywhere(agent, "Sum?", world, deps=Shop("A"), output=Total)
    assert {outcome.unwrap().value.cents for outcome in outcomes} == {3}


def test_a_crash_anywhere_in_an_aside_keeps_the_approval():
    def reply(request):
        last = request.messages[-1].text
        return {"Go.": call("refund", amount=5), "When?": "Soon."}.get(last, "Done.")

    agent = Agent(deps=Shop, tools=[refund], permissions=[ask("refund")])

    def run(work, store, *layers):
        return run_pure(work, doubles(FunctionModel(reply), store=store).add(PAUSE, *layers))

    for at in count(1):
        shop, store = Shop("A"), MemoryStore()
        (question,) = run(agent.ask("Go.", session="s", deps=shop), store).failure().questions
        with suppress(Crashed):
            aside = agent.ask("When?", session="s", deps=shop, aside=True)
            run(aside, store, intercept(Fuse(at, True)))
            break
        store = store.reopened()
        run(agent.decide(question, "once"), store).unwrap()
        assert run(agent.resume("s", deps=shop), store).unwrap().text == "Done."
        assert shop.paid == [5]
    assert at > 20
