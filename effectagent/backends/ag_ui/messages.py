"""Messages, questions and answers between the store and a client. The store holds the history.

A client sends all that it remembers with every request. Only what comes last and is new counts:
the user's latest messages, and the results of calls that are waiting for them.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from ag_ui import core as ui

from effectagent.backends.ag_ui.telling import call_id, result_id
from effectagent.domain import (
    Approve,
    AssistantMessage,
    ChatMessage,
    Image,
    InvalidAnswer,
    Question,
    Refuse,
    Ruling,
    RunError,
    Supply,
    UserMessage,
)
from effectagent.features.code import INNER

MAX_ID = 200
PREFIX = "ui-"
_APPROVAL = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "editedArgs": {"type": "object", "description": "Replaces the call's arguments."},
        "reason": {"type": "string", "description": "Why not. The model is told."},
    },
    "required": ["approved"],
}


def conversation(sent: Sequence[ui.Message]) -> list[Any]:
    """Those of a client's messages that the main agent's history would have."""
    roles = ("user", "assistant", "tool")
    return [each for each in sent if each.role in roles and not each.subagent_run_id]


def latest_prompts(sent: Sequence[ui.Message]) -> dict[str, UserMessage]:
    """The user's messages since the last reply, by the ids that they have in the log.

    An id follows from the message, so a request that is sent again stores nothing twice.
    """
    tail = takewhile(lambda each: each.role != "assistant", reversed(conversation(sent)))
    found = {}
    for each in reversed([each for each in tail if each.role == "user"]):
        if len(each.id) > MAX_ID or not each.id.isprintable():
            raise RunError(f"a message's id is at most {MAX_ID} printable characters")
        message = UserMessage(text_of(each.content), tuple(_attachments(each.content)))
        found[f"{PREFIX}{zlib.crc32(message.text.encode()):08x}{each.id}"] = message
    return found


def text_of(content: str | Sequence[Any]) -> str:
    if isinstance(content, str):
        return content
    return "\n\n".join(part.text for part in content if isinstance(part, ui.TextPart))


def _attachments(content: str | Sequence[Any]) -> Iterator[Image]:
    parts: Sequence[Any] = () if isinstance(content, str) else content
    for part in parts:
        if isinstance(part, ui.TextPart):
            continue
        if not isinstance(part.source, ui.DataSource):
            raise RunError("an attachment must be sent as data, since this server fetches nothing")
        yield Image(part.source.mime_type, part.source.value)


def results(sent: Sequence[ui.Message]) -> dict[str, ui.ToolMessage]:
    """The client's tool messages by call. Should an id be used again, only its last use counts."""
    found: dict[str, ui.ToolMessage] = {}
    for each in sent:
        if isinstance(each, ui.ToolMessage):
            found[each.tool_call_id] = each
        elif isinstance(each, ui.AssistantMessage):
            for call in each.tool_calls or ():
                found.pop(call.id, None)
    return found


def shown(history: Sequence[ChatMessage], own: Collection[ui.ToolMessage]) -> list[Any]:
    """The history as AG-UI's messages. The client's `own` results stand in for the stored ones."""
    left = {each.tool_call_id: each for each in own if not each.subagent_run_id}
    called = {
        call.id
        for each in history
        if isinstance(each.message, AssistantMessage)
        for call in each.message.calls
    }
    found: list[Any] = []
    for each in history:
        message = each.message
        if isinstance(message, UserMessage):
            id = each.id[len(PREFIX) + 8 :] if each.id.startswith(PREFIX) else each.id
            found.append(ui.UserMessage(id=id, content=_content(message)))
        elif isinstance(message, AssistantMessage):
            calls = [
                ui.ToolCall(id=c.id, function=ui.FunctionCall(name=c.name, arguments=c.arguments))
                for c in message.calls
            ]
            text = message.text or None
            found.append(ui.AssistantMessage(id=each.id, content=text, tool_calls=calls or None))
        else:
            call = message.call_id
            id = left.pop(call).id if call in left else result_id(call)
            found.append(ui.ToolMessage(id=id, tool_call_id=call, content=message.text))
    return found + [each for each in left.values() if each.tool_call_id in called]


def _content(message: UserMessage) -> Any:
    parts: list[Any] = [ui.TextPart(text=message.text)]
    for image in message.images:
        kind = ui.ImagePart if image.media_type.startswith("image/") else ui.DocumentPart
        parts.append(kind(source=ui.DataSource(value=image.data, mime_type=image.media_type)))
    return parts if message.images else message.text


def snapshots(held: Sequence[Any], true: Sequence[Any]) -> Iterator[ui.BaseEvent]:
    """What makes a client that has `held` show `true`. That is nothing if it does already."""
    places = {each.id: place for place, each in enumerate(true)}
    if [places.get(each.id) for each in held] == list(range(len(true))):
        return
    kept = [places[each.id] for each in held if each.id in places]
    if kept != list(range(len(kept))):  # A client keeps what it has in place, and appends the rest.
        yield ui.MessagesSnapshotEvent(messages=[])
    yield ui.MessagesSnapshotEvent(messages=list(true))


def outcome(root: str, questions: Sequence[Question], front_end: Collection[str]) -> Any:
    """How a run finishes. A front-end tool is no interrupt: its client answers with a message."""
    pending, interrupts = [], []
    for question in questions:
        call = call_id(root, question.session, question.call.id)
        is_shown = not question.call.id.startswith(INNER)  # The client has only replies' calls.
        if question.schema is not None and question.call.name in front_end and is_shown:
            pending.append(call)
            continue
        approval = question.schema is None
        interrupt = ui.Interrupt(
            id=question.id,
            reason="tool_call" if approval else "input_required",
            message=str(question),
            tool_call_id=call,
            response_schema=_APPROVAL if approval else dict(question.schema or {}),
        )
        interrupts.append(interrupt)
    if interrupts:
        return ui.RunFinishedInterruptOutcome(interrupts=interrupts)
    return ui.RunFinishedSuccessOutcome(pending_tool_call_ids=pending or None)


def resumed(question: Question, entry: ui.ResumeEntry) -> Ruling:
    """Raises `InvalidAnswer`. Nothing but a plain yes approves, so that no edit is ever missed."""
    payload = entry.payload
    if entry.status == "cancelled":
        return Refuse()
    if question.schema is not None:
        return Supply(payload)
    given = {k: v for k, v in payload.items() if v is not None} if isinstance(payload, dict) else {}
    match payload if isinstance(payload, bool) else given.pop("approved", None):
        case False:
            return Refuse(str(given.get("reason", "")))
        case True if given.keys() <= {"editedArgs", "reason"}:
            if isinstance(edited := given.get("editedArgs"), dict | None):
                return Approve(edited)
    shape = '{"approved": true or false}, with "editedArgs" or "reason" if you like'
    raise InvalidAnswer(f"the payload for interrupt {entry.interrupt_id} must be {shape}")


def returned(question: Question, message: ui.ToolMessage) -> Ruling:
    """A tool message's content is text, so it is parsed for a tool that wants something else."""
    if message.error:
        return Refuse(message.error)
    text = text_of(message.content)
    if not isinstance(message.content, str) and any(p.type != "text" for p in message.content):
        text += "\n\n[The result also had attachments, which cannot be shown.]"
    if question.schema and question.schema.get("type") != "string":
        with suppress(ValueError, RecursionError):
            return Supply(json.loads(text))
    return Supply(text)
