"""What is measured. Each function takes a `Bench` and the size, and most use the session `s`."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from effectagent import (
    Agent,
    Approve,
    State,
    Supply,
    allow,
    ask,
    ask_for,
    open_runtime,
    step,
    tool,
    workflow,
)
from effectagent.domain import ToolResult
from effectagent.kernel import gather
from effectagent.layers import approvals, budget, checkpoints, record, replay
from effectagent.testing import ScriptedModel, World, call
from tests.benchmarks.wide.bench import MODEL


async def look(n: int) -> str:
    """Look up an order."""
    return f"Order {n} has left the warehouse, and is with the courier. " * 4


def agent(*tools, **options):
    return Agent(MODEL, tools=[look, *tools], max_steps=0, **options)


AGENT, CAREFUL = agent(), agent(permissions=[ask("look")])
LEAD, MINDFUL = agent(subagents=[Agent(name="clerk")]), agent("memory")
CODER = agent("read", "edit", "grep", "glob", permissions=[allow("edit")])
COUNT, PRICES = State("count", int, default=0), State("prices", dict[str, int], default={})


def looks(n):
    return [call("look", n=each) for each in range(n)]


def tasks(n):
    return [call("task", agent="clerk", prompt=f"Check order {each}.") for each in range(n)]


def reads(b, n):
    (b.work / "menu.txt").write_text("".join(f"Loaf {each}\n" for each in range(n)))
    b.say(call("read", path="menu.txt", offset=each + 1, limit=1) for each in range(n))


def go(b, who, lines, *layers):
    b.say(lines)
    b.run(who.ask("Go.", session="s", owner="ann"), *layers)
    assert isinstance(b.last, ToolResult) or not lines, b.last.text  # Or the calls were refused.


def prompts(n):
    return (AGENT.ask(f"Where is order {each}?", session="s", owner="ann") for each in range(n))


def steps(b, n):
    go(b, AGENT, looks(n))


def turns(b, n):
    b.say(line for each in looks(n) for line in (each, "It is on its way."))
    b.each(prompts(n))


def undone(b, n):
    """Turns, of which one in ten is taken back."""
    undo = [AGENT.rewind("s")]
    b.each(work for at, each in enumerate(prompts(n)) for work in [each, *undo * (at % 10 == 9)])


def subagents(b, n):
    go(b, LEAD, [tasks(n)], budget(tokens=10**9))


def sessions(b, n):
    b.each(AGENT.ask(f"Where is order {each}?", owner="ann") for each in range(n))


def paused(b, n):
    b.say([looks(n)])
    pausing = b.world.add(approvals(lambda question: "pause"))
    assert len(CAREFUL.ask("Go.", session="s").run_sync(pausing).failure().questions) == n


def decide(b, n):
    b.each(CAREFUL.decide(each, Approve()) for each in b.run(CAREFUL.questions("s")))
    b.run(CAREFUL.resume("s"))


def stream(b, n):
    async def read():
        async with AGENT.stream("Go.", interpreter=b.world) as events:
            async for _ in events:
                pass
        events.result.unwrap()

    b.say(looks(n))
    asyncio.run(read())


def followed(b, n):
    async def chat():
        async with open_runtime(b.world) as runtime:
            for prompt in prompts(n):
                started = (await runtime.start(prompt)).unwrap()
                assert [event async for event in runtime.events("s", after=started.cursor)]

    asyncio.run(chat())


def many_tools(b, n):
    tools = [tool(look, name=f"look_{each}") for each in range(n)]
    b.say([call("look_0", n=0)])
    b.run(Agent(MODEL, tools=tools).ask("Go."))


def huge(b, megabytes):
    async def dump() -> str:
        return "A line of the log, in plain words and no more.\n\n\n\n" * 20_000 * megabytes + "🦭"

    go(b, agent(dump), [call("dump")])


def compact(b, n):
    b.run(AGENT.compact("s"))


def recall(b, n):
    go(b, MINDFUL, [call("recall", query=f"order {n // 2}")])
    assert f"rder {n // 2}" in b.last.text


def recorded(b, n):
    for layer in (record, replay):
        b.say(looks(n))
        b.run(AGENT.ask("Go."), layer(b.folder / "tape"))


def files(b, n):
    for each in range(n):
        path = b.work / f"{each // 500}/{each // 10 % 50}/{each % 10}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"File {each}.\n" * 20)
    (b.work / "top.txt").write_text("Version 0.")


def edit(b, n, version=1):
    change = call("edit", path="top.txt", old=f"Version {version}", new=f"Version {version + 1}")
    go(b, CODER, [change], checkpoints())


def checkpointed(b, n):
    files(b, n)
    edit(b, n, version=0)


def edit_all(b, kilobytes):
    (b.work / "line.txt").write_text("rye, oat, " * 100 * kilobytes)
    go(b, CODER, [call("edit", path="line.txt", old="rye", new="spelt", all=True)])


def run_command(b, n):
    reads(b, n)
    b.command("run Go")


def post(b, n):
    b.say(looks(n))
    b.post(AGENT, {"id": "m", "role": "user", "content": "Go."})


def acp_prompt(b, n):
    async def use(link, folder):
        session = (await link.new_session(**folder)).session_id
        answer = await link.prompt(session_id=session, prompt=[{"type": "text", "text": "Go."}])
        assert answer.stop_reason == "end_turn"

    reads(b, n)
    b.edit(use)


looking = step(look, repeatable=True)


@workflow
def in_order(n: int, pauses: bool = False):
    for each in range(n):
        yield from looking(each)
    if pauses:
        yield from ask_for("Go on?", bool)


@workflow
def together(n: int):
    yield from gather([looking(each) for each in range(n)])


@workflow
def delegating(n: int):
    yield from gather([AGENT.ask(f"Check order {each}.") for each in range(n)], 8)


def waiting(b, n):
    (question,) = in_order.start("s", n, True).run_sync(b.world).failure().questions
    b.run(in_order.decide(question, Supply(True)))


def world(b, n):
    trial = World(ScriptedModel(*looks(n), "Done."), mishaps={f"look #{n}": "crash after"})
    assert trial.run(AGENT.ask("Go.")).unwrap().text == "Done."


def one_turn(b, n):
    turns(b, 1)


def prices(b, n):
    turns(b, 1)
    b.run(PRICES.update("s", lambda _: {f"loaf {each}": each for each in range(n)}))


def puts(b, n):
    b.each(PRICES.put("s", f"loaf {each}", -each) for each in range(n))


def facts(b, n):
    b.each(AGENT.remember(f"Ann has placed order {each}.", owner="ann") for each in range(n))


def counting(b, n):
    b.each(COUNT.update("s", lambda count: count + 1) for _ in range(n))


def sending(b, n):
    b.each(AGENT.send("s", f"And order {each}?") for each in range(n))


def there_and_back(b, n):
    b.each([AGENT.rewind("s", 1), AGENT.redo("s")])


def summarised(b, n):
    steps(b, n + 9)
    compact(b, n)


def acp_load(b, n):
    b.edit(lambda link, folder: link.load_session(session_id="s", **folder))


def events(b, n):
    b.events()


def running(make):
    return lambda b, n: b.run(make(n))


def replying(who, lines):
    return lambda b, n: go(b, who, lines(n))


def program(code):
    return replying(agent("run_code"), lambda n: [call("run_code", code=code.format(n))])


def command(line):
    return lambda b, n: b.command(line.format(folder=b.folder))


@dataclass
class Row:
    name: str  # The size goes in its braces.
    size: int
    work: Callable
    given: Callable = lambda b, n: None  # Fills the store or the workspace, and is not measured.
    reads: bool = False  # The work can be done again on the same store, at the same cost.


def reading(*fields):
    return Row(*fields, reads=True)


GATHERED = "import asyncio\nlen(await asyncio.gather(*[look(n=n) for n in range({})]))"
GREP = replying(CODER, lambda n: [call("grep", pattern="Version")])
REPORT = "sessions show s --html {folder}/page.html"
ROWS = [
    Row("`ask`, {} steps", 50, steps),
    Row("`ask`, {} steps in a small window", 50, replying(agent(context_window=4000), looks)),
    Row("`ask`, {} turns", 30, turns),
    Row("`ask`, {} sessions", 30, sessions),
    Row("`ask`, {} tools", 50, many_tools),
    Row("`ask`, {} calls in a reply", 100, replying(AGENT, lambda n: [looks(n)])),
    Row("`ask`, {} subagents under `budget`", 40, subagents),
    Row("`ask`, {} MB of result with an emoji", 5, huge),
    Row("`stream`, {} steps", 50, stream),
    Row("`start` and `events`, {} turns", 30, followed),
    reading("`resume`, after {} steps", 100, running(lambda n: AGENT.resume("s")), steps),
    Row("`questions` and `decide`, {}", 30, decide, paused),
    Row("`send`, {} messages", 100, sending, one_turn),
    reading("`history`, {} turns", 50, running(lambda n: AGENT.history("s", tools=True)), turns),
    reading("`sessions`, a page of {}", 50, running(lambda n: AGENT.sessions(limit=n)), sessions),
    Row("`fork`, {} subagents", 20, running(lambda n: LEAD.fork("s")), subagents),
    Row("`delete`, {} subagents", 20, running(lambda n: LEAD.delete("s")), subagents),
    Row("`rewind` and `redo`, {} turns", 30, there_and_back, turns),
    Row("`ask`, {} turns, one in ten undone", 20, undone),
    Row("`compact`, {} steps", 50, compact, steps),
    reading("`events`, {} subagents", 100, events, subagents),
    reading("`events`, {} turns, one in ten undone", 20, events, undone),
    Row("`record` and `replay`, {} steps", 30, recorded),
    Row("`recall`, {} steps", 50, recall, summarised),
    Row("`recall`, {} other sessions", 30, recall, sessions),
    Row("`remember`, {} facts", 50, facts),
    Row("`ask`, with {} facts", 50, replying(MINDFUL, lambda n: []), facts),
    Row("`State.update`, {} times", 100, counting, one_turn),
    Row("`State.put`, {} keys", 100, puts, one_turn),
    Row("`State.put`, one of {} keys", 2000, lambda b, n: puts(b, 1), prices),
    Row("Workflow, {} steps", 100, running(lambda n: in_order.start("s", n))),
    Row("Workflow, {} steps gathered", 100, running(lambda n: together.start("s", n))),
    Row("Workflow, {} agents", 20, running(lambda n: delegating.start("s", n))),
    Row("Workflow, resumed after {} steps", 100, running(lambda n: in_order.resume("s")), waiting),
    Row("`World`, {} steps and a crash", 50, world),
    Row("Code mode, {} calls", 50, program("for n in range({}):\n    await look(n=n)")),
    Row("Code mode, {} calls gathered", 50, program(GATHERED)),
    reading("`grep`, {} files", 500, GREP, files),
    Row("`edit` with checkpoints, {} files", 200, edit, checkpointed),
    Row("`edit` all, {} KB in one line", 22, edit_all),
    Row("`effectagent run`, {} steps", 30, run_command),
    reading("`sessions list`, {} sessions", 50, command("sessions list"), sessions),
    reading("`sessions show`, {} subagents", 20, command("sessions show s"), subagents),
    reading("`sessions show --html`, {} steps", 100, command(REPORT), steps),
    reading("`sessions events`, {} steps", 100, command("sessions events s"), steps),
    reading("`sessions export`, {} steps", 100, command("sessions export s"), steps),
    Row("`sessions prune`, {} sessions", 20, command("sessions prune --older-than 0"), sessions),
    Row("AG-UI, {} steps", 30, post),
    reading("AG-UI, reloading {} turns", 50, lambda b, n: b.post(AGENT), turns),
    Row("ACP, {} steps", 20, acp_prompt),
    reading("ACP, loading {} turns", 30, acp_load, turns),
]
