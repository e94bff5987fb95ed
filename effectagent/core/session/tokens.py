"""The message that an entry holds, its text, and its tokens as estimated with no tokenizer.

Characters divided by four is up to seven times too low for JSON and Chinese. Weighing each UTF-8
byte by its class errs high on prose, code, JSON and Chinese, and about a third low on base64.
"""

import json
import zlib
from collections.abc import Sequence
from functools import lru_cache

from effectagent.domain import AssistantMessage, Message, ToolSpec, UserMessage, log

_PER_MESSAGE = 5
PER_IMAGE = 1600
_SCALE = 20
_PIECE = 1170  # So many characters that their weights, of at most 56, add up to under 65,521.


def _weight(byte: int) -> float:
    char = chr(byte)
    if byte > 127:
        return 0.7
    if char.isalpha():
        return 0.25 if char.islower() else 0.6
    if char.isdigit() or char == "\n":
        return 1
    return 0.1 if char == " " else 0.75


_WEIGHTS = bytes(round(_weight(byte) * _SCALE) for byte in range(256))


def estimate(text: str) -> int:
    """Estimate the tokens in a text, with no tokenizer. The count is seldom too low."""
    total, start = 0, 0
    while start < len(
        text
    ):  # In pieces, since a copy of a huge result would cost several times its size.
        weights = (
            text[start : (start := start + _PIECE)].encode("utf-8", "replace").translate(_WEIGHTS)
        )
        # The low half of an Adler checksum is the sum of the bytes, ten times sooner than `sum`.
        total += zlib.adler32(weights, 0) & 0xFFFF
    return -(-total // _SCALE)


def text_of(message: Message) -> str:
    """Give all the text of a message, the arguments of its calls included."""
    if isinstance(message, AssistantMessage) and message.calls:
        lines = [message.text] if message.text else []
        for call in message.calls:
            lines.append(f"{call.name}({call.arguments})")
        return "\n".join(lines)
    return message.text


def overhead(message: Message) -> int:
    """The tokens that a message takes beyond its text."""
    if isinstance(message, AssistantMessage):
        reasoning = len(message.reasoning.data) // 6 if message.reasoning else 0
        return _PER_MESSAGE * (1 + 2 * len(message.calls)) + reasoning
    return _PER_MESSAGE + PER_IMAGE * len(message.images)


def size(message: Message) -> int:
    return estimate(text_of(message)) + overhead(message)


def schema_text(tools: Sequence[ToolSpec]) -> str:
    """Give about what a provider puts in the prompt for these tools."""
    return "\n".join(map(_described, tools))


@lru_cache(maxsize=1024)  # Every run asks.
def _described(tool: ToolSpec) -> str:
    return f"{tool.name} {tool.description} {json.dumps(tool.parameters, ensure_ascii=False)}"


def fit(text: str, tokens: int, *, lines: int | None = None, size: int | None = None) -> int:
    """Give the length of the longest start of `text` within so many tokens, lines and bytes."""
    low, high = 0, min(len(text), tokens * 10)  # Spaces are the cheapest text.
    while low < high:
        middle = (low + high + 1) // 2
        start = text[:middle]
        if (
            estimate(start) <= tokens
            and (lines is None or start.count("\n") < lines)
            and (size is None or len(start.encode(errors="replace")) <= size)
        ):
            low = middle
        else:
            high = middle - 1
    return low


def head_and_tail(text: str, tokens: int, way_back: str = "") -> str:
    """Give the text within about so many tokens, with a notice where its middle was."""
    if len(text) <= tokens * 10 and estimate(text) <= tokens:
        return text
    half = max(tokens - 20 - estimate(way_back), 0) // 2
    head = fit(text, half)
    end = max(len(text) - fit(text[: -10 * half - 1 : -1], half), head)
    return f"{text[:head]}\n[{end - head:,} characters left out.{way_back}]\n{text[end:]}"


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
