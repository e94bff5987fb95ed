"""Turns that are set aside, so that the user can be answered while their calls wait."""

from __future__ import annotations

import json
from itertools import takewhile

from effectagent.core.session.carrying import repinned
from effectagent.core.session.rulings import because, is_yes
from effectagent.core.session.tokens import head_and_tail
from effectagent.domain import AssistantMessage, Item, Supply, View
from effectagent.domain.view import Changes, OpenCall, Turn

_PIN = "calls that wait"
_SHOWN = 500  # Characters of a call or a result, in a note to the model.


def aside_note(*turns: Turn) -> str:
    """Stands in for these turns while the model answers the user without them."""
    lines = ["You made these calls. Those that wait will go on later, so do not make them again."]
    for each in (call for turn in turns for call in turn.calls):
        state = answer_to(each)[:_SHOWN] or "still waits"
        state = f"gave: {each.result.message.text[:_SHOWN]}" if each.result else state
        lines.append(f"- {each.call.name} {each.call.arguments[:_SHOWN]} {state}")
    return "\n".join(lines)


def answer_to(open_call: OpenCall) -> str:
    """A refusal or a value that the call was given, and has not yet passed on to the model."""
    ruling = open_call.answers[-1].ruling if open_call.answers else None
    if open_call.question or ruling is None or is_yes(ruling):
        return ""
    if isinstance(ruling, Supply):
        return f"was answered: {json.dumps(ruling.value, ensure_ascii=False)}"
    return f"was refused.{because(ruling)}"


def is_idle(view: View) -> bool:
    """Whether the model owes nothing but the turns that are set aside."""
    return view.answer is not None or (not view.calls and view.requests == parked_requests(view))


def can_take_up(view: View) -> bool:
    """A turn is taken up only while no other is in the middle of its work."""
    return is_idle(view) or bool(view.calls) or view.awaits_jobs


def with_parked(view: View, parked: tuple[Turn, ...]) -> Changes:
    """Their note is pinned, so that every summary repeats it."""
    note = head_and_tail(aside_note(*parked), view.window // 20) if parked else ""
    return {"parked": parked, "pins": repinned(view, _PIN, note)}


def parked_requests(view: View) -> tuple[str, ...]:
    """The requests that an aside's answer leaves unanswered, since their turns still wait."""
    return tuple(id for id in view.requests if any(id in turn.requests for turn in view.parked))


def unanswered_requests(view: View) -> tuple[str, ...]:
    """Those of the turns that wait, and any that has come since the model last gave an answer."""
    since = takewhile(lambda item: not _is_answer(item), reversed(view.history))
    wanted = {*parked_requests(view), *(item.id for item in since)}
    return tuple(id for id in view.requests if id in wanted)


def _is_answer(item: Item) -> bool:
    return isinstance(item.message, AssistantMessage) and not item.message.calls
