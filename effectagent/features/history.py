"""Conversations as people see them: listed, read whole, and begun from earlier messages."""

import json
import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from math import isfinite
from typing import Any, TypeAlias

from attrs import evolve

from effectagent import domain, kernel
from effectagent.domain import AssistantMessage, ChatMessage, Message, Record, UserMessage, log
from effectagent.features.code import INNER
from effectagent.kernel import Do, Layer, around, effect, service
from effectagent.rules import configuring, edited, history_problem, in_force
from effectagent.services import Events, Loop, Opening, Sessions, Store, holding

Earlier: TypeAlias = Message | ChatMessage | Mapping[str, Any]
MAX_PAGE = 1000
_RECORDS = 200
_BLANK = Record("", log.Began())
_OPENING = "The conversation begins."  # Providers want the user to speak first.
_sessions, _store = service(Sessions), service(Store)


def chat(records: Sequence[Record], tools: bool) -> list[ChatMessage]:
    """The conversation in a whole log, with its calls and results if `tools` is set."""
    messages: list[ChatMessage] = []
    open_calls: dict[str, tuple[int, int]] = {}  # Each key's message, and its place in that.
    held: list[ChatMessage] = []  # The latest reply, while its text has yet to pass.
    prompted_at, ends_in_answer, holds, agent = 0, False, False, ""
    for position, record in in_force(records):
        entry, id, time = record.entry, record.id, record.time
        if isinstance(entry, log.Prompted):
            messages.append(ChatMessage(id, time, entry.message, agent))
            prompted_at, ends_in_answer, held = position, False, []
        elif isinstance(entry, log.Configured):
            holds, agent = entry.profile.hold_text, entry.profile.name
        elif isinstance(entry, log.Accepted):
            messages += held
        elif isinstance(entry, log.Replied):
            message = entry.reply.message
            held = [ChatMessage(id, time, AssistantMessage(message.text), agent)] * holds
            message = AssistantMessage("", message.calls) if holds else message
            final = not (message.calls or entry.wrap_up or prompted_at > entry.seen)
            message = message if tools else evolve(message, calls=())
            for index in range(len(message.calls)):
                open_calls[f"{id.removeprefix('a')}.{index + 1}"] = len(messages), index
            if said := bool(message.text.strip() or message.calls):
                messages.append(ChatMessage(id, time, message, agent))
            ends_in_answer = said and final
        elif isinstance(entry, log.Answered) and entry.key in open_calls:
            at, index = open_calls[entry.key]  # It shows the arguments that a person gave it.
            reply: Any = messages[at].message
            calls = list(reply.calls)
            calls[index] = edited(calls[index], entry.decision) or calls[index]
            messages[at] = evolve(messages[at], message=evolve(reply, calls=tuple(calls)))
        elif isinstance(entry, log.Returned) and tools and INNER not in entry.result.call_id:
            open_calls.pop(entry.key, None)
            messages.append(ChatMessage(id, time, entry.result, agent))
        elif ends_in_answer and _sends_back(entry, records[position : position + 1]):
            messages.pop()  # Nobody was given that answer.
            ends_in_answer = False
    return messages


def _sends_back(entry: log.Entry, following: Sequence[Record]) -> bool:
    if isinstance(entry, log.Ended):
        return isinstance(entry.error, domain.InvalidOutput)
    # A nudge that only leads back to an earlier question finds no fault with the answer.
    returns = any(isinstance(record.entry, log.TakenUp) for record in following)
    return isinstance(entry, log.Nudged) and not returns


@effect
def history(session: str, tools: bool) -> Do[list[ChatMessage], domain.StoreError]:
    records: list[Record] = []
    while more := (yield from _store.read(session, len(records), _RECORDS)):
        # Results are most of a log's size, so those that nobody wants only keep their places.
        records += [_BLANK if isinstance(r.entry, log.Returned) and not tools else r for r in more]
    return (yield from kernel.blocking(lambda: chat(records, tools)))


@effect
def page(owner: str | None, limit: int, after: str | None) -> Do[domain.SessionPage, Any]:
    """A cursor is a place in the order and not a session, so it outlasts deletions."""
    found = yield from _store.newest(owner, limit + 1, _place(after) if after else None)
    if not found[limit:]:
        return domain.SessionPage(tuple(found), None)
    place = f"{found[limit - 1].created!r} {found[limit - 1].id}".encode()
    return domain.SessionPage(tuple(found[:limit]), urlsafe_b64encode(place).decode().strip("="))


def _place(cursor: str) -> tuple[float, str]:
    with suppress(ValueError):  # It comes back from a browser, so a bad one is no bug.
        created, id = urlsafe_b64decode(f"{cursor}==").decode().split(" ", 1)
        if isfinite(float(created)) and "\0" not in id:
            return float(created), id
    raise domain.InvalidCursor(f"{cursor!r:.60} is no cursor of a page of sessions")


def messages_of(history: Iterable[Earlier]) -> list[Message]:
    """Raises `ValueError` for messages that a provider would refuse."""
    found: list[Message] = []
    names: dict[str, str] = {}
    for number, each in enumerate(history, 1):
        try:
            message = _message(each, names)
        except (KeyError, TypeError, AttributeError):
            form = '{"role": "user" or "assistant", "content": text}'
            advice = f"give {form}, and pass a system message as the agent's prompt"
            raise ValueError(f"history: message {number} is {each!r:.60}: {advice}") from None
        if isinstance(message, AssistantMessage):
            names |= {call.id: call.name for call in message.calls}
        if message not in (UserMessage(""), AssistantMessage()):
            found.append(message)
    around_them = UserMessage(_OPENING)
    first = [around_them] if found and isinstance(found[0], AssistantMessage) else []
    if found and (problem := history_problem([*first, *found, around_them])):
        raise ValueError(f"history: {problem}")
    return found


def _message(given: Any, names: Mapping[str, str]) -> Message:
    """A dict is read as Chat Completions writes it."""
    if isinstance(given, ChatMessage):
        return given.message
    if isinstance(given, UserMessage | AssistantMessage | domain.ToolResult):
        return given
    content = given.get("content") or ""
    text = content if isinstance(content, str) else "\n\n".join(part["text"] for part in content)
    if given["role"] == "tool":
        return domain.ToolResult(id := given["tool_call_id"], names[id], text or "(no text)")
    calls = tuple(
        domain.ToolCall(each["id"], each["function"]["name"], each["function"]["arguments"] or "{}")
        for each in given.get("tool_calls") or ()
    )
    if given["role"] not in ("user", "assistant"):
        raise KeyError(given["role"])
    return UserMessage(text) if given["role"] == "user" else AssistantMessage(text, calls)


def starting_with(messages: Sequence[Message], profile: domain.Profile) -> Layer:
    """Store the messages before the first run. They are no news, so no listener hears them."""
    mark = f"earlier-{zlib.crc32(json.dumps([each.text for each in messages]).encode()):08x}"
    waiting, unheard = [True], around(Events.emit)(lambda inner, event: kernel.succeed(None))

    @effect
    def store(session: str) -> Do[None, domain.RunError]:
        view = yield from _sessions.view(session)
        if not view.history:
            entries = _entries(view, configuring(view, profile), messages, mark)
            yield from kernel.locally(_sessions.append(session, entries), unheard)
        elif not (yield from _store.get(session, mark)):
            problem = "history= starts a new session, and this one has messages already"
            raise domain.RunError(problem, session=session)

    @around(Loop.run)
    def first(inner: Loop, session: str, opening: Opening | None = None) -> Do[Any, Any]:
        if waiting and waiting.pop():  # Later runs are those of its subagents.
            yield from holding(_sessions, session, store(session))
        return (yield from inner.run(session, opening))

    return first


def _entries(
    view: domain.View, entries: dict[str, log.Entry], messages: Sequence[Message], mark: str
) -> dict[str, log.Entry]:
    number, keys = view.replies, {}
    if isinstance(messages[0], AssistantMessage):
        entries[mark] = log.Nudged(_OPENING)
    for message in messages:
        position = view.length + len(entries)
        if isinstance(message, UserMessage):
            entries[f"{mark}-{position}" if mark in entries else mark] = log.Prompted(message)
        elif isinstance(message, AssistantMessage):  # It is marked as a wrap-up, to end no run.
            number += 1
            keys = {call.id: f"{number}.{n}" for n, call in enumerate(message.calls, 1)}
            entries[f"a{number}"] = log.Replied(domain.Reply(message), position, wrap_up=True)
        else:
            entries[f"t{keys[message.call_id]}"] = log.Returned(keys[message.call_id], message)
    return entries
