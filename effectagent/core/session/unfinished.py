"""Work that a session has yet to finish: its subagents', and that of turns which are set aside.

A turn is set aside so that the user can be answered while its calls wait.
"""

import json
from collections.abc import Iterable
from itertools import takewhile

from attrs import frozen

from effectagent.core.session.carrying import repinned
from effectagent.core.session.rulings import because, is_yes
from effectagent.core.session.tokens import head_and_tail
from effectagent.domain import AssistantMessage, Item, Supply, View
from effectagent.domain.view import Changes, OpenCall, Turn


@frozen
class Delegation:
    """Work that a session has given to a subagent, and that has no result yet.

    Attributes:
        key: The place of the call that gave it.
        started: The call has begun to run.
        background: It is a job, so the call itself has returned.
        after: Where the work starts in the child's log, if the call's own code asked for it.
    """

    key: str
    started: bool
    background: bool = False
    after: int | None = None


def child_id(parent: str, task: str) -> str:
    """Give the id of a subagent's session.

    A task's id means something only under its parent, so nobody can reach another's child.
    """
    return task if task.startswith(f"{parent}/") else f"{parent}/{task}"


def task_of(open_call: OpenCall) -> str | None:
    """The id of the task that a call starts or continues."""
    if not (open_call.spec and open_call.spec.delegates):
        return None
    return str(json.loads(open_call.call.arguments).get("task_id") or f"t{open_call.key}")


def delegations(view: View, started: bool = False) -> dict[str, list[Delegation]]:
    """Give the unfinished work of a session's subagents, by the id of each one's session.

    With `started`, it leaves out the new tasks that have not begun to run.
    """
    found: dict[str, list[Delegation]] = {}
    for job in view.jobs:
        if job.task:
            found[child_id(view.info.id, job.task)] = [Delegation(job.key, True, True)]
    for given in view.delegated:
        found.setdefault(given.child, []).append(Delegation(given.key, True, after=given.after))
    for each in unfinished(view):
        counts = each.started or not started or "task_id" in each.call.arguments
        if counts and (task := task_of(each)):
            work = Delegation(each.key, each.started)
            found.setdefault(child_id(view.info.id, task), []).append(work)
    return found


def unfinished(view: View) -> Iterable[OpenCall]:
    """The calls that have no result, those that were set aside included."""
    return [each for turn in (*view.parked, view.turn) for each in turn.calls if not each.result]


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
