"""Starting a session from messages that were said elsewhere."""

import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from effectagent.domain import (
    Answer,
    AssistantMessage,
    ChatMessage,
    Event,
    Message,
    Profile,
    Reply,
    RunError,
    ToolCall,
    ToolResult,
    UserMessage,
    View,
)
from effectagent.domain.log import Entry, Nudged, Prompted, Replied, Returned
from effectagent.kernel import Do, Effect, Layer, around, effect, fail, locally, service, succeed
from effectagent.rules import configuring, history_problem
from effectagent.services import Events, Loop, Opening, Sessions, Store, holding

Earlier: TypeAlias = Message | ChatMessage | Mapping[str, Any]
_OPENING = "The conversation begins."  # Providers want the user to speak first.
_sessions = service(Sessions)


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
    if problem := history_problem([*first, *found, around_them]):
        raise ValueError(f"history: {problem}")
    return found


def _message(given: Any, names: Mapping[str, str]) -> Message:
    """A dict is read as Chat Completions writes it."""
    if isinstance(given, ChatMessage):
        return given.message
    if isinstance(given, UserMessage | AssistantMessage | ToolResult):
        return given
    content = given.get("content") or ""
    text = content if isinstance(content, str) else "\n\n".join(part["text"] for part in content)
    if given["role"] == "tool":
        return ToolResult(given["tool_call_id"], names[given["tool_call_id"]], text or "(no text)")
    calls = tuple(
        ToolCall(each["id"], each["function"]["name"], each["function"]["arguments"] or "{}")
        for each in given.get("tool_calls") or ()
    )
    if given["role"] not in ("user", "assistant"):
        raise KeyError(given["role"])
    return UserMessage(text) if given["role"] == "user" else AssistantMessage(text, calls)


def starting_with(messages: Sequence[Message], profile: Profile) -> Layer:
    """Store the messages before the first run. They are no news, so no listener hears them."""
    mark = f"earlier-{zlib.crc32(json.dumps([each.text for each in messages]).encode()):08x}"
    waiting = [True]

    @around(Events.emit)
    def unheard(inner: Events, event: Event) -> Effect[None]:
        return succeed(None)

    @effect
    def store(session: str) -> Do[None, RunError]:
        view = yield from _sessions.view(session)
        if not view.history:
            entries = _entries(view, configuring(view, profile), messages, mark)
            yield from locally(_sessions.append(session, entries), unheard)
        elif not (yield from service(Store).get(session, mark)):
            problem = "history= starts a new session, and this one has messages already"
            yield from fail(RunError(problem, session=session))

    @around(Loop.run)
    def first(inner: Loop, session: str, opening: Opening | None = None) -> Do[Answer, RunError]:
        if waiting and waiting.pop():  # Later runs are those of its subagents.
            yield from holding(_sessions, session, store(session))
        return (yield from inner.run(session, opening))

    return first


def _entries(
    view: View, entries: dict[str, Entry], messages: Sequence[Message], mark: str
) -> dict[str, Entry]:
    number, keys = view.replies, {}
    if isinstance(messages[0], AssistantMessage):
        entries[mark] = Nudged(_OPENING)
    for message in messages:
        position = view.length + len(entries)
        if isinstance(message, UserMessage):
            entries[f"{mark}-{position}" if mark in entries else mark] = Prompted(message)
        elif isinstance(message, AssistantMessage):
            number += 1
            keys = {call.id: f"{number}.{n}" for n, call in enumerate(message.calls, 1)}
            entries[f"a{number}"] = Replied(Reply(message), position, wrap_up=True)  # No run's end.
        else:
            entries[f"t{keys[message.call_id]}"] = Returned(keys[message.call_id], message)
    return entries
