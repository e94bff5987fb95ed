"""One person's chat: its session, and the running of each thing that they ask for."""

from __future__ import annotations

import signal
from functools import partial
from typing import TypeVar

from attrs import define
from returns.result import Failure

from effectagent.backends.runtimes.live import Runtime
from effectagent.coding.cli import commands
from effectagent.coding.cli.display import Display
from effectagent.coding.cli.output import line
from effectagent.coding.cli.setup import Options, Setup
from effectagent.coding.cli.terminal import interruptible
from effectagent.domain import Answer, RunError, View
from effectagent.kernel import Effect, service
from effectagent.services import Sessions

T = TypeVar("T")
_sessions = service(Sessions)


@define
class Conversation:
    runtime: Runtime
    options: Options
    setup: Setup
    display: Display
    session: str  # Empty until the first prompt, unless the user named it.
    started: bool  # The session exists.
    failed: bool = False  # The latest turn did.
    left: bool = False  # By a command.
    ended: bool = False  # By a signal.

    def hear(self, number: int, *, unless: int | None = None) -> None:
        self.ended |= number != unless

    async def run(self, effect: Effect[T, RunError]) -> T | None:
        """The effect's value. None if it failed or was stopped, which the user has been told."""
        if self.ended:
            return None
        heard = partial(self.hear, unless=signal.SIGINT)
        result = await interruptible(partial(self.runtime.run, effect), heard)
        self.failed = isinstance(result, Failure)
        if result is None:
            self.display.say("stopped." if self.ended else "stopped. /resume goes on.")
        elif isinstance(result, Failure):
            self.display.answer(getattr(result.failure(), "text", ""))
            self.display.say(f"error: {line(str(result.failure()), 1000)}")
        return None if result is None else result.value_or(None)

    async def view(self) -> View | None:
        return await self.run(_sessions.view(self.session))

    async def answer(self, work: Effect[Answer, RunError]) -> None:
        if answer := await self.run(work):
            self.display.answer(answer.text)

    async def ask(self, text: str, subagent: str | None = None) -> None:
        if not self.started:
            session = await self.run(_sessions.create(self.session or None, title=text))
            if session is None:
                return
            self.session, self.started = session, True
        agent, folder = self.setup.agent, self.setup.folder
        await self.answer(
            commands.ask(agent, folder, text, session=self.session, subagent=subagent)
        )
