"""What no service and no layer may do to a session. docs/interpreters.md lists the guarantees.

Each guard stands next to the provider of its service, inside all hooks and interceptors, and stays
when the provider is replaced. On the loop's own, unchanged calls it only checks who made them, and
then calls `__wrapped__`, the provider's own method, which spares the fiber an effect.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from attrs import fields, has

from effectagent.core.run.calls import judge_rewritten
from effectagent.core.run.containment import masked
from effectagent.core.run.replies import history_problem
from effectagent.core.session.fold import apply
from effectagent.core.session.limits import Limits
from effectagent.core.session.sessions import records_of
from effectagent.core.session.tokens import message_of
from effectagent.domain import (
    AssistantMessage,
    GuaranteeBroken,
    ModelRequest,
    Paused,
    Question,
    Record,
    RunError,
    StoreError,
    ToolCall,
    ToolResult,
    UserMessage,
    View,
    log,
)
from effectagent.domain.errors import BadCompaction, Guarantee
from effectagent.domain.history import Messages
from effectagent.kernel import Do, Interpreter, fail
from effectagent.kernel.interpreter import guard, screen
from effectagent.services import Model, Sessions, Store, ToolContext, ToolOutput, Tools

Broken: TypeAlias = tuple[str, Guarantee]
"""A message for the programmer, and the name of the guarantee."""

_TO_COME = UserMessage("…")
_RESERVED = re.compile(r"a\d+|t\d+\.\d+").fullmatch  # The ids of replies and results.


def conversation_problem(view: View) -> str | None:
    """Why the next request would be invalid, whatever the open calls return."""
    turn = view.turn
    then = [turn.reply.message] if turn.reply else []
    for each in (each for each in turn.calls if turn.reply and not each.by):
        result = each.result and each.result.message
        then.append(result or ToolResult(each.call.id, each.call.name, "…"))
    waiting = (item.message for item in turn.waiting)
    return history_problem(view.history.messages, [*then, *waiting, _TO_COME])


def check_conversation(before: View, records: Sequence[Record]) -> None:
    """Fail if appending these records would break a guarantee."""
    turn, view, broken = before.turn, before, None
    known = {item.id for item in (*view.history, *turn.waiting, turn.reply) if item}
    for record in (record for record in records if record.id not in known):
        earlier, view = view, apply(view, record)
        if isinstance(entry := record.entry, log.Summarized):
            broken = broken or _bad_summary(entry, view) or _lost_request(earlier, view, entry.seen)
        elif isinstance(entry, log.Hidden):
            broken = broken or _lost_request(earlier, view)
    if broken := broken or _invalid(before, view):
        edits = any(isinstance(record.entry, log.Hidden | log.Summarized) for record in records)
        raise (BadCompaction if edits else GuaranteeBroken)(*broken)


def broken_by_strategy(before: View, after: View) -> Broken | None:
    """The guarantee that a compaction strategy has broken, by whatever way it wrote."""
    if after.replies != before.replies:
        return breach("valid request", "the compaction strategy added a reply of its own")
    if after.pending and not (before.pending or after.pending.auto):
        return breach(
            "progress", "the compaction strategy marked an automatic compaction as manual"
        )
    return _lost_request(before, after) or _invalid(before, after)


def _bad_summary(entry: log.Summarized, after: View) -> Broken | None:
    if not without_thinking(entry.summary).strip():
        return breach("sound summary", "the summary is empty")
    summary = after.history[0].tokens
    others = after.briefing.tokens + sum(i.tokens for i in Limits(after).requests()[-1:])
    if summary + others >= after.window:
        free = max(after.window - others, 0)
        return breach("sound summary", f"the summary takes {summary:,} tokens, of {free:,} free")
    return None


def _lost_request(before: View, after: View, seen: int | None = None) -> Broken | None:
    active = [] if before.answer is not None else Limits(before).requests(seen)
    shown = {item.id: item.message for item in after.history}
    for item in active[:1] + active[-1:]:
        if shown.get(item.id) != item.message:
            return breach(
                "active request", f"the user's message {item.message.text!r:.60} would go"
            )
    return None


def _invalid(before: View, after: View) -> Broken | None:
    # A session that is invalid already must stay open to the entries that mend it.
    if (problem := conversation_problem(after)) and not conversation_problem(before):
        return breach("valid request", problem)
    return None


def breach(guarantee: Guarantee, problem: str) -> Broken:
    return f"the guarantee '{guarantee}' would be broken: {problem}", guarantee


# A chat template may write the opening tag itself, and a reply may be cut before the closing one.
_THINKING = re.compile(r"(?ms)\A(?:\s*<think>.*?(?:</think>|\Z)|.*?^</think>)")


def without_thinking(text: str) -> str:
    """The text that follows a leading `<think>` block."""
    return _THINKING.sub("", text, count=1)


def _valid_request(inner: Any, request: ModelRequest) -> object:
    if request.source.session and not isinstance(messages := request.messages, Messages):
        prefilled = messages and isinstance(messages[-1], AssistantMessage)
        if problem := history_problem(messages, [_TO_COME] if prefilled else []):
            return fail(GuaranteeBroken(*breach("valid request", problem)))
    return inner.complete.__wrapped__(request)


def _allowed_call(inner: Any, call: ToolCall, context: ToolContext) -> object:
    # The loop has judged the call that is open under this key, and no other.
    if (judged := context.view.turn.call(context.key)) and judged.call is call:
        return inner.run.__wrapped__(call, context)
    return _judged_call(inner, call, context)


def _judged_call(inner: Tools, call: ToolCall, context: ToolContext) -> Do[ToolOutput, Exception]:
    objection = (yield from judge_rewritten(call, context)) if context.view.calls else None
    if isinstance(objection, Question):
        raise Paused("", (objection,))
    if objection:
        raise objection
    return (yield from masked(inner.run(call, context)))


def _sound_entries(inner: Any, session: str, entries: Mapping[str, log.Entry]) -> object:
    if isinstance(entries, log.Sound):
        return inner.append.__wrapped__(session, entries)
    return _checked_append(inner, session, entries)


def _checked_append(
    inner: Sessions, session: str, entries: Mapping[str, log.Entry]
) -> Do[View, RunError]:
    if not isinstance(entries, Mapping):
        raise TypeError(f"append takes entries by id, as {{'note-1': entry}}, not {entries!r:.60}")
    for id, entry in entries.items():
        if not (has(type(entry)) or dataclasses.is_dataclass(type(entry))):
            raise StoreError(f"an entry is an attrs class or a dataclass, not {entry!r:.60}")
        if isinstance(entry, log.Rewound):  # In the middle of a run, it could drop the request.
            raise StoreError("a rewind cannot be appended by hand: use `Agent.rewind`")
        if _RESERVED(id) and not isinstance(entry, log.Replied | log.Returned):
            raise StoreError(f"ids such as {id!r} are kept for replies and results: choose another")
    if any(message_of(each) or isinstance(each, log.Hidden) for each in entries.values()):
        view = yield from inner.view(session)
        check_conversation(view, (yield from records_of(entries, 0)))
    return (yield from inner.append(session, entries))


def _current_snapshot(inner: Store, session: str) -> Do[View | None, StoreError]:
    """A user's store may give back a view that an earlier version pickled. That one is rebuilt."""
    try:
        view = yield from inner.load(session)
    except (AttributeError, ImportError, TypeError):  # Its classes have changed since.
        return None
    return view if all(hasattr(view, field.name) for field in fields(View)) else None


GUARDS = Interpreter(
    guard(Model.complete, _valid_request),
    guard(Tools.run, _allowed_call),
    screen(Tools.run, lambda inner, call, context: masked(inner.run(call, context))),
    guard(Store.load, _current_snapshot),
    guard(Sessions.append, _sound_entries),
)
