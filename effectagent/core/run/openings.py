"""The entries that start a run, or take one up again."""

from collections.abc import Callable, Collection, Mapping

from attrs import evolve, frozen

from effectagent.core.run.calls import INTERRUPTED, was_cut_off
from effectagent.core.run.replies import refusal
from effectagent.core.session.rulings import is_yes
from effectagent.core.session.unfinished import (
    answer_to,
    aside_note,
    can_take_up,
    task_of,
    unfinished,
)
from effectagent.domain import AssistantMessage, Profile, Reply, ToolCall, UserMessage, View, log
from effectagent.domain.view import OpenCall, Turn

_OVERTAKEN = "Not finished: the user sent a new message first."
_STOPPED = (
    "was stopped, since the user sent a new message first. It may have done some or all of the work"
)
_BACK = "Now back to the calls that were waiting."


@frozen
class Resuming:
    profile: Profile
    take: str | None = None  # A call that was set aside, and is now to go on.

    def __call__(self, view: View, /) -> Mapping[str, log.Entry]:
        profile = keeping_tools(view, self.profile)
        if self.take and can_take_up(view):
            entries = _setting_aside(view) | _taking_up(view, self.take)
            return entries | configuring(view, profile) | {f"began{view.length}": log.Began()}
        entries = configuring(view, profile) if view.answer is None else {}
        anew = view.failure or (view.reopened and view.answer is None)
        return {**entries, f"began{view.length}": log.Began()} if anew else entries


@frozen
class Prompting:
    """An `Opening` that gives a session a prompt.

    Attributes:
        profile: The settings of the run.
        id: The id of the prompt's entry.
        message: What the user says.
        call: A call to make in the model's place, as its first reply.
        aside: Leave the open calls waiting. Without it, they are closed.
        approved: The keys of calls and jobs that are to go on all the same, before the prompt.
        rejected: The ids of the messages that made the last run fail, which are to be hidden.
    """

    profile: Profile
    id: str
    message: UserMessage
    call: ToolCall | None = None
    aside: bool = False
    approved: frozenset[str] = frozenset()
    rejected: tuple[str, ...] = ()

    def __call__(self, view: View, /) -> Mapping[str, log.Entry]:
        kept = frozenset() if self.call else self.approved | approved_calls(view)
        entries = log.Sound(_setting_aside(view) if self.aside else _closing(view, kept))
        if self.rejected and view.failure:
            entries[f"hide{view.length}"] = log.Hidden(self.rejected)
        waits = kept or (self.aside and (view.calls or view.parked))
        entries |= configuring(view, keeping_tools(view, self.profile) if waits else self.profile)
        entries |= {self.id: log.Prompted(self.message), f"began-{self.id}": log.Began()}
        if self.call is not None:
            number = view.replies + 1
            call = evolve(self.call, id=f"{self.call.name}_{number}")
            reply = Reply(AssistantMessage("", (call,)))
            entries[f"a{number}"] = log.Replied(reply, view.length + len(entries))
        return entries


def configuring(view: View, profile: Profile) -> dict[str, log.Entry]:
    """Give the entry that makes `profile` the session's, unless it is that already."""
    if view.source.session and profile == view.profile:
        return {}
    return {f"profile{view.length}": log.Configured(profile)}


def keeping_tools(view: View, profile: Profile) -> Profile:
    """The external tools that a run was given stay with it, since its calls may wait on them."""
    given = {each.spec.name: each for each in (*view.profile.external, *profile.external)}
    return evolve(profile, external=tuple(given.values()))


def _setting_aside(view: View) -> dict[str, log.Entry]:
    if not view.calls:
        return {}
    return {
        f"aside{view.length}": log.SetAside(),
        f"n{view.length}": log.Nudged(aside_note(view.turn)),
    }


def _taking_up(view: View, key: str) -> dict[str, log.Entry]:
    return {f"n{view.length}-{key}": log.Nudged(_BACK), f"up{view.length}-{key}": log.TakenUp(key)}


def approved_calls(view: View) -> set[str]:
    """The keys of the calls that a person has approved, and that have not run yet."""
    return {
        each.key
        for each in unfinished(view)
        if any(is_yes(given.ruling) for given in each.answers)
        and not (each.question or was_cut_off(each))
    }


def _closing(view: View, kept: Collection[str]) -> dict[str, log.Entry]:
    """The user has moved on, so the calls that are left must not run, but for those `kept`."""
    if not (view.calls or view.parked or view.jobs):
        return {}
    kept = {*kept, *(each.by for each in unfinished(view) if each.key in kept)}

    def result(left: OpenCall) -> dict[str, log.Entry]:
        return {} if left.key in kept else refusal(left.key, left.call, _abandoned(left))

    def goes_on(turn: Turn) -> bool:
        return any(each.key in kept for each in turn.calls)

    # Only one turn can be open, so the first that goes on comes last, and any others still wait.
    over = [turn for turn in view.parked if not goes_on(turn)]
    parked = () if goes_on(view.turn) else (*over, *filter(goes_on, view.parked))[: len(over) + 1]
    entries = closing(view.but({"parked": parked}), result)
    for job in view.jobs:  # The subagents of a run that was cut short must not go on either.
        if job.task and job.key not in kept:
            reaped = log.Reaped(job.key, "stopped", _STOPPED, job.notice(_STOPPED))
            entries[f"reaped{job.key}-{view.length}"] = reaped
    return entries


def closing(view: View, result: Callable[[OpenCall], dict[str, log.Entry]]) -> dict[str, log.Entry]:
    """The entries that give each unfinished call its `result`, those set aside included."""
    entries: dict[str, log.Entry] = {}
    for turn in (view.turn, *view.parked):
        if turn is not view.turn:
            entries |= _taking_up(view, turn.calls[0].key)
        for left in turn.calls:
            if left.result is None:
                entries |= result(left)
    return entries


def _abandoned(left: OpenCall) -> str:
    if (task := task_of(left)) and not left.question:
        return (
            f"{_OVERTAKEN} The subagent may have done some or all of the work: "
            f"check before you repeat it.\n\n[task_id: {task}]"
        )
    if was_cut_off(left) or (left.started and left.spec and left.spec.nests):
        return INTERRUPTED
    return f"{_OVERTAKEN} Before that, it {said}" if (said := answer_to(left)) else _OVERTAKEN
