"""What no service and no layer may do to a session. docs/guarantees.md lists the guarantees."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import attrs

from effectagent.core.run.replies import history_problem
from effectagent.core.session.fold import apply
from effectagent.core.session.limits import Limits
from effectagent.domain import AssistantMessage, Message, Record, ToolResult, UserMessage, View, log
from effectagent.domain.errors import Guarantee

Broken: TypeAlias = tuple[str, Guarantee]
"""A message for the programmer, and the name of the guarantee."""

_TO_COME = UserMessage("…")
_RESERVED = re.compile(r"a\d+|t\d+\.\d+").fullmatch  # The ids of replies and results.
_CONVERSATION = (
    log.Prompted,
    log.Nudged,
    log.Reaped,
    log.Replied,
    log.Returned,
    log.Hidden,
    log.Summarized,
)


def unstorable(entries: Mapping[str, log.Entry]) -> str | None:
    """Why an entry of the user's own cannot be kept, if it cannot."""
    for id, entry in entries.items():
        if not (attrs.has(type(entry)) or dataclasses.is_dataclass(type(entry))):
            return f"an entry is an attrs class or a dataclass, not {entry!r:.60}"
        if isinstance(entry, log.Rewound):  # In the middle of a run, it could drop the request.
            return "a rewind cannot be appended by hand: use `Agent.rewind`"
        if _RESERVED(id) and not isinstance(entry, log.Replied | log.Returned):
            return f"ids such as {id!r} are kept for replies and results: choose another"
    return None


def touches_conversation(entry: log.Entry) -> bool:
    return isinstance(entry, _CONVERSATION)


def request_problem(messages: Sequence[Message]) -> str | None:
    """`history_problem`, but the model may have the last word, as in a prefilled reply."""
    open_ended = messages and isinstance(messages[-1], AssistantMessage)
    return history_problem([*messages, _TO_COME] if open_ended else messages)


def conversation_problem(view: View) -> str | None:
    """Why the next request would be invalid, whatever the open calls return."""
    turn, messages = view.turn, list(view.history.messages)
    if turn.reply:
        messages.append(turn.reply.message)
        for each in (each for each in turn.calls if not each.by):
            result = each.result and each.result.message
            messages.append(result or ToolResult(each.call.id, each.call.name, "…"))
    return history_problem([*messages, *(item.message for item in turn.waiting), _TO_COME])


def broken_by(view: View, records: Sequence[Record]) -> Broken | None:
    """The guarantee that appending these records would break."""
    before = view
    for record in records:
        earlier, view = view, apply(view, record)
        if isinstance(entry := record.entry, log.Summarized):
            broken = _bad_summary(entry, view) or _lost_request(earlier, view, entry.seen)
        else:
            broken = _lost_request(earlier, view) if isinstance(entry, log.Hidden) else None
        if broken:
            return broken
    return _invalid(before, view)


def broken_by_strategy(before: View, after: View) -> Broken | None:
    """The guarantee that a compaction strategy has broken, by whatever way it wrote."""
    if after.replies != before.replies:
        return _say("valid request", "the compaction strategy added a reply of its own")
    if after.pending and not (before.pending or after.pending.auto):
        return _say("progress", "the compaction strategy marked an automatic compaction as manual")
    return _lost_request(before, after) or _invalid(before, after)


def _bad_summary(entry: log.Summarized, after: View) -> Broken | None:
    if not without_thinking(entry.summary).strip():
        return _say("sound summary", "the summary is empty")
    summary = after.history[0].tokens
    others = after.briefing.tokens + sum(i.tokens for i in Limits(after).requests()[-1:])
    if summary + others >= after.window:
        free = max(after.window - others, 0)
        return _say("sound summary", f"the summary takes {summary:,} tokens, of {free:,} free")
    return None


def _lost_request(before: View, after: View, seen: int | None = None) -> Broken | None:
    active = [] if before.answer is not None else Limits(before).requests(seen)
    shown = {item.id: item.message for item in after.history}
    for item in active[:1] + active[-1:]:
        if shown.get(item.id) != item.message:
            return _say("active request", f"the user's message {item.message.text!r:.60} would go")
    return None


def _invalid(before: View, after: View) -> Broken | None:
    # A session that is invalid already must stay open to the entries that mend it.
    if (problem := conversation_problem(after)) and not conversation_problem(before):
        return invalid_request(problem)
    return None


def invalid_request(problem: str) -> Broken:
    return _say("valid request", problem)


def _say(guarantee: Guarantee, problem: str) -> Broken:
    return f"the guarantee '{guarantee}' would be broken: {problem}", guarantee


# A chat template may write the opening tag itself, and a reply may be cut before the closing one.
_THINKING = re.compile(r"(?ms)\A(?:\s*<think>.*?(?:</think>|\Z)|.*?^</think>)")


def without_thinking(text: str) -> str:
    """The text that follows a leading `<think>` block."""
    return _THINKING.sub("", text, count=1)
