"""Messages, questions and answers between the store and a client. The store holds the history.

A client sends all that it remembers with every request. Only what comes last and is new counts:
the user's latest messages, and the results of calls that are waiting for them.
"""

import zlib
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile
from typing import Any

from ag_ui import core as ui

from effectagent import domain as ours
from effectagent.backends.ag_ui.telling import call_id, result_id
from effectagent.features.code import INNER
from effectagent.features.mending import loaded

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


def latest_prompts(sent: Sequence[ui.Message]) -> dict[str, ours.UserMessage]:
    """The user's messages since the last reply, by the ids that they have in the log.

    An id follows from the message, so a request that is sent again stores nothing twice.
    """
    tail = takewhile(lambda each: each.role != "assistant", reversed(conversation(sent)))
    found = {}
    for each in reversed([each for each in tail if each.role == "user"]):
        if len(each.id) > MAX_ID or not each.id.isprintable():
            raise ours.RunError(f"a message's id is at most {MAX_ID} printable characters")
        text, files = _parts(each.content)
        if not all(isinstance(source, ui.DataSource) for source in files):
            raise ours.RunError("an attachment must be sent as data: this server fetches nothing")
        message = ours.UserMessage(text, tuple(ours.Image(s.mime_type, s.value) for s in files))
        found[f"{PREFIX}{zlib.crc32(message.text.encode()):08x}{each.id}"] = message
    return found


def _parts(content: str | list[Any]) -> tuple[str, list[Any]]:
    """Its text, and the source of each attachment."""
    if isinstance(content, str):
        return content, []
    text = "\n\n".join(part.text for part in content if part.type == "text")
    return text, [getattr(part, "source", None) for part in content if part.type != "text"]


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


def shown(history: Sequence[ours.ChatMessage], sent: Sequence[ui.Message]) -> list[Any]:
    """The history as AG-UI's messages. The client's own results stand in for the stored ones."""
    left = {call: each for call, each in results(sent).items() if not each.subagent_run_id}
    found, called = list[Any](), set[str]()
    for each in history:
        message = each.message
        if isinstance(message, ours.UserMessage):
            id = each.id[len(PREFIX) + 8 :] if each.id.startswith(PREFIX) else each.id
            found.append(ui.UserMessage(id=id, content=_content(message)))
        elif isinstance(message, ours.AssistantMessage):
            calls = [
                ui.ToolCall(id=c.id, function=ui.FunctionCall(name=c.name, arguments=c.arguments))
                for c in message.calls
            ]
            called.update(call.id for call in calls)
            text = message.text or None
            found.append(ui.AssistantMessage(id=each.id, content=text, tool_calls=calls or None))
        else:
            call = message.call_id
            id = left.pop(call).id if call in left else result_id(call)
            found.append(ui.ToolMessage(id=id, tool_call_id=call, content=message.text))
    return found + [each for each in left.values() if each.tool_call_id in called]


def _content(message: ours.UserMessage) -> Any:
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


def outcome(root: str, questions: Sequence[ours.Question], front_end: Collection[str]) -> Any:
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


def resumed(question: ours.Question, entry: ui.ResumeEntry) -> ours.Ruling:
    """Raises `InvalidAnswer`. Nothing but a plain yes approves, so that no edit is ever missed."""
    payload = entry.payload
    if entry.status == "cancelled":
        return ours.Refuse()
    if question.schema is not None:
        return ours.Supply(payload)
    given = {k: v for k, v in payload.items() if v is not None} if isinstance(payload, dict) else {}
    match payload if isinstance(payload, bool) else given.pop("approved", None):
        case False:
            return ours.Refuse(str(given.get("reason", "")))
        case True if given.keys() <= {"editedArgs", "reason"}:
            if isinstance(edited := given.get("editedArgs"), dict | None):
                return ours.Approve(edited)
    shape = '{"approved": true or false}, with "editedArgs" or "reason" if you like'
    raise ours.InvalidAnswer(f"the payload for interrupt {entry.interrupt_id} must be {shape}")


def returned(question: ours.Question, message: ui.ToolMessage) -> ours.Ruling:
    """A tool message's content is text, so it is parsed for a tool that wants something else."""
    if message.error:
        return ours.Refuse(message.error)
    text, files = _parts(message.content)
    if files:
        text += "\n\n[The result also had attachments, which cannot be shown.]"
    is_data = question.schema and question.schema.get("type") != "string"
    return ours.Supply(loaded(text, text) if is_data else text)
