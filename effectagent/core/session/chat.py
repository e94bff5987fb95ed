"""A log as chat history. Compaction only changes what the model sees, so it plays no part here."""

from __future__ import annotations

from collections.abc import Sequence

from attrs import evolve

from effectagent.core.session.positions import in_force
from effectagent.core.session.rulings import edited
from effectagent.domain import AssistantMessage, InvalidOutput, Message, Record, Ruling, log
from effectagent.domain.chat import ChatMessage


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
        elif isinstance(entry, log.Returned) and tools:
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
