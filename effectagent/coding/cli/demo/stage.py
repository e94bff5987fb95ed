"""What the demo's two processes share: the agent, its interpreter, and a tally of its calls."""

from __future__ import annotations

import json
import os
import sys
from collections import Counter
from pathlib import Path
from typing import TypeVar

import typer
from attrs import frozen
from returns.result import Failure

from effectagent import Agent, CompactionConfig, run_sync
from effectagent.backends.local.project import LocalProject
from effectagent.coding.cli.demo.surveyor import SURVEY, survey
from effectagent.coding.cli.display import Display
from effectagent.coding.cli.output import FAILED, stop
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
)
from effectagent.kernel import Do, Effect, Layer, around, provide
from effectagent.presets import defaults, on_event
from effectagent.services import Model, Project, ToolContext, ToolOutput, Tools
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
        result = run_sync(work, interpreter)
        if isinstance(result, Failure):
            stop(result.failure(), FAILED)
        return result.unwrap()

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
