"""One of an editor's sessions: what it is sent, its turns, its questions, and its past."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from secrets import token_hex
from typing import Any
from urllib.parse import unquote, urlsplit

import anyio
from acp import RequestError, schema
from attrs import Factory, define, field, frozen
from returns.result import Failure

from effectagent import Reader, Runtime
from effectagent.backends.mcp import HttpServer, StdioServer
from effectagent.backends.mcp.servers import Server
from effectagent.coding.acp.updates import Updates, fenced
from effectagent.coding.cli import chat_commands
from effectagent.coding.cli.chat_commands import Conversation
from effectagent.coding.cli.display import Diff
from effectagent.coding.cli.output import line, plain
from effectagent.coding.cli.setup import MODES, with_model
from effectagent.domain import (
    Decision,
    Image,
    ModelRefused,
    Paused,
    Question,
    Refuse,
    Ruling,
    RunError,
    SessionNotFound,
    Source,
    StepLimit,
    Supply,
    ToolStarted,
    UserMessage,
)
from effectagent.domain.log import Prompted
from effectagent.kernel import effect, service
from effectagent.services import Sessions

_CLOSING_SECONDS = 10
_TERMINALS = ("clear", "exit")  # The commands that an editor has buttons for.
_ENDINGS: dict[str, schema.StopReason] = {"length": "max_tokens", "refusal": "refusal"}
_OPTIONS: dict[Decision, tuple[str, schema.PermissionOptionKind]] = {
    "once": ("Allow", "allow_once"),
    "always": ("Allow for this session", "allow_always"),
    "no": ("Refuse", "reject_once"),
}
_NO_FORMS = "The user's editor cannot show this question. Ask it in your reply instead."
INVALID, FAILED, NOT_FOUND = -32602, -32603, -32002  # The protocol's error codes.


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
    runtime: Runtime = field(init=False)  # The server opens it before it hands the session out.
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
                result = await self.runtime.run(self._work(message))
            await self.updates.abandon()
            if (now := self.choices()) != before:  # By a command.
                await self.updates.send("current_mode_update", current_mode_id=self.talk.mode)
                await self.updates.send(
                    "config_option_update", config_options=now["config_options"]
                )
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
            {"id": id, "name": name, "description": text} for id, (name, text) in MODES.items()
        ]
        return {
            "modes": {"current_mode_id": self.talk.mode, "available_modes": modes},
            "config_options": [
                _select("mode", self.talk.mode, {id: name for id, (name, _) in MODES.items()}),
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

    async def _failed(self, error: RunError) -> schema.StopReason:
        if isinstance(error, StepLimit):
            return "max_turn_requests"
        if not isinstance(error, Paused | ModelRefused):
            raise RequestError(FAILED, line(str(error), 2000))
        await self.updates.remark(f"Paused, {error}" if isinstance(error, Paused) else str(error))
        return "end_turn" if isinstance(error, Paused) else "refusal"

    async def announce_commands(self) -> None:
        listed = (await self.runtime.run(chat_commands.described(self.talk))).unwrap()
        available = [
            {"name": name, "description": description, "input": {"hint": hint} if hint else None}
            for name, (hint, description) in listed.items()
            if name not in _TERMINALS
        ]
        with suppress(ConnectionError):
            await self.updates.send("available_commands_update", available_commands=available)

    async def replay(self) -> None:
        """Tell the editor all that was said, also what has since been summarised."""
        result = await self.runtime.run(self._replay())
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


@frozen
class EditorApproval:
    updates: Updates
    has_forms: bool
    cancel: Callable[[], None]  # Ends the turn.

    @effect
    async def ask(self, question: Question) -> Ruling:
        if question.schema is not None:
            return await self._value(question, question.schema)
        source = Source(question.session, agent=question.agent)
        shown = await self.updates.shown(source, question.call)
        call = schema.ToolCallUpdate(
            tool_call_id=shown.id,
            # All that is being approved, since a cut could hide the part that matters.
            title=plain(shown.whose(str(question))),
            kind=shown.kind,
            raw_input=shown.arguments,
            **await self.updates.preview(shown),
        )
        return await self._decision(call, _OPTIONS)

    async def confirm(self, text: str) -> bool:
        """A question of one of our own commands."""
        call = schema.ToolCallUpdate(tool_call_id=f"confirm-{token_hex(3)}", title=plain(text))
        return await self._decision(call, ("once", "no")) == "once"

    async def _decision(self, call: schema.ToolCallUpdate, among: Container[Decision]) -> Decision:
        options = [
            schema.PermissionOption(option_id=decision, name=name, kind=kind)
            for decision, (name, kind) in _OPTIONS.items()
            if decision in among
        ]
        try:
            reply = await self.updates.client.request_permission(
                session_id=self.updates.session, tool_call=call, options=options
            )
        except (RequestError, ValueError) as error:  # ValueError is for a reply that is malformed.
            await self.updates.remark(f"The editor could not ask, so the call is refused: {error}")
            return "no"
        if isinstance(reply.outcome, schema.AllowedOutcome):
            return next((each for each in _OPTIONS if each == reply.outcome.option_id), "no")
        self.cancel()  # The protocol gives this outcome only when the turn is being cancelled.
        return "no"

    async def _value(self, question: Question, wanted: Mapping[str, Any]) -> Ruling:
        """A tool wants to know something, as an MCP server may."""
        if self.has_forms and wanted.get("type") == "object":
            try:
                form = schema.ElicitationFormSessionMode.model_validate(
                    {"sessionId": self.updates.session, "requestedSchema": wanted}
                )
                reply = await self.updates.client.create_elicitation(plain(str(question)), form)
            except (RequestError, ValueError):
                pass
            else:
                accepted = isinstance(reply, schema.AcceptElicitationResponse)
                return Supply(getattr(reply, "content", None) or {}) if accepted else Refuse()
        await self.updates.remark(f"The editor cannot show a tool's question: {question}")
        return Refuse(_NO_FORMS)


def message_of(blocks: Iterable[object]) -> UserMessage:
    """A mention stays in its place in the sentence, and what it holds comes after the text."""
    text, attached, images = "", [], []
    for block in blocks:
        match block:
            case schema.TextContentBlock():
                text = _joined(text, block.text)
            case schema.ImageContentBlock():
                images.append(Image(block.mime_type, block.data))
            case schema.ResourceContentBlock():
                text = _joined(text, _name(block.uri))
            case schema.EmbeddedResourceContentBlock(
                resource=schema.TextResourceContents() as held
            ):
                text = _joined(text, _name(held.uri))
                attached.append(f"The content of {_name(held.uri)}:\n{held.text}")
            case schema.EmbeddedResourceContentBlock(
                resource=schema.BlobResourceContents() as blob
            ) if (blob.mime_type or "").startswith(("image/", "application/pdf")):
                images.append(Image(blob.mime_type or "", blob.blob))
            case _:
                raise RequestError(INVALID, "a prompt can hold only text, pictures and PDFs")
    return UserMessage("\n\n".join([text, *attached]), tuple(images))


def _joined(text: str, more: str) -> str:
    return f"{text} {more}" if text[-1:].strip() and more[:1].strip() else text + more


def _name(uri: str) -> str:
    """A file's path, which is what the tools take."""
    if not uri.startswith("file:"):
        return uri
    parts = urlsplit(uri)
    return unquote(parts.path) + (f"#{parts.fragment}" if parts.fragment else "")


def servers_of(given: Sequence[object] | None, folder: str) -> dict[str, Server]:
    servers: dict[str, Server] = {}
    for each in given or ():
        if isinstance(each, schema.McpServerStdio):
            env = {variable.name: variable.value for variable in each.env}
            servers[each.name] = StdioServer(each.command, tuple(each.args), env, folder)
        elif isinstance(each, schema.HttpMcpServer | schema.SseMcpServer):
            headers = {header.name: header.value for header in each.headers}
            servers[each.name] = HttpServer(each.url, headers, each.type == "sse")
        else:
            raise RequestError(INVALID, "an MCP server must be on stdio, HTTP or SSE")
    return servers
