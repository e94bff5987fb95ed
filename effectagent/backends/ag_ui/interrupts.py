"""Questions as AG-UI's interrupts, and a client's answers to them as rulings."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from ag_ui import core as ui

from effectagent.backends.ag_ui.messages import text_of
from effectagent.backends.ag_ui.telling import call_id
from effectagent.domain import Approve, InvalidAnswer, Question, Refuse, Ruling, Supply

_APPROVAL = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "editedArgs": {"type": "object", "description": "Replaces the call's arguments."},
        "reason": {"type": "string", "description": "Why not. The model is told."},
    },
    "required": ["approved"],
}


def outcome(root: str, questions: Sequence[Question], front_end: Collection[str]) -> Any:
    """How a run finishes. A front-end tool is no interrupt: its client answers with a message."""
    pending, interrupts = [], []
    for question in questions:
        call = call_id(root, question.session, question.call.id)
        if question.schema is not None and question.call.name in front_end:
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
