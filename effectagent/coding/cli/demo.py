"""`effectagent demo`. Each claim at its end is checked against what the run really did."""

import json
import os
import posixpath
import random
import re
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Annotated, TypeVar

from attrs import astuple, evolve, frozen
from typer import Argument

from effectagent import Agent, CompactionConfig, defaults, domain, run_sync
from effectagent.backends.local.project import LocalProject
from effectagent.coding.cli.display import Display
from effectagent.coding.cli.options import database, db_flag, option, workspace
from effectagent.coding.cli.output import DIM, GREEN, RED, complain, line, note, plural, value_of
from effectagent.domain import ModelRequest, RunError, ToolCall, ToolResult, UserMessage
from effectagent.domain.log import Replied, Returned, Summarized
from effectagent.kernel import Effect, Layer, around, provide, service
from effectagent.layers import on_event
from effectagent.services import Model, Project, Sessions, Store, ToolContext, ToolOutput, Tools
from effectagent.testing import FunctionModel, StrictModel
from effectagent.testing.models import Line, call

T = TypeVar("T")
_WINDOW = 16_000
# Even the survey of an empty folder has seven messages, so there is always a compaction to see.
AGENT = Agent(
    "demo/rules",
    tools=["read", "glob", "grep", "task"],
    compaction=CompactionConfig(trigger_messages=7, keep_messages=2),
)
ORDER = "From now on, put {} in the title of every report."
SURVEY = "Survey this folder."
FOLLOW_UP = "That is no longer in your context, so look it up: how does this file start? "
_FILES, _LINES = 4, 120
_ORDER = re.compile(f"^{ORDER.format('(.+)')}$", re.MULTILINE)
_ROW = re.compile(r"^[^[\n].*", re.MULTILINE)  # A tool's own remarks are in brackets.
_NOTE = re.compile(r"^Note: (.*)$", re.MULTILINE)
_QUEUE = re.compile(r"^To read: (\[.*\])$", re.MULTILINE)


@frozen
class Stage:
    folder: str
    db: str
    tally: str  # A file apart from the store, so that the store is not its own witness.

    def run(self, work: Effect[T, RunError], *layers: Layer) -> T:
        display = Display()

        def show(event: domain.Event) -> None:
            if not isinstance(event, domain.TextDelta | domain.StepStarted):  # They would bury it.
                display(event)

        interpreter = defaults(workspace=self.folder, db=self.db).add(
            provide(Model).value(StrictModel(FunctionModel(survey), _WINDOW)),
            # The folder's own instructions and skills might not fit so small a window.
            provide(Project).value(LocalProject(self.folder, discover=False)),
            on_event(show),
            around(Tools.run)(self._counted),
            *layers,
        )
        return value_of(run_sync(work, interpreter))

    def finished(self) -> list[str]:
        """Each call that has run to its end, as often as it has."""
        return Path(self.tally).read_text().splitlines()

    async def _counted(self, inner: Tools, call: ToolCall, context: ToolContext) -> ToolOutput:
        try:
            return await inner.run(call, context)
        finally:
            with open(self.tally, "a") as file:
                print(json.dumps([call.name, call.arguments]), file=file)


def demo(
    folder: Annotated[Path | None, Argument(metavar="[DIR]", help="By default, this one.")] = None,
    db: str | None = option("--db PATH", "Keep the session here, to look at later."),
) -> None:
    """See a run compacted, killed and resumed. Needs no key, and changes nothing in the folder."""
    folder = workspace(folder)
    kept = database(db) if db and db != ":memory:" else None  # Two processes share no memory.
    with tempfile.TemporaryDirectory() as scratch:
        session = _tour(Stage(str(folder), kept or f"{scratch}/demo.db", f"{scratch}/calls"))
    if kept:
        note(f"\nSee it again: effectagent sessions show {session} {db_flag(kept)}", DIM)
    note("\nNext, with a real model: effectagent run 'your task' --model PROVIDER/NAME", DIM)


def _tour(stage: Stage) -> str:
    """Tell the story, and give the id of its session."""
    note("The model is a rule-based double that knows only what each request holds.", DIM)
    note("The tools, the store, the compactions and the kill are real.", DIM)

    ticket = f"OPS-{random.randint(1000, 9999)}"
    order = ORDER.format(ticket)
    note(f'\n1. You give an order: "{order}"')
    session = stage.run(AGENT.ask(order)).session

    status = _survey_until_killed(stage, session)
    finished = stage.finished()

    note(f"\n4. Process {os.getpid()} resumes the session from the store.")
    answer = stage.run(AGENT.resume(session))
    Display().answer(answer.text)
    view = stage.run(service(Sessions).view(session))
    entries = [record.entry for record in stage.run(service(Store).read(session))]
    summaries = [entry.summary for entry in entries if isinstance(entry, Summarized)]
    once = all(stage.finished().count(each) == 1 for each in finished)

    replies = [entry.reply.message for entry in entries if isinstance(entry, Replied)]
    failed = {e.result.call_id for e in entries if isinstance(e, Returned) and e.result.is_error}
    for made in (made for reply in replies for made in reply.calls):
        if made.name == "read" and made.id not in failed and not view.history.has_call(made.id):
            path = json.loads(made.arguments)["path"]
            note(f"\n5. {line(path)} has left the context, but the model can `recall` it.")
            asked = evolve(AGENT, compaction=True).ask(FOLLOW_UP + path, session=session)
            Display().answer(stage.run(asked).text)
            break

    held = any(item.message.text == order for item in view.history) or ticket in str(summaries)
    gone = f"The first turn is gone after {plural(len(summaries), 'compaction')}"
    obeyed = ticket in answer.text.partition("\n")[0]
    claims = {
        f"{gone}, and the model's summaries omit the order.": not held,
        f"The order was still obeyed: the report's title has {ticket}.": obeyed,
        "One process died of SIGKILL, and another finished its run.": status == -signal.SIGKILL,
        f"{len(finished)} tool calls had finished before the kill, and none ran again.": once,
    }
    note("\nChecked in this run:")
    for claim, holds in claims.items():
        note(f"  {'ok' if holds else 'FAILED'}  {claim}", GREEN if holds else RED)
    if not all(claims.values()):
        raise RunError("a check of the demo failed, which is a bug in effectagent")
    return session


def _survey_until_killed(stage: Stage, session: str) -> int:
    """Start the survey in another process, kill that, and give its exit status."""
    with subprocess.Popen(
        # It imports from where this process does, and not from the folder that it stands in.
        [sys.executable, "-P", "-m", __name__],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # Ctrl-C is for this process, which then ends the other.
    ) as victim:
        assert victim.stdin and victim.stdout
        try:
            note(f'\n2. Process {victim.pid} takes the next turn: "{SURVEY}"')
            print(json.dumps([session, *astuple(stage)]), file=victim.stdin, flush=True)
            if not victim.stdout.readline():
                raise RunError("the survey ended before it could be killed")
        finally:
            victim.kill()
    note(f"\n3. kill -9 {victim.pid}, while its subagent is still at work.")
    return victim.returncode


@around(Model.complete)
def stall(inner: Model, request: ModelRequest) -> Effect[domain.Reply, domain.ModelError]:
    """Keep the subagent waiting for its second reply, so the kill lands in the middle of a call."""
    if request.source.depth and isinstance(request.messages[-1], ToolResult):
        print("now", flush=True)
        sys.stdin.read()
        os._exit(1)  # The demo itself has gone, so nobody is left to do the killing.
    return inner.complete(request)


def survey(request: ModelRequest) -> Line:
    """The demo's model: no language model, but rules that react to what the request holds.

    Like a real model it remembers nothing between calls. It writes notes in its replies, and its
    summaries keep them, so the survey comes out whole only if compaction works. They leave out the
    user's order, as a real summary may, so it is obeyed only if the runtime carries it.
    """
    last = request.messages[-1]
    said = "\n".join(m.text for m in request.messages if not isinstance(m, ToolResult))
    notes, queues = list(dict.fromkeys(_NOTE.findall(said))), _QUEUE.findall(said)
    queue: list[str] = json.loads(queues[-1]) if queues else []
    if request.purpose != "turn":
        return _written(notes, queue)
    match last:
        case UserMessage() if request.source.depth:
            return call("grep", pattern=r"\b(TODO|FIXME)\b", glob="./*")
        case UserMessage() if _ORDER.fullmatch(last.text):
            return "Understood."
        case UserMessage() if last.text.startswith(FOLLOW_UP):
            made = call("read", path=last.text.removeprefix(FOLLOW_UP), limit=_LINES)
            return call("recall", query=made.arguments)
        case ToolResult(name="grep"):
            places = re.findall(r"^(.+?:\d+):", last.text, re.MULTILINE)
            count = "at least " * ("\n[" in last.text) + f"{len(places)} TODO or FIXME markers"
            first = f", first at {places[0]}" if places else ""
            return "the search failed" if last.is_error else f"{count} at the top level{first}"
        case ToolResult(name="recall"):
            if found := re.match(r'\[id="a(\d+)"', last.text):  # The call. Its result comes next.
                return call("recall", id=f"t{found[1]}.1")
            return f"From the stored log: {last.text.partition(chr(10))[0][:200]}"
        case ToolResult(name="task"):
            notes.append(f"the explore subagent says: {_ROW.findall(last.text)[0]}")
            return "\n- ".join([" ".join(["Survey", *_ORDER.findall(said)[:1]]) + ":", *notes])
        case ToolResult(name="glob"):
            notes, queue = _listed(last)
        case ToolResult():
            notes, queue = [_read(last, queue[0])], queue[1:]
        case _ if not queues:
            return ["To read: []", call("glob", pattern="./{*,*/*}")]  # Quick in a huge tree too.
    explore = call("task", agent="explore", prompt="Count the TODOs at the top level.")
    return [_written(notes, queue), call("read", path=queue[0], limit=_LINES) if queue else explore]


def _written(notes: list[str], queue: list[str]) -> str:
    left = json.dumps(queue, ensure_ascii=False)
    return "".join(f"Note: {each}\n" for each in notes) + f"To read: {left}"


def _listed(result: ToolResult) -> tuple[list[str], list[str]]:
    """A note on the files that there are, and those to read."""
    if result.is_error or (paths := _ROW.findall(result.text)) in ([], ["No files match."]):
        return ["the files could not be listed" if result.is_error else "there are no files"], []
    kinds = Counter(posixpath.splitext(path)[1] or "no extension" for path in paths)
    common = ", ".join(f"{kind} ({count})" for kind, count in kinds.most_common(3))
    paths.sort(key=lambda p: ("readme" not in p.lower(), p.count("/"), p.startswith(".")))
    count = "over " * ("\n[" in result.text) + plural(len(paths), "file")
    chosen = [path for path in paths if len(path) < 60][:_FILES]
    return [f"{count} in the top two levels, mostly {common}"], chosen


def _read(result: ToolResult, path: str) -> str:
    rows = re.findall(r"^\d+\t(.*)", result.text, re.MULTILINE)
    if result.is_error or not rows:
        return f"{path} has no text to read"
    first = next((text.strip() for text in rows if re.search(r"\w", text)), "")
    size = "over " * ("[More follows" in result.text) + plural(len(rows), "line")
    return f"{path}, {size}: {first[:50]}"


if __name__ == "__main__":  # The process that the demo kills. It says on stdout when to.
    session, *stage = json.loads(sys.stdin.readline())
    try:
        Stage(*stage).run(AGENT.ask(SURVEY, session=session), stall)
    except RunError as error:
        sys.exit(complain(error))
