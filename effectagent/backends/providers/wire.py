"""What the three APIs share: a stream of events, and small pieces of JSON."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeAlias

from attrs import define, field

from effectagent.core.run.replies import json_problem
from effectagent.domain import AssistantMessage, Image, ToolCall, Usage

Json: TypeAlias = dict[str, Any]
Kind: TypeAlias = Literal["invalid", "server", "connection", "timeout"]

_MAX_REPLY = 256 << 20
DONE = {"type": "[DONE]"}
_decode = json.JSONDecoder(strict=False).decode
_encode = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), allow_nan=False, default=dict
).encode


def parse(text: bytes) -> Any:
    """JSON, or None. Broken UTF-8 and raw newlines in strings are let through."""
    try:
        return _decode(text.removeprefix(BOM_UTF8).decode(errors="replace"))
    except (ValueError, RecursionError):
        return None


@define
class Reader:
    """Finds the events in a body by what it holds, since imitators get its content type wrong."""

    _fault: Callable[[str, Kind], Exception]
    _size: int = 0
    _rest: bytearray = field(factory=bytearray)  # Of the last line.
    _half: bool = False  # A CRLF that is cut in two is one line end, not a blank line as well.
    _data: list[bytes] = field(factory=list)  # The lines of an event that is not whole yet.
    _field: bytes = b""  # Of that event. Empty until the body turns out to be a stream.
    _others: list[bytes] = field(factory=list)

    def feed(self, chunk: bytes) -> Iterator[Any]:
        self._size += len(chunk)
        if self._size > _MAX_REPLY:
            raise self._fault(f"sent a reply of over {_MAX_REPLY >> 20} MB", "invalid")
        self._rest += chunk.removeprefix(b"\n" * self._half)
        self._half = chunk.endswith(b"\r") if chunk else self._half
        if b"\n" not in chunk and b"\r" not in chunk:
            return
        *lines, last = bytes(self._rest + b".").splitlines()
        self._rest, data = bytearray(last[:-1]), self._data
        for line in lines:
            name, _, value = line.removeprefix(BOM_UTF8).partition(b":")
            if is_data := name in (b"data", b"error"):
                self._field = name
                data.append(value)
            elif not self._field and name not in (b"", b"event", b"id", b"retry"):
                self._others.append(line)
            # Most events are one line, and some servers send no blank line after it.
            if len(data) == 1 if is_data else data and not line.strip():
                text = b"\n".join(data).strip()
                if (event := DONE if text == b"[DONE]" else parse(text)) is not None:
                    yield {"error": event} if self._field == b"error" else event
                elif is_data:
                    continue
                elif text.startswith(b"{"):  # Else it is a keep-alive.
                    raise self._fault("sent a broken stream", "connection")
                data.clear()

    def end(self) -> Iterator[Any]:
        yield from self.feed(b"\r\r")
        if not self._field and (text := b"\n".join(self._others).strip()):
            if (whole := parse(text)) is not None:
                yield {"whole": whole}
            elif not text.startswith((b"{", b"[")):  # Else it was cut short.
                raise self._fault("answered with no model's reply: check the base URL", "invalid")


def dumps(value: object) -> bytes:
    return _encode(value).encode(errors="replace")


def joined(values: Iterable[object]) -> bytes:
    """Elements of an array, without its brackets."""
    return b",".join(map(dumps, values))


def count(value: object) -> int:
    """A number of tokens, from a field that may be absent or null."""
    return int(value) if isinstance(value, int | float) and 0 < value < 1e12 else 0


def cost(usage: Json) -> float | None:
    """The dollars that a server says a reply cost, if it says."""

    def dollars(value: object) -> float | None:
        return float(value) if isinstance(value, int | float) and 0 <= value < 1e15 else None

    if (ticks := dollars(usage.get("cost_in_usd_ticks"))) is not None:  # xAI
        return ticks / 1e10
    charged = dollars(usage.get("cost"))  # OpenRouter
    upstream = dollars((usage.get("cost_details") or {}).get("upstream_inference_cost"))
    # With one's own key, the provider behind it sends its own bill. Otherwise that is included.
    if usage.get("is_byok"):
        return None if upstream is None else upstream + (charged or 0)
    return charged or upstream or charged


def usage_of(usage: Json, sent: str, made: str) -> Usage:
    """From either of OpenAI's APIs, which differ in their words for tokens `sent` and `made`."""
    details = usage.get(f"{sent}_tokens_details") or usage.get("prompt_token_details") or {}
    prompt, written = count(usage.get(f"{sent}_tokens")), count(details.get("cache_write_tokens"))
    read = count(
        details.get("cached_tokens")
        or usage.get("prompt_cache_hit_tokens")  # DeepSeek
        or usage.get("cached_tokens")  # Kimi
        or usage.get("num_cached_tokens")  # Mistral
    )
    # Gemini counts thinking only in the total.
    rest = count(usage.get("total_tokens")) - prompt if prompt else 0
    output = max(count(usage.get(f"{made}_tokens")), rest)
    return Usage(max(0, prompt - read - written), output, read, written, cost(usage))


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{image.data}"


def is_document(image: Image) -> bool:
    return not image.media_type.lower().startswith("image/")


def as_file(document: Image) -> Json:
    """OpenAI wants a name, and tells the format by it."""
    suffix = re.sub(r"\W.*", "", document.media_type.lower().partition("/")[2])
    return {"filename": f"document.{suffix}", "file_data": data_url(document)}


def as_function(call: ToolCall) -> Json:
    """A name or arguments that the model made up would get every later request refused."""
    name = re.sub(r"[^A-Za-z0-9_-]", "_", call.name)[:64] or "unnamed"
    return {"name": name, "arguments": "{}" if json_problem(call.arguments) else call.arguments}


def text_or_json(arguments: object) -> str:
    """Some servers send arguments as an object."""
    if arguments is None or isinstance(arguments, str):
        return arguments or ""
    return json.dumps(arguments, ensure_ascii=False)


def filled(layout: list[Json], message: AssistantMessage) -> Iterator[tuple[Json, Any]]:
    """Lay a stored message out as it was written, around its reasoning.

    Gives each slot with its text, its call, or None. A slot knows a length or a place, never
    an id, since the loop repairs ids and may drop calls. What has no slot comes last.
    """
    text, calls = message.text, iter(message.calls)
    last = next((slot for slot in reversed(layout) if "text_length" in slot), None)
    for slot in layout:
        if "text_length" in slot:
            end = len(text) if slot is last else slot["text_length"]
            yield slot, text[:end]
            text = text[end:]
        else:
            yield slot, next(calls, None) if "call" in slot else None
    if text:
        yield {"text_length": len(text)}, text
    yield from (({"call": True}, call) for call in calls)
