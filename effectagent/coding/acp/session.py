"""One of an editor's sessions: its turns, its commands, and its past."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import anyio
from acp import RequestError, schema
from attrs import Factory, define
from returns.result import Failure, Result

from effectagent import Reader, Runtime
from effectagent.coding.acp.calls import fenced
from effectagent.coding.acp.prompts import FAILED, INVALID
from effectagent.coding.acp.updates import Updates
from effectagent.coding.cli import chat_commands
from effectagent.coding.cli.chat_commands import Conversation
from effectagent.coding.cli.display import Diff
from effectagent.coding.cli.output import line
from effectagent.coding.cli.setup import MODES, with_model
from effectagent.domain import (
    ModelRefused,
    Paused,
    RunError,
    SessionNotFound,
    StepLimit,
    ToolStarted,
    UserMessage,
)
from effectagent.domain.log import Prompted
from effectagent.kernel import Effect, effect, service
from effectagent.services import Sessions

T = TypeVar("T")
_CLOSING_SECONDS = 10
_TERMINALS = ("clear", "exit")  # The commands that an editor has buttons for.
_ENDINGS: dict[str, schema.StopReason] = {"length": "max_tokens", "refusal": "refusal"}


def _select(id: str, current: str, names: Mapping[str, str]) -> schema.SessionConfigOptionSelect:
    options = [schema.SessionConfigSelectOption(value=v, name=name) for v, name in names.items()]
    return schema.SessionConfigOptionSelect(
        id=id, name=id.title(), category=id, type="select", current_value=current, options=options
    )


@define
class Session:
    """A session that is open in the editor."""

    talk: Conversation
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
        result, before = None, self.choices()
        self.updates.finish, self._idle = "stop", anyio.Event()
        try:
            with anyio.CancelScope() as self._turn:
                warnings, self.warnings = self.warnings, ()
                for warning in warnings:
                    await self.updates.remark(f"Warning: {warning}")
                result = await self._run(self._work(message))
            await self.updates.abandon()
            if self.choices() != before:
                await self._announce_choices()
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

    @effect
    async def _work(self, message: UserMessage) -> None:
        if chat_commands.builtin(message.text) in map(chat_commands.TABLE.get, _TERMINALS):
            return await self.updates.remark("Use your editor to start or to end a conversation.")
        outcome = await chat_commands.handle(self.talk, message.text, message.images)
        if isinstance(outcome, str) and outcome:
            await self.updates.say(fenced(outcome, "diff" * isinstance(outcome, Diff)))
        return None

    def choices(self) -> dict[str, Any]:
        """The mode and the model, with what else they could be, as a response gives them."""
        agent, fallbacks = self.talk.setup.agent, self.talk.options.fallback or ()
        names = [self.talk.setup.first_model, agent.model, *fallbacks, *agent.aliases]
        models = dict.fromkeys(agent.aliases.get(name, name) for name in names)
        modes = [
            schema.SessionMode(id=id, name=name, description=text)
            for id, (name, text) in MODES.items()
        ]
        return {
            "modes": schema.SessionModeState(current_mode_id=self.talk.mode, available_modes=modes),
            "config_options": [
                _select("mode", self.talk.mode, {each.id: each.name for each in modes}),
                _select("model", agent.model, {name: name for name in models}),
            ],
        }

    async def choose(self, what: str, value: object) -> None:
        if what == "mode" and value in MODES:
            self.talk.mode = str(value)
        elif what != "model" or not isinstance(value, str):
            raise RequestError(INVALID, line(f"the {what} cannot be {value}"))
        elif isinstance(changed := with_model(self.talk.setup, self.talk.options, value), str):
            raise RequestError(INVALID, line(changed, 2000))
        else:
            self.talk.setup = changed
        if self.busy:
            await self.updates.remark(f"The {what} changes with your next message.")

    async def _announce_choices(self) -> None:
        mode, options = schema.CurrentModeUpdate, schema.ConfigOptionUpdate
        listed = self.choices()["config_options"]
        await self.updates.send(
            mode(session_update="current_mode_update", current_mode_id=self.talk.mode)
        )
        await self.updates.send(
            options(session_update="config_option_update", config_options=listed)
        )

    async def _failed(self, error: RunError) -> schema.StopReason:
        if isinstance(error, StepLimit):
            return "max_turn_requests"
        if not isinstance(error, Paused | ModelRefused):
            raise RequestError(FAILED, line(str(error), 2000))
        await self.updates.remark(f"Paused, {error}" if isinstance(error, Paused) else str(error))
        return "end_turn" if isinstance(error, Paused) else "refusal"

    async def announce_commands(self) -> None:
        listed = (await self._run(chat_commands.described(self.talk))).unwrap()
        available = [
            schema.AvailableCommand.model_validate(
                {
                    "name": name,
                    "description": description,
                    "input": {"hint": hint} if hint else None,
                }
            )
            for name, (hint, description) in listed.items()
            if name not in _TERMINALS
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
        view = await service(Sessions).view(self.updates.session)
        reader = Reader(view.info)
        while moments := await reader.read():
            for moment in (each for each in moments if each.record.id not in view.rewound):
                if isinstance(moment.record.entry, Prompted):
                    await self.updates.prompted(moment.record.entry.message)
                for event in moment.events:
                    if not isinstance(event, ToolStarted):  # That reads the file as it is now.
                        await self.updates(event)

    async def _run(self, work: Effect[T, Any]) -> Result[T, Any]:
        assert self.runtime is not None  # The server opens it before it hands the session out.
        return await self.runtime.run(work)
