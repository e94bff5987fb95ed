"""Small pieces of JSON that the three APIs share."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from effectagent.core.run.replies import json_problem
from effectagent.domain import AssistantMessage, Image, ToolCall, Usage

Json: TypeAlias = dict[str, Any]

_encode = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), allow_nan=False, default=dict
).encode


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
