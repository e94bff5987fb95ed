"""`effectagent demo`. Each claim at its end is checked against what the run really did."""

from __future__ import annotations

import json
import os
import random
import shlex
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Annotated, TypeVar

import typer
from attrs import astuple, evolve, frozen
from typer import Argument, Option

from effectagent import Agent, CompactionConfig, run_sync
from effectagent.backends.local.project import LocalProject
from effectagent.coding.cli.display import Display
from effectagent.coding.cli.options import database, workspace
from effectagent.coding.cli.output import DIM, FAILED, GREEN, RED, line, note, stop, value_of
from effectagent.coding.cli.surveyor import FOLLOW_UP, ORDER, SURVEY, survey
from effectagent.domain import (
    Event,
    ModelError,
    ModelRequest,
    Reply,
    RunError,
    StepStarted,
    TextDelta,
    ToolCall,
    ToolError,
    ToolResult,
    View,
)
from effectagent.domain.log import Replied, Summarized
from effectagent.kernel import Do, Effect, Layer, around, provide, service
from effectagent.layers import on_event
from effectagent.presets import defaults
from effectagent.services import Model, Project, Sessions, Store, ToolContext, ToolOutput, Tools
from effectagent.testing import FunctionModel, StrictModel

T = TypeVar("T")
_WINDOW = 16_000
# Even the survey of an empty folder has seven messages, so there is always a compaction to see.
AGENT = Agent(
    "demo/rules",
    tools=["read", "glob", "grep", "task"],
    compaction=CompactionConfig(trigger_messages=7, keep_messages=2),
)


@frozen
class Stage:
    folder: str
    db: str
    tally: str  # A file apart from the store, so that the store is not its own witness.

    def run(self, work: Effect[T, RunError], *layers: Layer) -> T:
        display = Display()

        def show(event: Event) -> None:
            if not isinstance(event, TextDelta | StepStarted):  # They would bury the story.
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

    def calls(self, state: str) -> Counter[tuple[str, str]]:
        """How often each tool has "started", "succeeded" or "failed" with the same arguments."""
        rows = map(json.loads, Path(self.tally).read_text().splitlines())
        return Counter((name, arguments) for each, name, arguments in rows if each == state)

    def _counted(
        self, inner: Tools, call: ToolCall, context: ToolContext
    ) -> Do[ToolOutput, ToolError | RunError]:
        self._note("started", call)
        state = "failed"
        try:
            output = yield from inner.run(call, context)
            state = "failed" if output.is_error else "succeeded"
            return output
        finally:
            self._note(state, call)

    def _note(self, state: str, call: ToolCall) -> None:
        with open(self.tally, "a") as file:
            print(json.dumps([state, call.name, call.arguments]), file=file)


def demo(
    folder: Annotated[Path | None, Argument(metavar="[DIR]", help="By default, this one.")] = None,
    db: Annotated[str | None, Option(help="Keep the session here, to look at later.")] = None,
) -> None:
    """See a run compacted, killed and resumed. Needs no key, and changes nothing in the folder."""
    folder = workspace(folder)
    kept = database(db) if db and db != ":memory:" else None  # Two processes share no memory.
    with tempfile.TemporaryDirectory() as scratch:
        session = _tour(Stage(str(folder), kept or f"{scratch}/demo.db", f"{scratch}/calls"))
    if kept:
        where = "URL" if "://" in kept else shlex.quote(kept)  # A URL may hold a password.
        note(f"\nSee it again: effectagent sessions show {session} --db {where}", DIM)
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
    finished = stage.calls("succeeded") + stage.calls("failed")

    note(f"\n4. Process {os.getpid()} resumes the session from the store.")
    answer = stage.run(AGENT.resume(session))
    Display().answer(answer.text)
    view = stage.run(service(Sessions).view(session))
    entries = [record.entry for record in stage.run(service(Store).read(session))]
    summaries = [entry.summary for entry in entries if isinstance(entry, Summarized)]
    started = stage.calls("started")
    _recall(stage, view, [entry for entry in entries if isinstance(entry, Replied)])

    forgotten = all(item.message.text != order for item in view.history) and not any(
        ticket in summary for summary in summaries
    )
    compactions = f"{len(summaries)} compaction{'s' * (len(summaries) != 1)}"
    claims = {
        f"The first turn is gone after {compactions}, and the model's summaries omit the order.": (
            forgotten
        ),
        f"The order was still obeyed: the report's title has {ticket}.": (
            ticket in answer.text.partition("\n")[0]
        ),
        "One process died of SIGKILL, and another finished its run.": status == -signal.SIGKILL,
        f"{len(finished)} tool calls had finished before the kill, and none of them ran again.": (
            all(started[each] == 1 for each in finished)
        ),
    }
    note("\nChecked in this run:")
    for claim, holds in claims.items():
        note(f"  {'ok' if holds else 'FAILED'}  {claim}", GREEN if holds else RED)
    if not all(claims.values()):
        stop("a check of the demo failed, which is a bug in effectagent", FAILED)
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
                stop("the survey ended before it could be killed", FAILED)
        finally:
            victim.kill()
    note(f"\n3. kill -9 {victim.pid}, while its subagent is still at work.")
    return victim.returncode


def _recall(stage: Stage, view: View, replies: list[Replied]) -> None:
    """Ask about the first file that was read, if a compaction has taken it out of the context."""
    for call in (call for each in replies for call in each.reply.message.calls):
        read = call.name == "read" and stage.calls("succeeded")[call.name, call.arguments]
        if read and not view.history.has_call(call.id):
            path = json.loads(call.arguments)["path"]
            note(f"\n5. {line(path)} has left the context, but the model can `recall` it.")
            asked = evolve(AGENT, compaction=True).ask(FOLLOW_UP + path, session=view.info.id)
            return Display().answer(stage.run(asked).text)
    return None


@around(Model.complete)
def stall(inner: Model, request: ModelRequest) -> Effect[Reply, ModelError]:
    """Keep the subagent waiting for its second reply, so the kill lands in the middle of a call."""
    if request.source.depth and isinstance(request.messages[-1], ToolResult):
        print("now", flush=True)
        sys.stdin.read()
        os._exit(1)  # The demo itself has gone, so nobody is left to do the killing.
    return inner.complete(request)


if __name__ == "__main__":  # The process that the demo kills. It says on stdout when to.
    session, *stage = json.loads(sys.stdin.readline())
    try:
        Stage(*stage).run(AGENT.ask(SURVEY, session=session), stall)
    except typer.Exit as stopped:
        sys.exit(stopped.exit_code)
