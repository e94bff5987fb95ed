"""People in the loop: approvals, edits, refusals, external tools, and messages meanwhile."""

from dataclasses import dataclass

import pytest
from returns.result import Success

from effectagent import (
    Agent,
    Approve,
    Refuse,
    Supply,
    ToolContext,
    ask,
    ask_user,
    deny,
    external,
    tool,
)
from effectagent.core.session.tokens import estimate
from effectagent.domain import (
    Access,
    InvalidAnswer,
    Paused,
    QuestionAsked,
    QuestionClosed,
    RunPaused,
    SessionNotFound,
    StepFinished,
    ToolStarted,
)
from effectagent.features import following
from effectagent.kernel import attempt, gather, service, sleep
from effectagent.layers import approvals, record, replay, store
from effectagent.services.tools import Questions
from effectagent.testing import ScriptedModel, call, delays, doubles
from tests.support import Bench, echo

PAUSE = approvals(lambda _: "pause")
FIVE, HUGE = call("refund", order="A", amount=5), call("refund", order="A", amount=99_999)


@dataclass
class Place:
    city: str


def locate(precise: bool = False) -> Place:
    """Where the user is."""


class Desk(Bench):
    """An agent that must ask before it refunds, and the refunds that it has paid."""

    def __init__(self, *script, needs=None, rules=(), layers=(PAUSE,), more=(), **options):
        super().__init__(*script, layers=layers, **options)
        self.paid = []

        @tool(needs=needs)
        def refund(order: str, amount: int) -> str:
            self.paid.append((order, amount))
            return f"Paid {amount}."

        self.agent = Agent(
            tools=[refund, echo, external(locate), ask_user, *more],
            subagents=[Agent(name="clerk", tools=[refund])],
            permissions=[ask("refund"), *rules],
        )

    def say(self, text="Go.", **options):
        return self.run(self.agent.ask(text, session="s", **options))

    def pause(self, **options):
        paused = self.say(**options).failure()
        assert isinstance(paused, Paused)
        assert list(paused.questions) == self.open()
        return paused.questions[0]

    def open(self):
        return self.run(self.agent.questions("s")).unwrap()

    def decide(self, question, ruling):
        return self.run(self.agent.decide(question, ruling))

    def resume(self, **options):
        return self.run(self.agent.resume("s", **options))


def test_the_first_answer_stands_and_only_it_succeeds():
    desk = Desk(FIVE, "Done.")
    question = desk.pause()
    assert desk.decide(question, "once") == Success(None)
    for _ in range(2):  # Before the refund is paid, and after.
        assert desk.decide(question, Approve()) == Success(None)
        assert isinstance(desk.decide(question, "no").failure(), QuestionClosed)
        assert desk.resume().unwrap().text == "Done."
    assert desk.paid == [("A", 5)]


@pytest.mark.parametrize("line", [FIVE, call("task", agent="clerk", prompt="Pay.")])
def test_a_question_may_be_named_by_its_id(line):
    desk = Desk(line, "Done.", agents={"clerk": [FIVE, "Paid."]})
    id = desk.pause(owner="ann").id
    theirs = desk.run(desk.agent.decide(id, "no", owner="bob"))
    assert isinstance(theirs.failure(), SessionNotFound)
    for unknown in "", "s", f"{id}1", "s:9.9:0":
        assert isinstance(desk.decide(unknown, "no").failure(), QuestionClosed)
    assert isinstance(desk.decide(id, Approve({})).failure(), InvalidAnswer)
    for _ in range(2):  # Before the refund is paid, and after.
        assert desk.run(desk.agent.decide(id, "once", owner="ann")) == Success(None)
        assert isinstance(desk.decide(id, "no").failure(), QuestionClosed)
        desk.resume().unwrap()
    assert desk.paid == [("A", 5)]


@pytest.mark.parametrize("aside", [False, True])
def test_a_later_prompt_closes_a_question(aside):
    desk = Desk(FIVE, "Dropped.", "Dropped.")
    question = desk.pause()
    if aside:
        desk.say("Hello?", aside=True).unwrap()
    assert desk.say("Never mind.").unwrap().text == "Dropped."
    assert isinstance(desk.decide(question, "once").failure(), QuestionClosed)
    assert (desk.paid, desk.open(), desk.view().status) == ([], [], "done")


@pytest.mark.parametrize("seed", range(12))
def test_of_two_approvers_at_once_exactly_one_succeeds(seed):
    desk = Desk(FIVE, "Done.")
    question = desk.pause()
    both = gather([attempt(desk.agent.decide(question, each)) for each in ("once", Refuse("No."))])
    yes, no = (isinstance(each, Success) for each in desk.run(both, delays(), seed=seed).unwrap())
    desk.resume().unwrap()
    assert yes != no and bool(desk.paid) == yes


def test_always_covers_the_arguments_that_were_shown():
    desk = Desk(FIVE, call("refund", amount=5, order="A"), HUGE)
    question = desk.pause()
    assert str(question) == 'refund {"amount": 5, "order": "A"}'
    assert question.always == "refund with exactly these arguments"
    desk.decide(question, "always").unwrap()
    (again,) = desk.resume().failure().questions
    assert again.arguments["amount"] == 99_999 and desk.paid == [("A", 5)] * 2


def test_a_stated_pattern_is_allowed_for_the_session_but_lifts_no_deny():
    orders = [call("refund", order=order, amount=1) for order in ("EU-1", "EU-2", "EU-X", "US-1")]
    desk = Desk(*orders, needs=lambda order: Access("refund", order), rules=[deny("refund:EU-X")])
    question = desk.pause()
    assert question.always == "`refund EU-1`, whatever the other arguments are"
    desk.decide(question, Approve(allow="refund:EU-*")).unwrap()
    assert str(desk.resume().failure().questions[0]) == "refund US-1"
    assert desk.paid == [("EU-1", 1), ("EU-2", 1)]


def test_nobody_is_asked_about_invalid_arguments():
    desk = Desk(call("refund", order="A", amount="lots"), "Sorry.")
    assert desk.say().unwrap().text == "Sorry."
    assert "Invalid arguments" in desk.results()[0].text and not desk.heard(QuestionAsked)


@pytest.mark.parametrize("at_once", [False, True])
def test_edited_arguments_are_what_runs_and_what_is_logged(at_once):
    edit = Approve(arguments={"order": "A", "amount": 3})
    desk = Desk(HUGE, "Done.", layers=[approvals(lambda _: edit) if at_once else PAUSE])
    if at_once:
        desk.say().unwrap()
    else:
        desk.decide(desk.pause(), edit).unwrap()
        desk.resume().unwrap()
    assert desk.paid == [("A", 3)]
    assert [event.call.arguments for event in desk.heard(ToolStarted)] == [
        '{"order": "A", "amount": 3}'
    ]
    assert '"amount": 3}]\nPaid 3.' in desk.results()[0].text
    (shown,) = desk.run(desk.agent.history("s", tools=True)).unwrap()[1].message.calls
    assert shown == desk.heard(ToolStarted)[0].call
    assert edit in [getattr(entry, "decision", None) for entry in desk.log()]


def test_an_edit_is_judged_again():
    desk = Desk(FIVE, "No.", needs=lambda order: Access("refund", order), rules=[deny("refund:B")])
    desk.decide(desk.pause(), Approve({"order": "B", "amount": 5})).unwrap()
    desk.resume().unwrap()
    assert desk.paid == [] and "a rule forbids `refund B`" in desk.results()[0].text


def test_an_edit_that_brings_a_new_kind_of_risk_is_asked_about():
    bench = Bench(call("read", path="a.txt"), files={"a.txt": "a", ".env": "b"}, layers=[PAUSE])
    (first,) = bench.ask(tools=["read"], permissions=[ask("read")]).failure().questions
    bench.run(bench.agent.decide(first, Approve({"path": ".env"}))).unwrap()
    (second,) = bench.run(bench.agent.resume("s")).failure().questions
    assert second.arguments == {"path": ".env"} and second.id != first.id


@pytest.mark.parametrize(
    ("line", "ruling"),
    [
        (FIVE, Approve({"amount": 3})),
        (FIVE, Supply("Paid.")),
        (call("locate"), "once"),
        (call("locate"), Supply({"town": "Oslo"})),
    ],
)
def test_an_answer_that_does_not_fit_leaves_the_question_open(line, ruling):
    desk = Desk(line)
    question = desk.pause()
    assert isinstance(desk.decide(question, ruling).failure(), InvalidAnswer)
    assert desk.open() == [question]


@pytest.mark.parametrize("line", [FIVE, call("locate")])
def test_the_model_sees_the_reason_for_a_refusal(line):
    desk = Desk(line, "I see.")
    desk.decide(desk.pause(), Refuse("Too late.")).unwrap()
    desk.resume().unwrap()
    (result,) = desk.results()
    assert result.is_error and result.text.endswith("The reason: Too late.") and not desk.paid


@pytest.mark.parametrize("layers", [(), [approvals(lambda _: "always")]])
def test_an_external_tool_pauses_until_its_result_is_supplied(layers, tmp_path):
    script = [call("locate"), call("ask_user", question="Which order?")], "Done."
    desk = Desk(*script, layers=[*layers, store(tmp_path / "db")])
    desk.pause()
    where, which = desk.open()
    assert (where.schema["required"], which.message) == (["city"], "Which order?")
    desk.decide(where, Supply(Place("Oslo"))).unwrap()
    desk.decide(where, Supply({"city": "Oslo"})).unwrap()
    assert desk.resume().failure().questions == (which,)
    desk.decide(which, Supply("A")).unwrap()
    desk.resume().unwrap()
    assert [result.text for result in desk.results()] == ['{"city": "Oslo"}', "A"]
    assert len(desk.heard(ToolStarted)) == len(desk.heard(QuestionAsked)) == 2


def test_an_external_tool_may_be_given_for_one_run():
    desk = Desk(call("pick", colour="red"), "Done.", "Again.")
    pick = external("pick", parameters={"type": "object", "properties": {"colour": {}}})
    desk.decide(desk.pause(tools=[pick]), Supply(7)).unwrap()
    desk.resume().unwrap()
    assert desk.results()[0].text == "7"
    desk.say().unwrap()
    offered = ["pick" in [spec.name for spec in request.tools] for request in desk.requests()]
    assert offered == [True, True, False]
    with pytest.raises(ValueError, match="two different tools are named refund"):
        desk.say(tools=[external("refund")])


def test_a_running_tool_may_ask_one_question_after_another():
    async def book(context: ToolContext) -> str:
        day = await service(Questions).ask(context, "Again?", {}, 0)
        hour = await service(Questions).ask(context, "Again?", {}, 1)
        return f"{day.value} {hour.value}"

    desk = Desk(call("book"), "Done.", more=[book], rules=[ask("book")])
    desk.pause()
    for ruling in "once", Supply("Monday"), Supply(9):
        desk.decide(*desk.open(), ruling).unwrap()
        outcome = desk.resume()
    assert outcome.unwrap().text == "Done." and desk.results()[0].text == "Monday 9"


def test_an_answer_that_comes_while_other_calls_run_is_not_missed():
    async def slow() -> str:
        await sleep(5)
        return "Slept."

    desk = Desk([FIVE, call("slow")], "Done.", more=[slow])
    asked = sleep(1).bind(lambda _: desk.agent.questions("s"))
    approving = asked.bind(lambda found: desk.agent.decide(found[0], "once"))
    answer, _ = desk.run(gather([desk.agent.ask("Go.", session="s"), approving])).unwrap()
    assert answer.text == "Done." and desk.paid == [("A", 5)]


@pytest.mark.parametrize("delegated", [False, True])
@pytest.mark.parametrize("durable", [False, True])
def test_the_user_is_answered_while_an_approval_waits(delegated, durable, tmp_path):
    first = call("task", agent="clerk", prompt="Pay.") if delegated else FIVE
    script = [first, call("echo", text="one")], call("echo", text="two"), "Soon.", "Yes.", "Done."
    layers = [PAUSE, store(tmp_path / "db" if durable else None)]
    desk = Desk(*script, agents={"clerk": [FIVE, "Paid."]}, layers=layers)
    question = desk.pause()
    assert desk.say("When?", aside=True).unwrap().text == "Soon."
    assert "still waits" in desk.requests()[-1].messages[1].text
    assert (desk.open(), desk.view().status) == ([question], "paused")
    assert desk.resume().failure().questions == (question,)
    assert desk.say("Sure?", aside=True).unwrap().text == "Yes."
    desk.decide(question, Approve({"order": "A", "amount": 4})).unwrap()
    assert desk.resume().unwrap().text == "Done."
    assert desk.paid == [("A", 4)] and desk.view().status == "done"
    assert [result.name for result in desk.results()] == ["echo", first.name, "echo"]


def test_an_older_approval_goes_on_while_a_newer_one_waits():
    desk = Desk(FIVE, HUGE, "One is paid.", "Both are settled.")
    older = desk.pause()
    (newer,) = desk.say("And more.", aside=True).failure().questions
    desk.decide(older, "once").unwrap()
    assert desk.resume().unwrap().text == "One is paid." and desk.open() == [newer]
    desk.decide(newer, "no").unwrap()
    assert desk.resume().unwrap().text == "Both are settled." and desk.paid == [("A", 5)]


def shown(desk):
    """The latest request: its summary, and the texts of the other messages."""
    summary, *rest = (message.text for message in desk.requests()[-1].messages)
    return summary, rest


def test_a_summary_keeps_what_waits_and_marks_asides_as_answered():
    desk = Desk(FIVE, "Soon.", "Yes.", "Fine.", "Done.", "Bye.")
    (question,) = desk.say("Refund A.").failure().questions
    desk.say("When?", aside=True).unwrap()
    desk.say("Sure?", aside=True).unwrap()
    for _ in range(2):
        desk.run(desk.agent.compact("s")).unwrap()
    desk.say("Well?", aside=True).unwrap()
    summary, rest = shown(desk)
    assert '- refund {"order": "A", "amount": 5} still waits' in summary
    assert "[user]\nWhen?" in summary and "When?" not in rest

    desk.decide(question, "once").unwrap()
    desk.resume().unwrap()
    desk.run(desk.agent.compact("s")).unwrap()
    desk.say("Thanks.").unwrap()
    assert "still waits" not in shown(desk)[0] and desk.paid == [("A", 5)]


def test_only_unanswered_requests_are_active_among_turns_that_wait():
    desk = Desk(FIVE, "Soon.", HUGE, "Yes.", "One is paid.", "Fine.")

    def active():
        view = desk.view()
        return [item.message.text for item in view.history if item.id in view.requests]

    (older,) = desk.say("First.").failure().questions
    desk.say("When?", aside=True).unwrap()
    desk.say("Second.", aside=True).failure()
    desk.say("Sure?", aside=True).unwrap()
    assert active() == ["First.", "Second.", "Sure?"]
    desk.decide(older, "once").unwrap()
    desk.resume().unwrap()
    assert active() == ["First.", "Second."]
    desk.say("Well?", aside=True).unwrap()
    assert active() == ["Second.", "Well?"]


def test_the_list_of_what_waits_is_bounded():
    desk = Desk(*(call("refund", order=f"{n} " * 200, amount=n) for n in range(60)))
    for _ in range(60):
        desk.say("More.", aside=True).failure()
    view = desk.view()
    assert len(desk.open()) == 60
    assert 0 < sum(map(estimate, view.pins.values())) <= view.window // 20


PAY = call("task", agent="clerk", prompt="Pay.")


def rewind(desk):
    desk.run(desk.agent.rewind("s")).unwrap()


@pytest.mark.parametrize("repeatable", [False, True])
def test_rewinding_a_message_that_came_during_a_call_keeps_its_result(repeatable):
    runs = []

    @tool(repeatable=repeatable)
    def build():
        runs.append(1)
        assert len(runs) == 1
        yield from desk.agent.send("s", "And the docs.")
        return "Built."

    desk = Desk(call("build"), "Done.", "Next.", more=[build])
    desk.say().unwrap()
    rewind(desk)
    assert desk.view().calls == ()
    assert desk.say("Other.").unwrap().text == "Next."
    assert [each.text for each in desk.requests()[-1].messages] == ["Go.", "", "Built.", "Other."]


@pytest.mark.parametrize("line", [FIVE, PAY])
def test_rewinding_an_aside_closes_a_call_that_has_run_since(line):
    desk = Desk(line, "Soon.", "Done.", "Next.", agents={"clerk": [FIVE, "Paid."]})
    question = desk.pause()
    desk.say("When?", aside=True).unwrap()
    desk.decide(question, "once").unwrap()
    desk.resume().unwrap()
    rewind(desk)
    assert desk.open() == [] and desk.view().parked == ()
    assert desk.resume().unwrap().text == "Next." and desk.paid == [("A", 5)]
    assert "may have taken effect" in desk.results()[0].text


def test_rewinding_an_aside_leaves_an_unanswered_question_waiting():
    desk = Desk(FIVE, "Soon.", "Done.")
    question = desk.pause()
    desk.say("When?", aside=True).unwrap()
    rewind(desk)
    assert desk.resume().failure().questions == (question,)
    desk.decide(question, "once").unwrap()
    assert desk.resume().unwrap().text == "Done." and desk.paid == [("A", 5)]


def test_an_approved_call_runs_while_a_background_subagent_has_a_question():
    behind = call("task", agent="clerk", prompt="Pay.", background=True)
    desk = Desk(FIVE, behind, "It is on it.", "One is paid.", agents={"clerk": [HUGE]})
    older = desk.pause()
    (newer,) = desk.say("And more.", aside=True).failure().questions
    desk.decide(older, "once").unwrap()
    assert desk.resume().failure().questions == (newer,) and desk.paid == [("A", 5)]


def test_a_run_that_answers_a_message_beside_a_jobs_question_pauses_again():
    behind = call("task", agent="clerk", prompt="Pay.", background=True)
    desk = Desk(behind, "It is on it.", "Soon.", agents={"clerk": [FIVE]})
    desk.pause()
    desk.run(desk.agent.send("s", "When?")).unwrap()
    assert not desk.run(following.at_end("s")).unwrap().at_rest
    desk.resume().failure()
    assert [type(e) for e in desk.events if not e.source.depth][-2:] == [StepFinished, RunPaused]


@pytest.mark.parametrize("close", [lambda desk: desk.say("Never mind."), rewind])
def test_a_subagents_question_is_closed_with_its_task(close):
    desk = Desk(PAY, "Fine.", agents={"clerk": [FIVE]})
    question = desk.pause()
    close(desk)
    assert isinstance(desk.decide(question.id, "always").failure(), QuestionClosed)
    assert desk.view().grants == ()


def test_a_task_that_waits_is_busy_for_an_aside():
    again = call("task", agent="clerk", prompt="Well?", task_id="t1.1")
    desk = Desk(PAY, again, "It waits.", agents={"clerk": [FIVE]})
    question = desk.pause()
    desk.say("When?", aside=True).unwrap()
    assert "is busy" in desk.results()[0].text and desk.open() == [question]


@pytest.mark.parametrize("aside", [False, True])
@pytest.mark.parametrize(
    ("line", "ruling", "said"),
    [
        (call("ask_user", question="Colour?"), Supply("teal"), 'was answered: "teal"'),
        (FIVE, Refuse("Fraud."), "was refused. The reason: Fraud."),
    ],
)
def test_the_model_hears_of_an_answer_that_a_prompt_overtook(line, ruling, said, aside):
    desk = Desk(line, "Fine.")
    desk.decide(desk.pause(), ruling).unwrap()
    desk.say("Well?", aside=aside).unwrap()
    assert desk.requests()[-1].messages[-2].text.endswith(said)


def test_no_run_sees_a_message_once_every_turn_is_rewound():
    desk = Desk("Hello.")
    desk.say().unwrap()
    rewind(desk)
    assert desk.run(following.at_end("s")).unwrap().at_rest
    assert desk.run(desk.agent.send("s", "Hi.")).unwrap() is False


def test_send_says_whether_a_run_will_see_the_message():
    desk = Desk(FIVE, "Done.", "Hello.")
    question = desk.pause()
    assert desk.run(desk.agent.send("s", "Hurry.")).unwrap() is True
    desk.decide(question, "once").unwrap()
    desk.resume().unwrap()
    assert desk.requests()[-1].messages[-1].text == "Hurry."
    assert [desk.run(desk.agent.send("s", "Hi.")).unwrap() for _ in range(2)] == [False, False]


def test_an_edit_is_recorded_and_replayed(tmp_path):
    edit = approvals(lambda _: Approve({"order": "A", "amount": 3}))
    desk = Desk(HUGE, "Done.", layers=[edit, record(tmp_path / "tape")])
    desk.say().unwrap()
    replaying = doubles(ScriptedModel()).add(replay(tmp_path / "tape"))
    assert desk.agent.ask("Go.").run_sync(replaying).unwrap().text == "Done."


@pytest.mark.parametrize("delegated", [False, True])
def test_a_stale_id_approves_nothing_in_a_new_session_of_the_same_name(delegated):
    task = call("task", agent="clerk", prompt="Pay.")
    desk = Desk(task, task, agents={"clerk": [FIVE, HUGE]}) if delegated else Desk(FIVE, HUGE)
    stale = desk.pause().id
    desk.run(desk.agent.delete("s")).unwrap()
    question = desk.pause()
    assert isinstance(desk.decide(stale, "once").failure(), QuestionClosed)
    assert desk.open() == [question]
