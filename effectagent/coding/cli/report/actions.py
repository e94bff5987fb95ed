"""What an agent did, in order: each prompt that it got, and each call with how it ended."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Literal

from attrs import frozen

from effectagent.coding.cli import changes
from effectagent.coding.cli.display import describe, is_denial
from effectagent.coding.cli.output import line
from effectagent.domain import Record, ToolCall, ToolResult, View, log

_LONGEST = 10_000  # Characters of each text.


@frozen
class Action:
    id: str  # Of the entry, by which a rewind names it.
    kind: Literal["prompt", "remark", "done", "failed", "denied", "unfinished"]
    title: str
    arguments: str = ""
    diff: str = ""
    output: str = ""


def actions_of(before: View, record: Record) -> Iterator[Action]:
    match record.entry:
        case log.Prompted(message):
            if before.answer:  # Only the latest answer has a section of its own.
                yield Action(before.history[-1].id, "remark", line(before.answer, 300))
            yield Action(record.id, "prompt", line(message.text, 300))
        case log.Replied(reply) if reply.message.calls and reply.message.text.strip():
            yield Action(record.id, "remark", line(reply.message.text, 300))
        case log.Returned(key, result):
            calls = (each.call for each in before.calls if each.key == key)
            yield _called(record.id, next(calls, ToolCall("", result.name)), result)


def unfinished(view: View) -> list[Action]:
    return [_called("", each.call, None) for each in view.calls if not each.result]


def _called(id: str, call: ToolCall, result: ToolResult | None) -> Action:
    diff = "\n".join(changes.stated(call) or ())
    arguments = "\n".join(
        f"{name}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for name, value in json.loads(call.arguments).items()
        if not (diff and name in changes.TEXTS)
    )
    title, texts = describe(call), map(shortened, (arguments, diff, result.text if result else ""))
    if result is None or not result.is_error:
        return Action(id, "done" if result else "unfinished", title, *texts)
    return Action(id, "denied" if is_denial(result) else "failed", title, *texts)


def shortened(text: str, most: int = _LONGEST) -> str:
    """Its start and its end, since the end is where a command says what went wrong."""
    half = most // 2
    return text if len(text) <= most else f"{text[:half]}\n[… left out …]\n{text[-half:]}"
