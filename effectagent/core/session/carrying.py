"""What a summary carries word for word: the user's messages, and loaded instructions.

It follows from the log alone, so it holds under any strategy and after any crash. Each part has a
budget, and what does not fit is named, with the way to get it back.
"""

from collections.abc import Collection, Mapping, Sequence

from attrs import evolve, frozen

from effectagent.core.session.limits import Limits
from effectagent.core.session.tokens import estimate, fit
from effectagent.domain import Item, UserMessage, View
from effectagent.domain.carried import Carried, Loaded, Said

INSTRUCTIONS = "instructions:"
"""A pin whose name starts so holds loaded instructions, which summaries carry within a budget."""

_SAID = (
    "[The user's earlier messages, oldest first. They were already answered, so do not do them "
    "again. The rules and preferences in them still hold.]"
)
_MOST = 20_000  # Tokens of each part, by default.
_LEFT_OUT = " [Left out for room. Load or read it again before you rely on it.]"
_UNNAMED = "[Older instructions are left out. Load them again as needed.]"
_CLIPS = (50, 16)  # The least tokens of a head and tail, and the least before a message must go.


@frozen
class Opening:
    """The start of the message that stands for all that a summary removed."""

    carried: Carried
    said: str
    loaded: str
    pins: Mapping[str, str]
    reachable: bool
    shown: tuple[Said, ...]  # The messages in `said`.
    instructions: Collection[str]  # The pins of those that `loaded` holds whole.

    def text(self, summary: str) -> str:
        note = " The recall tool can search it and read it whole." * self.reachable
        heading = "[Summary of the work so far]\n" * bool(self.said or self.loaded)
        parts = (f"[Earlier history was replaced by this summary.{note}]", self.said, self.loaded)
        return "\n\n".join(filter(None, (*parts, heading + summary, *self.pins.values())))


def carry(view: View, kept: Collection[str]) -> Opening:
    """Give what a summary would carry, if only the entries in `kept` stay in the history.

    The result's `text(summary)` is the message that the model would then see first.
    """
    limits, carried = Limits(view), view.carried
    config, usual = limits.config, min(limits.usable // 5, _MOST)
    reachable = config.offload_before_compact
    room = limits.budget(kept, config.keep_user_tokens, usual)
    users = (i for i in view.history if i.protected and isinstance(i.message, UserMessage))
    leaving = [_said(item) for item in users if item.id not in kept]
    every = sorted((*carried.said, *leaving), key=lambda said: said.position)
    unanswered = frozenset(view.requests if view.answer is None else ())
    # More is remembered than is shown, since a cramped moment must not cost the words for good.
    # The window bounds it, because a small window pays for going through it at many more steps.
    memory = max(room, min(view.briefing.window, _MOST))
    remembered = _within(every, memory, reachable, unanswered)
    carried = evolve(carried, said=remembered, unsaid=carried.unsaid + len(every) - len(remembered))
    said, shown = _said_text(carried, unanswered, room, reachable)

    room = limits.budget(kept, config.keep_instruction_tokens, usual)
    room = min(room, limits.budget(kept) - estimate(said))
    loaded, whole = _loaded_text([each for each in carried.loaded if each.id not in kept], room)
    in_sight = whole | {each.pin for each in carried.loaded if each.id in kept}
    pins = {name: text for name, text in view.pins.items() if text or name in in_sight}
    return Opening(carried, said, loaded, pins, reachable, shown, whole)


def with_pins(view: View, pins: Mapping[str, str], id: str) -> tuple[dict[str, str], Carried]:
    """Instructions are kept apart. Their pins stay empty, to mark them as in sight."""
    new = [
        Loaded(pin, id, text) for pin, text in pins.items() if text and pin.startswith(INSTRUCTIONS)
    ]
    marks = dict.fromkeys((each.pin for each in new), "")
    older = (each for each in view.carried.loaded if each.pin not in marks)
    carried = evolve(view.carried, loaded=(*older, *new)) if new else view.carried
    return {**view.pins, **pins, **marks}, carried


def repinned(view: View, name: str, text: str) -> dict[str, str]:
    """The pins with this one last, or without it if its text is empty."""
    others = {pin: old for pin, old in view.pins.items() if pin != name}
    return others | {name: text} if text else others


def _said(item: Item) -> Said:
    text, images = item.message.text, len(getattr(item.message, "images", ()))
    return Said(item.id, item.position, text, len(text), images)


def _said_text(
    carried: Carried, unanswered: Collection[str], budget: int, reachable: bool
) -> tuple[str, tuple[Said, ...]]:
    def gap(count: int) -> str:
        way_back = ' Read them all with recall(id="user").' * reachable
        return f"\n[{count:,} of them are left out for room.{way_back}]" * bool(count)

    total = carried.unsaid + len(carried.said)
    room = budget - estimate(_SAID + gap(total))
    if not total or room < 0:
        return "", ()
    shown = _within(carried.said, room, reachable, unanswered)
    lines = (_quoted(said, reachable, said.id in unanswered) for said in shown)
    return _SAID + gap(total - len(shown)) + "".join(lines), shown


def _quoted(said: Said, reachable: bool, unanswered: bool = False) -> str:
    text, way_back = said.text, f' Read it whole with recall(id="{said.id}")' * reachable
    if missing := said.length - len(text):
        half = len(text) // 2
        text = f"{text[:half]}\n[{missing:,} characters left out.{way_back}]\n{text[half:]}"
    if said.images:
        text += f"\n[{said.images} image(s) left out.{way_back}]"
    return f"\n[user{', not yet answered' * unanswered}]\n{text}"


def _within(
    messages: Sequence[Said], budget: int, reachable: bool, unanswered: Collection[str]
) -> tuple[Said, ...]:
    """Clip the longest first. If even that is not enough, drop the least needed."""
    costs = {s.id: estimate(_quoted(s, reachable, s.id in unanswered)) for s in messages}
    if sum(costs.values()) <= budget:
        return tuple(messages)
    notices = {}  # For each long message, what it takes beyond its head and tail.
    for said in messages:
        notice = estimate(_quoted(evolve(said, text=""), reachable, said.id in unanswered)) + 2
        if said.is_clipped or costs[said.id] > notice + _CLIPS[0]:
            notices[said.id] = notice
    for clip in _CLIPS:
        least = costs | {id: min(costs[id], notice + clip) for id, notice in notices.items()}
        if (spare := budget - sum(least.values())) >= 0:
            break
    for said in _least_needed_first(messages, notices, unanswered):
        if spare >= 0:
            break
        spare += least.pop(said.id)
    kept = [said for said in messages if said.id in least]

    # What is left makes the shortest whole again, and the others share the rest.
    cut = {id for id, cost in least.items() if cost < costs[id]}
    for said in sorted(kept, key=lambda s: (s.is_clipped, costs[s.id], -s.position)):
        if said.id in cut and (extra := costs[said.id] - least[said.id]) <= spare:
            cut.remove(said.id)
            spare -= extra
    clip += spare // max(len(cut), 1)
    return tuple(_clipped(said, clip) if said.id in cut else said for said in kept)


def _least_needed_first(
    messages: Sequence[Said], long: Collection[str], unanswered: Collection[str]
) -> list[Said]:
    """The longest, then those that are said again later, then those in the middle."""
    latest = {said.text: said.id for said in messages}
    middle = len(messages) / 2

    def need(place: int) -> tuple[bool, int, bool, float]:
        said = messages[place]
        length = said.length if said.id in long else 0
        return said.id in unanswered, -length, latest[said.text] == said.id, abs(place - middle)

    return [messages[place] for place in sorted(range(len(messages)), key=need)]


def _clipped(said: Said, tokens: int) -> Said:
    """As many characters of the head as of the tail, so that the cut is always in the middle."""
    text, half = said.text, tokens // 2
    count = min(fit(text, half), fit(text[: -10 * half - 1 : -1], half), len(text) // 2)
    return evolve(said, text=text[:count] + text[len(text) - count :])


def _loaded_text(loaded: Sequence[Loaded], budget: int) -> tuple[str, set[str]]:
    """The newest that fit, whole, and the first line of each of the rest. Also the pins shown."""
    lines = {each.pin: each.text.partition("\n")[0][:300] + _LEFT_OUT for each in reversed(loaded)}
    named: dict[str, str] = {}
    if sum(estimate(line) + 2 for line in lines.values()) > budget:
        budget -= estimate(_UNNAMED) + 2
    for pin, line in lines.items():
        if (cost := estimate(line) + 2) <= budget:
            named[pin], budget = line, budget - cost
    unnamed = [_UNNAMED] * (len(named) < len(lines) and budget >= 0)
    shown = set()
    for each in (each for each in reversed(loaded) if each.pin in named):
        if (extra := estimate(each.text) - estimate(named[each.pin])) <= budget:
            named[each.pin], budget = each.text, budget - extra
            shown.add(each.pin)
    return "\n\n".join([*unnamed, *reversed(named.values())]), shown
