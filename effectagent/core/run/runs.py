"""What a user does to a whole session: prompt it, resume it, compact it, delete it."""

from attrs import evolve

from effectagent.core.run import overflow
from effectagent.core.run import questions as approvals
from effectagent.core.run.loop import brief
from effectagent.core.run.openings import Prompting, Resuming, approved_calls, configuring
from effectagent.core.session.sessions import delete_tree
from effectagent.core.session.unfinished import can_take_up, delegations, is_idle
from effectagent.domain import (
    Answer,
    Check,
    Paused,
    Profile,
    Refuse,
    RunError,
    SessionNotFound,
    StoreError,
    View,
)
from effectagent.domain.log import Unmarked
from effectagent.kernel import Do, Effect, catch, effect, fail, service
from effectagent.services import Compaction, Loop, Sessions, Store, holding, main_only, owned

_sessions, _loop, _compaction = service(Sessions), service(Loop), service(Compaction)


@effect
def run_prompt(view: View, opening: Prompting) -> Do[Answer, RunError]:
    """Run a new prompt to its answer. The calls that a person has approved still run before it."""
    session, profile = view.info.id, opening.profile
    if opening.aside or not (approved := (yield from _approved(view))):
        return (yield from _loop.run(session, opening))
    if view.parked or delegations(view):  # The opening reaches only the open turn.
        yield from holding(_sessions, session, _refuse_the_rest(session))
    if opening.call:  # That call is a turn of its own, so it cannot wait behind them.
        yield from run_on((yield from _sessions.view(session)), profile)
    opening = evolve(opening, approved=frozenset(approved))
    if view.parked:
        return (yield from _through_parked(profile, session, opening))
    return (yield from _loop.run(session, opening))


@effect
def _refuse_the_rest(session: str) -> Do[None, StoreError]:
    for question in (yield from approvals.questions(session)):
        yield from approvals.answer(question, Refuse("the user sent a new message first"))


def _approved(view: View) -> Do[set[str], StoreError]:
    """The keys of the calls that are approved, or whose subagent has one that is."""
    keys = approved_calls(view)
    for id, work in delegations(view).items():
        child = yield from catch(SessionNotFound)(_sessions.view(id))
        if isinstance(child, View) and child.info.parent == view.info.id:
            keys |= {each.key for each in work} if (yield from _approved(child)) else set()
    return keys


@effect
def run_on(view: View, profile: Profile) -> Do[Answer, RunError]:
    """Go on with a session under `profile`, and with the turns that it has set aside."""
    session = view.info.id
    if problem := _unchecked(view, profile):
        raise RunError(problem, session=session)
    if not view.parked:
        return (yield from _loop.run(session, Resuming(profile)))
    # Taking up a turn that still waits lets `Approval` and new rules have their say.
    first = view.parked[0].calls[0].key if is_idle(view) else None
    opening = Resuming(profile, (yield from _ready(view)) or first)
    return (yield from _through_parked(profile, session, opening))


def _through_parked(
    profile: Profile, session: str, opening: Prompting | Resuming
) -> Do[Answer, RunError]:
    """Run, and then take up each turn that was set aside and has all its answers."""
    while True:
        outcome = yield from catch(Paused)(_loop.run(session, opening))
        if not (take := (yield from _ready((yield from _sessions.view(session))))):
            return (yield from fail(outcome)) if isinstance(outcome, Paused) else outcome
        opening = Resuming(profile, take)


def _ready(view: View) -> Do[str | None, StoreError]:
    """A call of a turn that was set aside and has all its answers, unless the open one can move."""
    if not can_take_up(view):
        return None
    if view.calls and not (yield from approvals.questions_of(view, view.calls)):
        return None
    for turn in view.parked:
        if not (yield from approvals.questions_of(view, turn.calls)):
            return turn.calls[0].key
    return None


def _unchecked(view: View, profile: Profile) -> str | None:
    """Why going on under `profile` would skip a check that an unfinished run was started with."""
    checks = [turn.check for turn in view.parked]
    checks += [view.profile.check] if view.answer is None and not view.reopened else []
    given = profile.check or Check()
    for check in filter(None, checks):
        if check.schema is not None and given.schema is None:
            return "this run was asked for structured output: pass the same output= to resume"
        if check.validated and not given.validated:
            return "this run's answer must be validated: resume it with an agent that has validate="
    return None


def compact(session: str, focus: str, profile: Profile) -> Effect[View, RunError]:
    return holding(_sessions, session, _compact(session, focus, profile))


@effect
def _compact(session: str, focus: str, profile: Profile) -> Do[View, RunError]:
    view = yield from _sessions.view(session)
    # New settings with no new run, so an unfinished one keeps its check and its external tools.
    profile = evolve(profile, check=view.profile.check, external=view.profile.external)
    if not view.info.is_subagents and (entries := configuring(view, profile)):
        view = yield from _sessions.append(session, entries)
    yield from brief(view)
    yield from _compaction.create(session, auto=False, focus=focus)
    try:
        yield from overflow.process((yield from _sessions.view(session)))
    except RunError:  # Or the next run would have to try it again first.
        view = yield from _sessions.view(session)
        yield from _sessions.append(session, {f"unmark{view.length}": Unmarked()})
        raise
    return (yield from _sessions.view(session))


@effect
def delete(session: str, owner: str | None) -> Do[None, StoreError]:
    info = yield from owned(session, owner)
    yield from main_only(info)
    yield from holding(_sessions, session, delete_tree(service(Store), session))
