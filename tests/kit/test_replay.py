import asyncio
import json
from functools import partial

import pytest

from effectagent import (
    Agent,
    CompactionConfig,
    State,
    Supply,
    ToolContext,
    allow,
    ask_for,
    defaults,
    open_runtime,
    run_pure,
    run_sync,
    step,
    tool,
    workflow,
)
from effectagent.domain import Instructions, ModelError
from effectagent.kernel import Clock, Entropy, Interpreter, effect, gather, race, service, sleep
from effectagent.layers import approvals, fallback, record, replay
from effectagent.services import Mcp, Model
from effectagent.testing import (
    Diverged,
    FunctionModel,
    ManualClock,
    ScriptedModel,
    call,
    delays,
    doubles,
)
from tests.support import page

AGENT = Agent(
    tools=["read", "write", "task", page], compaction=CompactionConfig(trigger_messages=6)
)


def live(folder):
    def model(request):
        first, last = request.messages[0].text, request.messages[-1]
        if request.purpose != "turn":
            return "Notes."
        if first == "Part 2.":
            return ModelError("broken")
        if request.source.depth:
            return last.text if len(request.messages) > 1 else call("page", n=int(first[5]), size=1)
        if len(request.messages) == 1:
            return [call("task", prompt=f"Part {n}.") for n in range(3)]
        if getattr(last, "name", "") == "task":
            return [call("read", path=f"{folder}/a.txt"), call("write", path="b.txt", content="x")]
        return "Done."

    return FunctionModel(model)


@pytest.fixture
def tape(tmp_path, monkeypatch):
    monkeypatch.setenv("BAKERY_API_KEY", 'sk-"very"-secret')
    folder, path = tmp_path / "first", tmp_path / "run.jsonl"
    folder.mkdir()
    (folder / "a.txt").write_text('key: sk-"very"-secret')
    world = defaults(workspace=folder).provide(Model, live(folder)).add(approvals(lambda _: True))
    answer = run_pure(
        AGENT.ask(f"Look in {folder}."), Interpreter(delays(), world, record(path)), seed=1
    )
    assert answer.unwrap().compactions and (folder / "b.txt").exists()
    return path


def replayed(tape, agent=AGENT, prompt="Look in {}.", seed=0):
    folder = tape.with_name("another folder with a much longer name")
    folder.mkdir(exist_ok=True)
    world = defaults(workspace=folder).provide(Clock, ManualClock(2e9)).add(replay(tape))
    result = run_pure(agent.ask(prompt.format(folder)), world, seed=seed)
    assert list(folder.iterdir()) == []
    return result


@pytest.mark.parametrize("seed", range(8))
def test_a_replay_needs_no_model_and_minds_no_date_folder_or_order(tape, seed):
    assert replayed(tape, seed=seed).unwrap().text == "Done."


def test_a_recording_is_readable_and_holds_no_key(tape):
    text = tape.read_text()
    assert text.startswith('{"effectagent_recording": 2}\n') and "key: [redacted]" in text
    assert "secret" not in text and text.count("Give a subagent a task") == 2  # And a summary.


def test_a_change_fails_with_a_diff(tape):
    with pytest.raises(Diverged, match=r"(?s)session 1 turn.*\n-Look in \*\.\n\+Peek in \*\."):
        replayed(tape, prompt="Peek in {}.")
    with pytest.raises(Diverged, match=r"\+Be terse\."):
        replayed(tape, Agent(prompt="Be terse.", tools=AGENT.tools))
    with pytest.raises(Diverged, match=r"\+tool page: Other"):
        replayed(
            tape,
            Agent(
                tools=[*AGENT.tools[:3], tool(page, description="Other")], permissions=[allow("*")]
            ),
        )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recording_saved_on_windows_replays(tape, encoding):
    tape.write_bytes(("\r\n" + tape.read_text().replace("\n", "\r\n")).encode(encoding))
    assert replayed(tape).unwrap().text == "Done."


@pytest.mark.parametrize("end", ["\n", "\r"])
def test_a_recording_with_sorted_keys_replays(tape, end):
    lines = [json.dumps(json.loads(x), sort_keys=True) for x in tape.read_text().splitlines()]
    tape.write_bytes(end.join(lines).encode())
    assert replayed(tape).unwrap().text == "Done."


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda text: "", "not a recording"),
        (lambda text: "[]", "not a recording"),
        (lambda text: text.replace(": 2}", ": 3}", 1), "newer recording format 3"),
        (lambda text: text.replace(": 2}", ": Infinity}", 1), "not a recording"),
        (lambda text: text[:-20], "damaged at line"),
    ],
)
def test_a_bad_file_is_named(tape, change, problem):
    tape.write_text(change(tape.read_text()))
    with pytest.raises(ValueError, match=problem):
        replay(tape)


def test_only_a_recording_is_overwritten(tape):
    (notes := tape.with_name("notes.txt")).write_text("important")
    with pytest.raises(ValueError, match="choose a new file"):
        record(notes)
    assert notes.read_text() == "important"


def test_a_recording_outlives_a_run_that_gets_no_answer(tape):
    before = tape.read_text()
    run_pure(AGENT.ask("Go."), doubles(ScriptedModel(ModelError("no key"))).add(record(tape)))
    assert tape.read_text() == before
    run_pure(AGENT.ask("Go."), doubles(ScriptedModel("Gone.")).add(record(tape)))
    assert "Look in" not in tape.read_text()
    offline = doubles(ScriptedModel()).add(replay(tape))
    assert run_pure(AGENT.ask("Go."), offline).unwrap().text == "Gone."


def test_a_replay_starts_no_mcp_server(tmp_path):
    class Servers:
        up = True

        def tools(self):
            assert self.up
            return {"mcp__s__page": tool(page, name="mcp__s__page")}

        def instructions(self):
            assert self.up
            return [Instructions("s", "Ask for one page.")]

    servers, path = Servers(), tmp_path / "run.jsonl"
    model = ScriptedModel(call("mcp__s__page", n=1, size=1), "Read.")
    run_pure(Agent().ask("Go."), doubles(model).provide(Mcp, servers).add(record(path))).unwrap()
    assert "Ask for one page." in model.requests[0].system
    servers.up = False
    offline = doubles(ScriptedModel()).provide(Mcp, servers).add(replay(path))
    assert run_pure(Agent().ask("Go."), offline).unwrap().text == "Read."


def test_what_a_recorded_call_does_inside_is_not_replayed(tmp_path):
    async def consult() -> str:
        return (await Agent("p/b").ask("Inner.")).text

    def model(request):
        if request.model == "p/a":
            return ModelError("down", "auth")
        last = request.messages[-1].text
        return call("consult") if last == "One." else f"After {last}"

    def answers(interpreter):
        return [run_pure(agent.ask(text), interpreter).unwrap().text for text in ("One.", "Two.")]

    agent, path = Agent("p/a", tools=[consult]), tmp_path / "run.jsonl"
    recorded = answers(doubles(FunctionModel(model)).add(fallback("p/b"), record(path)))
    replayed = answers(doubles(ScriptedModel()).add(fallback("p/b"), replay(path)))
    assert recorded == replayed == ["After After Inner.", "After Two."]


def test_a_date_in_a_message_counts_and_a_plain_word_is_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "messages")
    path = tmp_path / "run.jsonl"
    run_pure(Agent().ask("Date: 3 March"), doubles(ScriptedModel("Booked.")).add(record(path)))
    with pytest.raises(Diverged, match="17 June"):
        run_pure(Agent().ask("Date: 17 June"), doubles(ScriptedModel()).add(replay(path)))


@pytest.mark.parametrize("exists", [False, True])
def test_only_its_owner_can_read_a_recording(tmp_path, exists):
    tape = tmp_path / "tape.jsonl"
    if exists:
        tape.touch(0o644)
    run_pure(Agent().ask("Go."), doubles(ScriptedModel("Gone.")).add(record(tape))).unwrap()
    assert tape.stat().st_mode & 0o777 == 0o600


def uneven(request):
    """Each answer differs, as a sampled one would, and takes its own time."""
    share = yield from service(Entropy).random()
    yield from sleep(share)
    return f"{request.messages[-1].text[:12]} {share:.6f}"


@effect
def read_then_judge(document):
    note = yield from Agent().ask(f"Read {document}.")
    return (yield from Agent().ask(f"Judge {note.text}")).text


@pytest.mark.parametrize("documents", ["abcde", "aaaaa"])
@pytest.mark.parametrize("run", [run_sync, *(partial(run_pure, seed=n) for n in range(3))])
def test_concurrent_sessions_are_matched_by_their_place(tmp_path, documents, run):
    work, file = gather(map(read_then_judge, documents), 3), tmp_path / "tape"
    said = run_pure(work, doubles(FunctionModel(uneven)).add(record(file)), seed=9).unwrap()
    assert run(work, doubles(ScriptedModel()).add(replay(file))).unwrap() == said


async def by_turns(order, ask):
    """Under `asyncio.gather`, each task asks the same twice. They take their turns in `order`."""
    turns = list(order)

    async def twice(number):
        said = []
        for _ in range(2):
            while turns[0] != number:
                await asyncio.sleep(0)
            said.append((await ask(Agent().ask("Pick one."))).text)
            turns.pop(0)
        return said

    return await asyncio.gather(*map(twice, range(len(order) // 2)))


async def on_one_runtime(order, world):
    async def ask(work):
        return (await runtime.run(work)).unwrap()

    async with open_runtime(world) as runtime:
        return await by_turns(order, ask)


async def on_a_runtime_each(order, world):
    async def ask(work):
        return (await work.run(world)).unwrap()

    return await by_turns(order, ask)


async def in_a_program(order, world):
    async with open_runtime(world) as runtime:
        return (await runtime.run(effect(by_turns)(order, lambda work: work))).unwrap()


@pytest.mark.parametrize("run", [on_one_runtime, on_a_runtime_each, in_a_program])
def test_sessions_with_one_prompt_stay_with_their_asyncio_tasks(tmp_path, run):
    live = doubles(ScriptedModel(*"abcdef")).add(record(file := tmp_path / "tape"))
    said = asyncio.run(run([0, 1, 2, 2, 1, 0], live))
    offline = doubles(ScriptedModel()).add(replay(file))
    assert asyncio.run(run([2, 2, 1, 0, 0, 1], offline)) == said == [[*"af"], [*"be"], [*"cd"]]


def test_a_recording_of_format_1_is_matched_by_its_prompts(tmp_path):
    work, file = gather(map(read_then_judge, "abcde")), tmp_path / "tape"
    said = run_pure(work, doubles(FunctionModel(uneven)).add(record(file))).unwrap()
    lines = [line for line in file.read_text().splitlines()[1:] if '"place"' not in line]
    file.write_text("\n".join(['{"effectagent_recording": 1}', *lines]))
    assert run_pure(work, doubles(ScriptedModel()).add(replay(file))).unwrap() == said


def test_a_recording_covers_the_whole_tree_of_a_workflow(tmp_path):
    done = []

    @step
    def publish(text: str) -> int:
        done.append(text)
        return len(text)

    @step
    def fetch(seconds: int):
        yield from sleep(seconds)
        done.append(seconds)
        if seconds == 1:
            raise LookupError("gone")
        return seconds

    def review(ending):
        notes = yield from gather(map(read_then_judge, "aab"))
        first = yield from race(fetch(9), fetch(2))
        try:
            yield from fetch(1)
        except LookupError as error:
            notes.append(str(error))
        yield from ask_for("Publish?", bool)
        return [first, notes, (yield from publish(notes[0] + ending))]

    def run(world, ending=""):
        flow = workflow(lambda: review(ending), name="review")
        return run_pure(flow.start("r"), world).unwrap()

    live = doubles(FunctionModel(uneven)).add(approvals(lambda _: Supply(True)))
    result = run(live.add(record(file := tmp_path / "tape")))
    done.clear()
    assert run(doubles(ScriptedModel()).add(replay(file))) == result and not done
    with pytest.raises(Diverged, match=r"arguments of session 1 \S+ publish differ"):
        run(doubles(ScriptedModel()).add(replay(file)), "!")


def test_a_workflow_that_is_a_tool_pauses_in_a_replay_too(tmp_path):
    @workflow
    def confirm(order: str):
        return (yield from ask_for(f"Refund {order}?", bool))

    agent = Agent(tools=[confirm])

    def run(world):
        (question,) = run_pure(agent.ask("Go.", session="s"), world).failure().questions
        run_pure(agent.decide(question, Supply(True)), world).unwrap()
        return run_pure(agent.resume("s"), world).unwrap().text

    model = ScriptedModel(call("confirm", order="A7"), "Done.")
    assert run(doubles(model).add(record(tmp_path / "tape"))) == "Done."
    assert run(doubles(ScriptedModel()).add(replay(tmp_path / "tape"))) == "Done."


def test_a_handoff_replays(tmp_path):
    desk = Agent(name="desk", handoffs=[Agent(name="billing", description="Pays.", prompt="Pay.")])
    model, path = ScriptedModel(call("transfer_to_billing"), "Paid."), tmp_path / "run.jsonl"
    run_pure(desk.ask("Refund me."), doubles(model).add(record(path))).unwrap()
    offline = doubles(ScriptedModel()).add(replay(path))
    assert run_pure(desk.ask("Refund me."), offline).unwrap().text == "Paid."


@pytest.mark.parametrize("seed", range(6))
def test_a_replay_changes_states_as_its_tools_and_steps_did(tmp_path, seed):
    total = State("total", tuple[int, list[int]], default=(0, []))

    async def add(context: ToolContext, n: int) -> str:
        await sleep(-n % 3)
        await total.update(context.view.info.root, lambda old: (old[0] + n, [*old[1], n]))
        return "Added."

    @step
    async def close(context: ToolContext) -> str:
        await add(context, 100)
        return context.view.info.id

    @workflow
    async def count() -> str:
        await gather([Agent(tools=[add]).ask(each) for each in "ab"])
        return await close()

    def model(request):
        return [call("add", n=n) for n in range(5)] if len(request.messages) == 1 else "Done."

    def run(*layers):
        program = count.start("count").bind(total.get)
        return run_pure(program, doubles(FunctionModel(model)).add(*layers), seed=seed).unwrap()

    recorded = run(delays(), record(tmp_path / "run.jsonl"))
    assert recorded[0] == 120
    assert run(replay(tmp_path / "run.jsonl"), delays()) == recorded


def test_a_run_that_remembers_a_fact_replays(tmp_path):
    agent, path = Agent(tools=["memory"]), tmp_path / "run.jsonl"
    both = agent.ask("I am vegan.").bind(lambda _: agent.ask("Dinner?"))
    model = ScriptedModel(call("memory", add="Ann is vegan."), "Noted.", "Dal.")
    run_pure(both, doubles(model).add(record(path))).unwrap()
    assert "Ann is vegan." in model.requests[-1].system
    assert run_pure(both, doubles(ScriptedModel()).add(replay(path))).unwrap().text == "Dal."
