"""`effectagent demo`: the whole runtime at work, with no key and no network."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Annotated

from attrs import evolve
from returns.result import Failure
from typer import Argument, Option

from effectagent.cli.display import Display
from effectagent.cli.output import FAILED, stop
from effectagent.cli.setup import database, workspace
from effectagent.domain import CompactionConfig, Event, RunError, ToolCall, ToolFinished
from effectagent.facade.agent import Agent
from effectagent.kernel import Do, effect, provide, service
from effectagent.presets import defaults, on_event
from effectagent.runtimes.live import run_sync
from effectagent.services import Model, Project, Sessions

_WINDOW = 6000


def demo(
    folder: Annotated[Path | None, Argument(metavar="[DIR]", help="By default, this one.")] = None,
    db: Annotated[str | None, Option(help="Keep the session here, to look at later.")] = None,
) -> None:
    """Survey a folder, changing nothing in it. Needs no key and no network."""
    from effectagent.adapters.project import LocalProject
    from effectagent.cli.surveyor import FOLLOW_UP, SURVEY, survey
    from effectagent.testing import FunctionModel, StrictModel

    folder, display = workspace(folder), Display()
    agent = Agent("demo/rules", tools=["read", "glob", "grep", "task"])
    read: list[ToolCall] = []

    def watch(event: Event) -> None:
        if isinstance(event, ToolFinished) and event.call.name == "read":
            read.extend([] if event.result.is_error else [event.call])
        display(event)

    @effect
    def tour() -> Do[None, RunError]:
        answer = yield from agent.ask(SURVEY)
        display.answer(answer.text)
        if not answer.compactions:
            display.say("\nThat never filled the window, so here is a compaction on request.")
            thorough = evolve(agent, compaction=CompactionConfig(keep_messages=0))
            yield from thorough.compact(answer.session)
        view = yield from service(Sessions).view(answer.session)
        if read and not view.history.has_call(read[0].id):
            path = json.loads(read[0].arguments)["path"]
            display.say(f"\nNothing is lost. {path} has left the context, but `recall` has it.")
            display.answer((yield from agent.ask(FOLLOW_UP + path, session=answer.session)).text)
        if db:
            display.say(f"\nSee it again: effectagent sessions show {answer.session} --db {db}")

    display.say(
        "The model here is a rule-based double, not a language model. The loop, the tools, the "
        f"SQLite store,\nthe subagent and compaction are real, in a window of {_WINDOW:,} tokens.\n"
    )
    with tempfile.TemporaryDirectory() as scratch:
        interpreter = defaults(workspace=folder, db=database(db or f"{scratch}/demo.db")).add(
            provide(Model).value(StrictModel(FunctionModel(survey), _WINDOW)),
            # The folder's own instructions and skills would not fit so small a window.
            provide(Project).value(LocalProject(folder, discover=False)),
            on_event(watch),
        )
        result = run_sync(tour(), interpreter)
    if isinstance(result, Failure):
        stop(result.failure(), FAILED)
    display.say("\nNext, with a real model: effectagent run 'your task' --model PROVIDER/NAME")
