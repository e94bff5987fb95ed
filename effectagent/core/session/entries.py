"""Which entries of the log are messages."""

from __future__ import annotations

from effectagent.domain import Message, UserMessage, log


def message_of(entry: log.Entry) -> Message | None:
    """What an entry adds to the conversation."""
    if isinstance(entry, log.Replied):
        return entry.reply.message
    if isinstance(entry, log.Returned):
        return entry.result
    if isinstance(entry, log.Prompted):
        return entry.message
    if isinstance(entry, log.Nudged):
        return UserMessage(entry.text)
    if isinstance(entry, log.Reaped) and entry.notice:
        return UserMessage(entry.notice)
    return UserMessage(entry.summary) if isinstance(entry, log.Summarized) else None
