"""How a view shrinks: by clipping, a prune or a summary, or around what cannot be sent.

The log keeps every message whole, and each stand-in says how to read it.
"""

import json
import re
from contextlib import suppress
from itertools import islice
from typing import Any, cast

from attrs import evolve

from effectagent.core.session.carrying import carry
from effectagent.core.session.limits import MAX_BYTES, MAX_LINES, Limits
from effectagent.core.session.tokens import PER_IMAGE, estimate, fit, head_and_tail, overhead, size
from effectagent.domain import AssistantMessage, Item, Record, ToolResult, UserMessage, View
from effectagent.domain.history import History
from effectagent.domain.log import Hidden, Notes, Summarized
from effectagent.domain.messages import Message
from effectagent.domain.view import Changes, Sizing

_NOTICE_TOKENS = 60
_STAND_IN = re.compile(r"\"\[[\d,]+ characters hidden: recall\(id='a\d+'\)\]\"")
_LONG_VALUE, _LONGEST_PATH = 200, 1024
_PATH_KEY = re.compile(r"(?i)(path|file|file_?name)s?$").search
_TOO_LARGE = "[This message was too large to send, and was not acted on.]\n"
_REFUSED = 100  # The tokens that stay of a prompt that was too large to send.


def clip_results(results: list[Item], view: View) -> list[Item]:
    """Keep each result and all of them within their room, cutting the largest first."""
    if len(results) == 1 and results[0].tokens <= _NOTICE_TOKENS:  # No notice would be shorter.
        return results
    cap, left = (limits := Limits(view)).result, limits.results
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
        text.count("\n", 0, -1) >= MAX_LINES or len(text[: MAX_BYTES + 1].encode()) > MAX_BYTES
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
    end = len(text) - fit(text[max(head, len(text) - MAX_BYTES) :][::-1], half, **bounds)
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


def is_path(key: str, value: str) -> bool:
    """Say whether a call's argument names a file. A prune leaves such an argument in sight."""
    return bool(_PATH_KEY(key)) and len(value) <= _LONGEST_PATH and "\n" not in value


def hide(item: Item) -> Item:
    """Give what the model sees of a result, a reply or a prompt once `log.Hidden` names it."""
    message: Message = item.message
    if isinstance(message, AssistantMessage):
        calls = (evolve(c, arguments=_slim_json(c.arguments, item.id)) for c in message.calls)
        message = evolve(message, calls=tuple(calls))
    elif isinstance(message, ToolResult):
        text = f'[Old output hidden. Get it back with recall(id="{item.id}")]'
        message = evolve(message, text=text, images=())
    elif message.images:  # First its pictures, and only if that was not enough, all of it.
        message = UserMessage(
            f"{message.text}\n[Its images were left out: the provider rejected them.]"
        )
    else:
        message = UserMessage("[A message was left out: the provider rejected it.]")
    return evolve(item, message=message, tokens=size(message), shown="hidden")


def _shorten(item: Item, tokens: int) -> Item:
    """A reply or a prompt that no compaction could keep, cut to about so many tokens."""
    way_back = f' Read them with recall(id="{item.id}")'
    message = hide(item).message if item.is_reply else UserMessage(item.message.text)
    message = evolve(message, text=head_and_tail(message.text, tokens, way_back))
    return evolve(item, message=message, tokens=size(message), shown="clipped")


def _slim_json(arguments: str, id: str) -> str:
    """Still valid JSON, with the paths and the short values as they were."""
    if len(arguments) <= _LONG_VALUE:
        return arguments
    text, paths = arguments, {}
    with suppress(ValueError, RecursionError):
        given = json.loads(arguments).items()
        paths = {key: each for key, each in given if isinstance(each, str) and is_path(key, each)}
        slim = {key: _slim(key, value, id, 3) for key, value in given}
        text = json.dumps(slim, ensure_ascii=False, allow_nan=False)
    if len(text) <= 4 * _LONGEST_PATH:
        return text
    first = dict(islice(paths.items(), 2))  # Enough for a move or a copy.
    return json.dumps({**first, "all": _notice(arguments, id)}, ensure_ascii=False)


def _slim(key: str, value: object, id: str, depth: int) -> object:
    if isinstance(value, str):
        return value if len(value) <= _LONG_VALUE or is_path(key, value) else _notice(value, id)
    slim = value
    if depth and isinstance(value, dict):
        slim = {name: _slim(name, each, id, depth - 1) for name, each in value.items()}
    elif depth and isinstance(value, list):
        slim = [_slim(key, each, id, depth - 1) for each in value]
    return slim if len(json.dumps(slim)) <= _LONGEST_PATH else _notice(json.dumps(value), id)


def _notice(text: str, id: str) -> str:
    return f"[{len(text):,} characters hidden: recall(id='{id}')]"


def copies_stand_in(arguments: str) -> bool:
    """Whether a call passes on the stand-in of an old argument, as if that were the text."""
    return "hidden" in arguments and _STAND_IN.search(arguments) is not None


def after_prune(view: View, entry: Hidden) -> Changes:
    ids, carried = set(entry.ids), view.carried
    items = [_without_notes(i, carried.notes) if entry.notes else i for i in view.history]
    items = [hide(item) if item.id in ids else item for item in items]
    if entry.notes:
        # They go where the prune ends, since the provider's cache is lost from there on anyway.
        last = max((at for at, item in enumerate(items) if item.id in ids), default=0)
        for at in range(last, len(items)):
            if isinstance(items[at].message, ToolResult):
                items[at] = _with_notes(items[at], entry.notes)
                break
        carried = evolve(carried, notes=entry.notes)
    # An empty pin marks something as in sight, which only instructions are sure to be still.
    loaded = {each.pin for each in carried.loaded}
    pins = {name: text for name, text in view.pins.items() if text or name in loaded}
    history = History(items)
    return {"history": history, "pins": pins, "carried": carried, "sizing": _resized(view, history)}


def after_summary(view: View, entry: Summarized, record: Record) -> Changes:
    keep, nudge = set(entry.keep), view.progress.nudge
    kept = [i for i in view.history if i.position and (i.id in keep or i.position > entry.seen)]
    kept = [_without_notes(item, view.carried.notes) for item in kept]
    visible = {item.id for item in (*kept, *view.turn.waiting)}
    opening, notes = carry(view, visible), entry.notes or evolve(view.carried.notes, text="")
    tokens = record.tokens + estimate(opening.text(""))
    summary = Item(record.id, UserMessage(opening.text(entry.summary)), tokens)
    history = History((_with_notes(summary, notes), *kept))
    sizing = _resized(view, history)
    # A request that is carried is still to be answered, and the next summary must say so too.
    known = visible | {said.id for said in opening.carried.said}
    floor = view.floor
    if not Limits(view).config.offload_before_compact:
        floor = max([floor, *(i.position for i in view.history if i.id not in visible)])
    return {
        "history": history,
        "summary": entry.summary,
        "carried": evolve(opening.carried, notes=notes),
        "requests": tuple(id for id in view.requests if id in known),
        "pins": opening.pins,
        "compactions": view.compactions + 1,
        "floor": floor,
        "pending": None,
        "briefed": False,
        "sizing": evolve(sizing, compacted=view.briefing.tokens + history.tokens + sizing.drift),
        "progress": evolve(
            view.progress, nudge=nudge if kept and kept[-1].message.text == nudge else ""
        ),
    }


def after_shed(view: View, count: int) -> Changes:
    items = []
    for item in view.history:
        if gone := min(len(images := getattr(item.message, "images", ())), count):
            notice = f'[Images left out for room. See them again with recall(id="{item.id}")]\n'
            text = notice + item.message.text.removeprefix(notice)
            message = evolve(cast("UserMessage", item.message), text=text, images=images[gone:])
            tokens = item.tokens - size(item.message) + size(message)
            item = evolve(item, message=message, tokens=tokens, shown="clipped")
            count -= gone
        items.append(item)
    return {"history": History(items)}


def sendable(view: View, reply: Item) -> Item:
    """A reply that no request could hold is shown short. Its calls still run as they were made."""
    if reply.tokens < _REFUSED or not view.profile.compaction.config:
        return reply
    room = Limits(view).usable
    return _shorten(reply, room // 4) if reply.tokens > room else reply


def without_refused(view: View) -> History:
    """The history with a prompt that was too large cut short, so that nobody pays to sum it up."""
    items, room = list(view.history), Limits(view).usable // 2
    for at, item in enumerate(items):
        if item.id in view.requests and item.tokens > room:
            short = _shorten(item, _REFUSED)
            said = UserMessage(_TOO_LARGE + short.message.text)
            items[at] = evolve(short, message=said, tokens=short.tokens + 20)
    return History(items)


def _resized(view: View, history: History) -> Sizing:
    """Estimates that ran high still do. What the provider counted beyond them may be gone."""
    before, after = view.history.tokens, history.tokens
    share = (view.briefing.tokens + after) / max(view.briefing.tokens + before, 1)
    return evolve(view.sizing, drift=int(min(view.sizing.drift, 0) * min(share, 1)))


def _without_notes(item: Item, notes: Notes) -> Item:
    """Notes stand at the end of one message, until newer ones replace them."""
    if not (notes.text and item.message.text.endswith(notes.text)):
        return item
    message = evolve(item.message, text=item.message.text.removesuffix(notes.text))
    return evolve(item, message=message, tokens=item.tokens - estimate(notes.text))


def _with_notes(item: Item, notes: Notes) -> Item:
    message = evolve(item.message, text=item.message.text + notes.text)
    return evolve(item, message=message, tokens=item.tokens + estimate(notes.text))
