"""One of an editor's sessions: its turns, its commands, and its past."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import anyio
from acp import RequestError, schema
from attrs import Factory, define, evolve
from returns.result import Failure, Result

from effectagent.backends.local.commands import called
from effectagent.backends.runtimes.live import Runtime
from effectagent.coding.acp.prompts import FAILED, INVALID
from effectagent.coding.acp.updates import Updates
from effectagent.coding.cli import commands
from effectagent.coding.cli.output import line
from effectagent.coding.cli.setup import Setup
from effectagent.core.session.events import events_of
from effectagent.core.session.fold import apply
from effectagent.core.session.positions import in_force
from effectagent.domain import (
    ModelRefused,
    Paused,
    RunError,
    SessionNotFound,
    StepLimit,
    UserMessage,
    View,
)
from effectagent.domain.log import Prompted
from effectagent.kernel import Effect, effect, service
from effectagent.kernel.effects import T
from effectagent.services import Store

_CLOSING_SECONDS = 10
_BUILT_IN = {
    "compact": ("Summarise the history now.", "what to keep"),
    "resume": ("Go on after a stop or an error.", ""),
}
_ENDINGS: dict[str, schema.StopReason] = {"length": "max_tokens", "refusal": "refusal"}


@define
class Session:
    """A session that is open in the editor."""

    setup: Setup
    updates: Updates
    warnings: Sequence[str]  # Of the project's files. They wait for the first turn to be shown.
    runtime: Runtime | None = None
    closing: anyio.Event = Factory(anyio.Event)
    _turn: anyio.CancelScope | None = None
    _idle: anyio.Event = Factory(anyio.Event)

    @property
    def busy(self) -> bool:
        return self._turn is not None

    async def prompt(self, message: UserMessage) -> schema.StopReason:
        if self.busy:
            raise RequestError(INVALID, "a turn is under way: cancel it, or wait for it")
        result = None
        self.updates.finish, self._idle = "stop", anyio.Event()
        try:
            with anyio.CancelScope() as self._turn:
                warnings, self.warnings = self.warnings, ()
                for warning in warnings:
                    await self.updates.remark(f"Warning: {warning}")
                result = await self._run(self._work(message))
            await self.updates.abandon()
        finally:
            turn, self._turn = self._turn, None
            self._idle.set()
        if result is None or (turn and turn.cancel_called):
            return "cancelled"
        if isinstance(result, Failure):
            return await self._failed(result.failure())
        return _ENDINGS.get(self.updates.finish, "end_turn")

    def cancel(self) -> None:
        if self._turn:
            self._turn.cancel()

    async def finish(self) -> None:
        """Let a turn store what it has done, before the runtime closes under it."""
        if self.busy:
            self.cancel()
            with anyio.move_on_after(_CLOSING_SECONDS, shield=True):
                await self._idle.wait()

    def _work(self, message: UserMessage) -> Effect[object, RunError]:
        agent, id = self.setup.agent, self.updates.session
        match called(message.text):
            case ("compact", focus):
                return agent.compact(id, focus)
            case ("resume", ""):
                return agent.resume(id)
        return commands.ask(
            agent, self.setup.folder, message.text, session=id, images=message.images
        )

    async def _failed(self, error: RunError) -> schema.StopReason:
        if isinstance(error, StepLimit):
            return "max_turn_requests"
        if not isinstance(error, Paused | ModelRefused):
            raise RequestError(FAILED, line(str(error), 2000))
        await self.updates.remark(f"Paused, {error}" if isinstance(error, Paused) else str(error))
        return "end_turn" if isinstance(error, Paused) else "refusal"

    async def announce_commands(self) -> None:
        found = (await self._run(commands.available(self.setup.folder))).unwrap()
        listed = {name: (each.description, each.hint) for name, each in found.items()} | _BUILT_IN
        available = [
            schema.AvailableCommand.model_validate(
                {
                    "name": name,
                    "description": description,
                    "input": {"hint": hint} if hint else None,
                }
            )
            for name, (description, hint) in listed.items()
        ]
        update = schema.AvailableCommandsUpdate
        await self.updates.send(
            update(session_update="available_commands_update", available_commands=available)
        )

    async def replay(self) -> None:
        """Tell the editor all that was said, also what has since been summarised."""
        result = await self._run(self._replay())
        if isinstance(result, Failure) and not isinstance(result.failure(), SessionNotFound):
            raise RequestError(FAILED, line(str(result.failure()), 2000))
        await self.updates.abandon()

    @effect
    async def _replay(self) -> None:
        store, id = service(Store), self.updates.session
        view = View(await store.find(id))
        for position, record in in_force(await store.read(id)):
            before = evolve(view, length=position - 1)  # Rewound turns leave gaps.
            view = apply(before, record)
            if isinstance(record.entry, Prompted):
                await self.updates.prompted(record.entry.message)
            for event in events_of(before, record, view):
                await self.updates(event, stored=True)

    async def _run(self, work: Effect[T, Any]) -> Result[T, Any]:
        assert self.runtime is not None  # The server opens it before it hands the session out.
        return await self.runtime.run(work)
