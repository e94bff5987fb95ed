"""One of an editor's sessions: what it is sent, its turns, its questions, and its past."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from secrets import token_hex
from typing import Any
from urllib.parse import unquote, urlsplit

import anyio
from acp import RequestError, schema
from anyio.abc import TaskStatus
from attrs import Factory, define, field

from effectagent import Reader, Runtime, domain, open_runtime
from effectagent.coding.acp.updates import Updates, fenced
from effectagent.coding.cli import commands
from effectagent.coding.cli.output import BadUsage, line, plain, stop, value_of
from effectagent.coding.cli.setup import MODES
from effectagent.domain import Decision, Image, Question, Refuse, Ruling, UserMessage, View
from effectagent.domain.log import Prompted
from effectagent.extras import MissingExtra
from effectagent.kernel import Interpreter, effect

_CLOSING_SECONDS = 10
_TERMINALS = ("clear", "exit")  # The commands that an editor has buttons for.
_ENDINGS: dict[str, schema.StopReason] = {"length": "max_tokens", "refusal": "refusal"}
_Option = schema.PermissionOption
_OPTIONS: dict[Decision, _Option] = {
    "once": _Option(option_id="once", name="Allow", kind="allow_once"),
    "always": _Option(option_id="always", name="Allow for this session", kind="allow_always"),
    "no": _Option(option_id="no", name="Refuse", kind="reject_once"),
}
_NO_FORMS = "The user's editor cannot show this question. Ask it in your reply instead."
_SEEN = ("image/", "application/pdf")
INVALID, FAILED, NOT_FOUND = -32602, -32603, -32002  # The protocol's error codes.


@contextmanager
def reported() -> Iterator[None]:
    """Give our errors the protocol's form. An editor would hide what is said on stderr."""
    try:
        yield
    except (domain.RunError, MissingExtra) as error:
        code = INVALID if isinstance(error, BadUsage | domain.InvalidCursor) else FAILED
        raise RequestError(code, line(str(error), 2000)) from None


def _select(id: str, current: str, names: Mapping[str, str]) -> dict[str, object]:
    about = {"id": id, "name": id.title(), "category": id, "type": "select"}
    options = [{"value": value, "name": name} for value, name in names.items()]
    return {**about, "currentValue": current, "options": options}


@define
class Session:
    """A session that is open in the editor. It is also the `Approval` that asks there."""

    talk: commands.Conversation
    updates: Updates
    has_forms: bool
    warnings: Sequence[str]  # Of the project's files. They wait for the first turn to be shown.
    closing: anyio.Event = Factory(anyio.Event)
    _runtime: Runtime = field(init=False)
    turn: anyio.CancelScope = Factory(anyio.CancelScope)  # The latest.
    _busy: anyio.Lock = Factory(lambda: anyio.Lock(fast_acquire=True))

    async def live(self, interpreter: Interpreter, task_status: TaskStatus[None]) -> None:
        async with open_runtime(interpreter) as self._runtime:
            task_status.started()
            try:
                await self.closing.wait()
            finally:
                self.turn.cancel()  # It stores what it has done, before the runtime closes.
                with anyio.move_on_after(_CLOSING_SECONDS, shield=True):
                    await self._busy.acquire()

    def check_idle(self) -> None:
        if self._busy.locked():
            raise RequestError(INVALID, "a turn is under way: cancel it, or wait for it")

    async def prompt(self, message: UserMessage) -> schema.StopReason:
        self.check_idle()
        result, before, self.updates.finish = None, self.choices(), "stop"
        async with self._busy:
            with anyio.CancelScope() as self.turn:
                result = await self._runtime.run(self._work(message))
            await self.updates.abandon()
            if (now := self.choices()) != before:  # By a command.
                options = now["config_options"]
                await self.updates.send("current_mode_update", current_mode_id=self.talk.mode)
                await self.updates.send("config_option_update", config_options=options)
        with reported():
            return "cancelled" if result is None or self.turn.cancel_called else value_of(result)

    @effect
    async def _work(self, message: UserMessage) -> schema.StopReason:
        warnings, self.warnings = self.warnings, ()
        for warning in warnings:
            await self.updates.remark(f"Warning: {warning}")
        if commands.builtin(message.text) in map(commands.TABLE.get, _TERMINALS):
            await self.updates.remark("Use your editor to start or to end a conversation.")
            return "end_turn"
        try:
            outcome = await commands.handle(self.talk, message.text, message.images)
        except domain.StepLimit:
            return "max_turn_requests"
        except (domain.Paused, domain.ModelRefused) as error:
            paused = isinstance(error, domain.Paused)
            await self.updates.remark("Paused, " * paused + str(error))
            return "end_turn" if paused else "refusal"
        if isinstance(outcome, str) and outcome:
            await self.updates.say(fenced(outcome, "diff" * isinstance(outcome, commands.Diff)))
        return _ENDINGS.get(self.updates.finish, "end_turn")

    def choices(self) -> dict[str, Any]:
        """The mode and the model, with what else they could be, as a response gives them."""
        setup, agent = self.talk.setup, self.talk.setup.agent
        names = [setup.first_model, agent.model, *(setup.options.fallback or ()), *agent.aliases]
        models = dict.fromkeys(agent.aliases.get(name, name) for name in names)
        modes = [{"id": id, "name": name, "description": it} for id, (name, it) in MODES.items()]
        return {
            "modes": {"current_mode_id": self.talk.mode, "available_modes": modes},
            "config_options": [
                _select("mode", self.talk.mode, {id: name for id, (name, _) in MODES.items()}),
                _select("model", agent.model, {name: name for name in models}),
            ],
        }

    async def choose(self, what: str, value: object) -> None:
        with reported():
            if what == "mode" and value in MODES:
                self.talk.mode = str(value)
            elif what == "model" and isinstance(value, str):
                self.talk.setup = self.talk.setup.with_model(value)
            else:
                stop(f"the {what} cannot be {value}")
        if self._busy.locked():
            await self.updates.remark(f"The {what} changes with your next message.")

    async def announce_commands(self) -> None:
        listed = (await self._runtime.run(commands.described(self.talk))).unwrap()
        available = [
            {"name": n, "description": c.description, "input": {"hint": c.hint} if c.hint else None}
            for n, c in listed.items()
            if n not in _TERMINALS
        ]
        with suppress(ConnectionError):
            await self.updates.send("available_commands_update", available_commands=available)

    async def replay(self, view: View) -> None:
        """Tell the editor all that was said, also what has since been summarised."""
        reader = Reader(view.info)
        while moments := value_of(await self._runtime.run(reader.read())):
            for moment in (each for each in moments if each.record.id not in view.rewound):
                if isinstance(moment.record.entry, Prompted):
                    await self.updates.prompted(moment.record.entry.message)
                for event in moment.events:
                    if not isinstance(event, domain.ToolStarted):  # It reads the file as it is now.
                        await self.updates(event)
        await self.updates.abandon()

    @effect
    async def ask(self, question: Question) -> Ruling:
        if question.schema is not None:
            return await self._value(question, question.schema)
        source = domain.Source(question.session, agent=question.agent)
        shown = await self.updates.shown(source, question.call)
        # All that is being approved, since a cut could hide the part that matters.
        heading = shown.heading(plain(str(question)))
        return await self._decision(heading | await shown.preview(), _OPTIONS)

    async def confirm(self, text: str) -> bool:
        """A question of one of our own commands."""
        call = {"tool_call_id": f"confirm-{token_hex(3)}", "title": plain(text)}
        return await self._decision(call, ("once", "no")) == "once"

    async def _decision(self, about: dict[str, Any], among: Iterable[Decision]) -> Decision:
        call, options = schema.ToolCallUpdate(**about), [_OPTIONS[each] for each in among]
        try:
            reply = await self.updates.client.request_permission(
                session_id=self.updates.session, tool_call=call, options=options
            )
        except (RequestError, ValueError) as error:  # ValueError is for a reply that is malformed.
            await self.updates.remark(f"The editor could not ask, so the call is refused: {error}")
            return "no"
        if isinstance(reply.outcome, schema.AllowedOutcome):
            return next((each for each in _OPTIONS if each == reply.outcome.option_id), "no")
        self.turn.cancel()  # The protocol gives this outcome only when the turn is being cancelled.
        return "no"

    async def _value(self, question: Question, wanted: Mapping[str, Any]) -> Ruling:
        """A tool wants to know something, as an MCP server may."""
        if self.has_forms and wanted.get("type") == "object":
            with suppress(RequestError, ValueError):
                form = schema.ElicitationFormSessionMode.model_validate(
                    {"sessionId": self.updates.session, "requestedSchema": wanted}
                )
                reply = await self.updates.client.create_elicitation(plain(str(question)), form)
                if isinstance(reply, schema.AcceptElicitationResponse):
                    return domain.Supply(reply.content or {})
                return Refuse()
        await self.updates.remark(f"The editor cannot show a tool's question: {question}")
        return Refuse(_NO_FORMS)


def message_of(blocks: Iterable[object]) -> UserMessage:
    """A mention stays in its place in the sentence, and what it holds comes after the text."""
    text, attached, images = "", [], []
    for block in blocks:
        more = ""
        match getattr(block, "resource", block):
            case schema.TextContentBlock() as written:
                more = written.text
            case schema.ImageContentBlock() as picture:
                images.append(Image(picture.mime_type, picture.data))
            case schema.ResourceContentBlock() | schema.TextResourceContents() as named:
                if (uri := urlsplit(more := named.uri)).scheme == "file":  # The tools take a path.
                    more = unquote(uri.path) + (uri.fragment and f"#{uri.fragment}")
                if isinstance(named, schema.TextResourceContents):
                    attached.append(f"The content of {more}:\n{named.text}")
            case schema.BlobResourceContents(mime_type=str(kind)) as it if kind.startswith(_SEEN):
                images.append(Image(kind, it.blob))
            case _:
                raise RequestError(INVALID, "a prompt can hold only text, pictures and PDFs")
        text += " " * bool(text[-1:].strip() and more[:1].strip()) + more
    return UserMessage("\n\n".join([text, *attached]), tuple(images))
