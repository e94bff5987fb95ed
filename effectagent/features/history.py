"""Sessions as a person sees them: a list, and each one's chat, in which compaction has no part."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from math import isfinite

from attrs import evolve

from effectagent.domain import (
    AssistantMessage,
    ChatMessage,
    InvalidCursor,
    InvalidOutput,
    Message,
    Record,
    Ruling,
    SessionInfo,
    SessionPage,
    StoreError,
    log,
)
from effectagent.domain.log import Began, Returned
from effectagent.features.code import INNER
from effectagent.kernel import Do, blocking, effect, fail, service
from effectagent.rules import edited, in_force
from effectagent.services import Store

MAX_PAGE = 1000
_RECORDS = 200
_BLANK = Record("", Began())
_store = service(Store)


def chat(records: Sequence[Record], tools: bool) -> list[ChatMessage]:
    """The conversation in a whole log, with its calls and results if `tools` is set."""
    messages: list[ChatMessage] = []
    open_calls: dict[str, tuple[int, int]] = {}  # Each key's message, and its place in that.
    prompted_at, ends_in_answer, holds = 0, False, False
    held: list[ChatMessage] = []  # The latest reply, while its text has yet to pass.
    agent = ""

    def said_in(record: Record, message: Message) -> ChatMessage:
        return ChatMessage(record.id, record.time, message, agent)

    for position, record in in_force(records):
        entry = record.entry
        if isinstance(entry, log.Prompted):
            messages.append(said_in(record, entry.message))
            prompted_at, ends_in_answer, held = position, False, []
        elif isinstance(entry, log.Configured):
            holds, agent = entry.profile.hold_text, entry.profile.name
        elif isinstance(entry, log.Accepted):
            messages += held
        elif isinstance(entry, log.Replied):
            message = entry.reply.message
            held = [said_in(record, AssistantMessage(message.text))] * holds
            message = AssistantMessage("", message.calls) if holds else message
            final = not (message.calls or entry.wrap_up or prompted_at > entry.seen)
            message = message if tools else evolve(message, calls=())
            for index in range(len(message.calls)):
                open_calls[f"{record.id.removeprefix('a')}.{index + 1}"] = len(messages), index
            if said := bool(message.text.strip() or message.calls):
                messages.append(said_in(record, message))
            ends_in_answer = said and final
        elif isinstance(entry, log.Answered) and entry.key in open_calls:
            at, index = open_calls[entry.key]
            messages[at] = _as_run(messages[at], index, entry.decision)
        elif isinstance(entry, log.Returned) and tools and INNER not in entry.result.call_id:
            open_calls.pop(entry.key, None)
            messages.append(said_in(record, entry.result))
        elif ends_in_answer and _sends_back(entry, records[position : position + 1]):
            messages.pop()  # Nobody was given that answer.
            ends_in_answer = False
    return messages


def _as_run(said: ChatMessage, index: int, ruling: Ruling) -> ChatMessage:
    """A reply with the arguments that a person gave one of its calls."""
    assert isinstance(said.message, AssistantMessage)
    calls = list(said.message.calls)
    calls[index] = edited(calls[index], ruling) or calls[index]
    return evolve(said, message=evolve(said.message, calls=tuple(calls)))


def _sends_back(entry: log.Entry, following: Sequence[Record]) -> bool:
    if isinstance(entry, log.Ended):
        return isinstance(entry.error, InvalidOutput)
    # A nudge that only leads back to an earlier question finds no fault with the answer.
    returns = any(isinstance(record.entry, log.TakenUp) for record in following)
    return isinstance(entry, log.Nudged) and not returns


@effect
def history(session: str, tools: bool) -> Do[list[ChatMessage], StoreError]:
    records: list[Record] = []
    while more := (yield from _store.read(session, len(records), _RECORDS)):
        # Results are most of a log's size, so those that nobody wants only keep their places.
        records += [_BLANK if isinstance(r.entry, Returned) and not tools else r for r in more]
    return (yield from blocking(lambda: chat(records, tools)))


@effect
def page(owner: str | None, limit: int, after: str | None) -> Do[SessionPage, StoreError]:
    try:
        before = _place(after) if after else None
    except ValueError:  # It comes back from a browser, so a bad one is a failure and no bug.
        return (yield from fail(InvalidCursor(f"{after!r:.60} is no cursor of a page of sessions")))
    found = yield from _store.newest(owner, limit + 1, before)
    return SessionPage(tuple(found[:limit]), _cursor(found[:limit]) if found[limit:] else None)


def _cursor(listed: Sequence[SessionInfo]) -> str:
    """A place in the order and not a session, so that it outlasts deletions and additions."""
    return urlsafe_b64encode(f"{listed[-1].created!r} {listed[-1].id}".encode()).decode().strip("=")


def _place(cursor: str) -> tuple[float, str]:
    created, id = urlsafe_b64decode(f"{cursor}==").decode().split(" ", 1)
    if not isfinite(float(created)) or "\0" in id:
        raise ValueError(cursor)
    return float(created), id
