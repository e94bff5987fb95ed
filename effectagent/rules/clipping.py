"""Showing less of a tool result. The log keeps it whole, and the stand-in says how to read it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from attrs import evolve

from effectagent.domain import CompactionConfig, Item, ToolResult, UserMessage
from effectagent.rules.limits import usable
from effectagent.rules.tokens import PER_IMAGE, estimate, fit, overhead, size

MAX_LINES = 2000
MAX_BYTES = 50 * 1024
PRUNE_PROTECT = 40_000
PRUNE_MINIMUM = 20_000
_FULL_SCALE = 80_000
_NOTICE_TOKENS = 60


def clip_results(results: list[Item], cap: int, left: int) -> list[Item]:
    """Keep each result to `cap` tokens and all of them to `left`, cutting the largest first."""
    if len(results) == 1 and not _too_large(results[0], cap):
        return results
    rooms = []  # Pictures cannot be cut, so the first that fit get room of their own.
    for item in results:
        fits = _pictures(item) <= left - _NOTICE_TOKENS * len(results)
        rooms.append(_pictures(item) * fits)
        left -= rooms[-1]
    for index, tokens in enumerate(sorted([item.tokens - _pictures(item) for item in results])):
        if tokens > (share := left // (len(results) - index)):
            cap = min(cap, share)
        left -= min(tokens, cap)
    return [
        _clip(item, cap + room, bool(room))
        if room < _pictures(item) or _too_large(item, cap + room)
        else item
        for item, room in zip(results, rooms, strict=True)
    ]


def _pictures(item: Item) -> int:
    return PER_IMAGE * len(cast("ToolResult", item.message).images)


def _too_large(item: Item, cap: int) -> bool:
    text = item.message.text
    if item.tokens > max(cap, _NOTICE_TOKENS):
        return True
    return len(text) > MAX_LINES and (
        text.count("\n", 0, -1) >= MAX_LINES or len(text.encode()) > MAX_BYTES
    )


def _clip(item: Item, cap: int, pictures: bool) -> Item:
    message = cast("ToolResult", item.message)
    text = message.text
    # The item may have been measured by another estimator than ours.
    scale = (item.tokens - overhead(message)) / max(estimate(text), 1) or 1
    if not pictures:
        message = evolve(message, images=())
    half = max(int((cap - overhead(message)) / scale) - _NOTICE_TOKENS, 0) // 2
    bounds: dict[str, Any] = {"lines": MAX_LINES // 2 - 5, "size": MAX_BYTES // 2 - 200}
    head = fit(text, half, **bounds)
    end = len(text) - fit(text[: head - 1 if head else None : -1], half, **bounds)
    # Whole lines, where that costs little: half a path or number reads like a whole one.
    head = text.rfind("\n", head * 3 // 4, head) + 1 or head
    end = text.find("\n", end - 1, end + (len(text) - end) // 4) + 1 or end
    images = len(cast("ToolResult", item.message).images) - len(message.images)
    notice = (
        f"[{end - head:,} characters{f' and {images} images' if images else ''} left out. "
        f'Read on with recall(id="{item.id}", offset={0 if images else head})]'
    )
    parts = text[:head].removesuffix("\n"), notice, text[end:]
    message = evolve(message, text="\n".join(filter(None, parts)))
    tokens = int(estimate(message.text) * scale) + overhead(message)
    return evolve(item, message=message, tokens=tokens, shown="clipped")


def hide(item: Item) -> Item:
    """The placeholder of a pruned result, or of a rejected prompt: first its pictures, then all."""
    if item.is_reply:
        return item
    text = f'[Old output hidden. Get it back with recall(id="{item.id}")]'
    if isinstance(item.message, UserMessage):
        text = "[A message was left out: the provider rejected it.]"
        if item.message.images:
            text = f"{item.message.text}\n[Its images were left out: the provider rejected them.]"
    message = evolve(cast("ToolResult", item.message), text=text, images=())
    return evolve(item, message=message, tokens=size(message), shown="hidden")


def prune_plan(items: Sequence[Item], window: int, config: CompactionConfig) -> tuple[str, ...]:
    """Ids of the results to hide: those behind the protected ones, if that gains enough."""
    scale = min(usable(window, config) / _FULL_SCALE, 1)
    output = 0
    seen = False  # Whether the model has replied since.
    doomed: list[Item] = []
    for item in reversed(items):
        if not isinstance(item.message, ToolResult):
            seen = seen or item.is_reply
        elif item.shown != "hidden" and not item.protected:
            output += item.tokens
            if seen and output > PRUNE_PROTECT * scale and item.tokens > _NOTICE_TOKENS:
                doomed.append(item)
    if sum(item.tokens for item in doomed) <= PRUNE_MINIMUM * scale:
        return ()
    return tuple(item.id for item in reversed(doomed))
