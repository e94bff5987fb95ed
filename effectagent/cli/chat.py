"""`effectagent chat`: many turns in one session."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import anyio
import anyio.to_thread
import typer
from attrs import define
from returns.result import Failure
from typer import Option

from effectagent.adapters.commands import called, find
from effectagent.agent.sessions import id_problem
from effectagent.cli import commands, remembered, undo
from effectagent.cli.display import Display, gauge
from effectagent.cli.output import FAILED, INTERRUPTED, line, note, stop
from effectagent.cli.run import totals
from effectagent.cli.setup import Options, build, with_options
from effectagent.cli.terminal import approval, has_terminal, interruptible
from effectagent.domain import RunError, SessionNotFound, View
from effectagent.facade.agent import Agent
from effectagent.kernel import Effect, service
from effectagent.presets import on_event
from effectagent.rules.limits import as_counted, trigger
from effectagent.runtimes.live import Runtime, open_runtime
from effectagent.services import Sessions

_HELP = """\
/compact [FOCUS]    summarise the history now
/context            show what fills the window
/task AGENT PROMPT  give a task to a subagent
/undo [--force]     take back the last turn, with its changes to files
/redo [--force]     bring it back
/resume             go on after Ctrl-C or an error
/exit               leave, as Ctrl-D does. Ctrl-C stops only the turn"""


@with_options
def chat(
    options: Options,
    session: Annotated[str | None, Option(metavar="ID", help="Start or go on with it.")] = None,
) -> None:
    """Talk with the agent, turn by turn."""
    known = False
    if session is not None:
        if problem := id_problem(session):
            stop(f"--session: {problem}")
        found = remembered.look_up(session, options.db)
        if known := not isinstance(found, Failure):
            options = remembered.completed(options, found.unwrap(), same_run=False)
        elif not isinstance(found.failure(), SessionNotFound):
            stop(found.failure(), FAILED)
    setup, display = build(options), Display()
    interpreter = setup.interpreter.add(approval(options.on_ask), on_event(display))

    async def main() -> _Chat:
        async with open_runtime(interpreter) as runtime:
            talk = _Chat(runtime, setup.agent, setup.folder, display, session, known)
            display.say(f"{setup.agent.model}. /help lists the commands.")
            await talk.listen(_reader())
            if talk.started:
                display.say(f"session {talk.session}")
        return talk

    talk = anyio.run(main)
    if talk.ended:
        sys.stdout.flush()
        os._exit(INTERRUPTED)  # All is closed, and an exit would wait for a thread on the pipe.
    raise typer.Exit(FAILED if talk.failed and not has_terminal() else 0)


def _reader() -> Callable[[], Awaitable[str | None]]:
    """Gives each line, and None at the end."""

    async def from_pipe() -> str | None:
        text = await anyio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True)
        return text.strip() if text else None

    if not has_terminal():
        return from_pipe
    from prompt_toolkit import PromptSession

    prompt = PromptSession[str]()

    async def from_terminal() -> str | None:
        try:
            return (await prompt.prompt_async("you> ", handle_sigint=False)).strip()
        except KeyboardInterrupt:
            return ""
        except EOFError:
            return None

    return from_terminal


@define
class _Chat:
    runtime: Runtime
    agent: Agent
    folder: Path
    display: Display
    session: str | None
    started: bool
    failed: bool = False  # The latest turn did.
    ended: bool = False  # By a signal.

    async def listen(self, read: Callable[[], Awaitable[str | None]]) -> None:
        while not self.ended:
            text = await interruptible(read, self._end)
            if text in (None, "/exit", "/quit"):
                return
            if text:
                await self.handle(text)

    def _end(self, number: int, *, unless: int | None = None) -> None:
        self.ended |= number != unless

    async def handle(self, text: str) -> None:
        command, _, rest = text.partition(" ")
        session = self.session or ""
        if not called(text):  # A path is no command.
            await self._ask(text)
        elif command == "/task" and len(words := rest.split(None, 1)) == 2:
            await self._ask(words[1], words[0])
        elif command not in ("/compact", "/context", "/resume", "/undo", "/redo"):
            if find(await self._run(commands.available(self.folder)) or {}, text.split()[0][1:]):
                await self._ask(text)
            elif command[1:].isalpha():
                note(_HELP)
            else:
                await self._ask(text)
        elif not self.started:
            note("nothing has been said yet")
        elif command == "/resume":
            self._show(await self._run(self.agent.resume(session)))
        elif command in ("/undo", "/redo"):
            await self._move(command, rest.strip())
        elif command == "/compact":
            before = await self._run(service(Sessions).view(session))
            after = await self._run(self.agent.compact(session, rest.strip()))
            if before and after and before.compactions == after.compactions:
                note("there is nothing to compact")
        elif view := await self._run(service(Sessions).view(session)):
            note(_context(view))

    async def _move(self, command: str, flag: str) -> None:
        move = self.agent.rewind if command == "/undo" else self.agent.redo
        if flag not in ("", "--force"):
            note(f"{command} takes only --force")
        elif done := await self._run(undo.advised(move(self.session or "", force=bool(flag)))):
            note("\n".join(undo.told(done)))

    async def _ask(self, text: str, subagent: str | None = None) -> None:
        if not self.started:
            opening = service(Sessions).create(self.session, title=text)
            if (session := await self._run(opening)) is None:
                return
            self.session, self.started = session, True
        work = commands.ask(self.agent, self.folder, text, session=self.session, subagent=subagent)
        self._show(await self._run(work))

    def _show(self, answer: Any) -> None:
        if answer:
            self.display.answer(answer.text)

    async def _run(self, effect: Effect[Any, RunError]) -> Any:
        if self.ended:
            return None
        heard = partial(self._end, unless=signal.SIGINT)
        result = await interruptible(partial(self.runtime.run, effect), heard)
        self.failed = isinstance(result, Failure)
        if result is None:
            self.display.say("stopped." if self.ended else "stopped. /resume goes on.")
        elif isinstance(result, Failure):
            self.display.answer(getattr(result.failure(), "text", ""))
            self.display.say(f"error: {line(str(result.failure()), 1000)}")
        return None if result is None else result.value_or(None)


def _context(view: View) -> str:
    config, fixed = view.profile.compaction.config, as_counted(view.briefing.tokens, view)
    return (
        f"{gauge(view.tokens, view.window)}\n"
        f"system prompt and tools: about {fixed:,} tokens\n"
        f"{len(view.history)} messages: about {view.tokens - fixed:,} tokens\n"
        f"{f'compacts at {trigger(view.window, config):,}' if config else 'compaction is off'}\n"
        f"last turn: {totals(view)}"
    )
