"""What a user does to a session: prompt it, resume it, write to it while it runs, compact it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from attrs import evolve
from returns.result import Failure, Result

from effectagent.agent import room, turns
from effectagent.agent.openings import Correcting, Prompting, Resuming, configuring
from effectagent.agent.sessions import holding
from effectagent.domain import (
    Answer,
    InvalidOutput,
    Profile,
    Record,
    RunError,
    SessionNotFound,
    StoreError,
    Usage,
    UserMessage,
    View,
)
from effectagent.domain.log import Ended, Prompted, Sound, Unmarked
from effectagent.kernel import Do, Entropy, catch, effect, fail, service
from effectagent.rules.profiles import TASK, child_id, is_offered, roster, task_of
from effectagent.services import Catalog, Compaction, Loop, Model, Sessions, Store

_REPAIRS = 3
_sessions, _loop, _compaction = service(Sessions), service(Loop), service(Compaction)


def _root(session: str) -> Do[View, RunError]:
    view = yield from _sessions.view(session)
    if view.info.parent is not None:
        problem = f"{session} is a subagent's session: use its root, {view.info.root}"
        return (yield from fail(RunError(problem)))
    return view


def _message_id(view: View) -> Do[str]:
    return f"u{view.length}-{(yield from service(Entropy).token())[:6]}"


def _refuse_empty(message: UserMessage) -> Do[None, RunError]:
    if not (message.text.strip() or message.images):
        yield from fail(RunError("the prompt is empty"))


@effect
def start(
    profile: Profile, message: UserMessage, session: str | None, subagent: str | None
) -> Do[Answer, RunError]:
    yield from _refuse_empty(message)
    if subagent is not None:
        spec = roster((yield from service(Catalog).agents())).get(subagent)
        if spec is None or spec.mode == "primary":
            yield from fail(RunError(f"no subagent is named {subagent!r}"))
        if not is_offered(profile, TASK) or profile.depth >= profile.max_depth:
            yield from fail(RunError(f"{profile.name} cannot start a subagent: give it `task`"))
    session = yield from _sessions.create(session, title=message.text)
    id = yield from _message_id((yield from _root(session)))
    return (yield from _loop.run(session, Prompting(profile, id, message, subagent)))


@effect
def resume(profile: Profile, session: str) -> Do[Answer, RunError]:
    yield from _root(session)
    return (yield from _loop.run(session, Resuming(profile)))


@effect
def send(session: str, text: str) -> Do[None, RunError]:
    """Store a message at once. A run that is under way, in any process, sees it next step."""
    message = UserMessage(text)
    yield from _refuse_empty(message)
    id = yield from _message_id((yield from _sessions.view(session)))
    yield from _sessions.append(session, Sound({id: Prompted(message)}))


@effect
def usage_so_far(session: str) -> Do[Usage, StoreError]:
    """The run's usage, with that of the subagents that have yet to return theirs."""
    view = yield from _sessions.view(session)
    usage = view.usage
    for waiting in view.calls:
        if not waiting.result and (task := task_of(waiting)):
            child = child_id(session, task)
            begun = yield from catch(SessionNotFound)(service(Store).get(child, f"u{waiting.key}"))
            if isinstance(begun, Record):
                usage += yield from usage_so_far(child)
    return usage


@effect
def compact(session: str, focus: str, profile: Profile) -> Do[View, RunError]:
    @effect
    def work() -> Do[View, RunError]:
        view = yield from _sessions.view(session)
        if view.info.parent is None and (entries := configuring(view, profile)):
            view = yield from _sessions.append(session, entries)
        yield from turns.brief(service(Model), view)
        yield from _compaction.create(session, auto=False, focus=focus)
        view = yield from _sessions.view(session)
        outcome = yield from catch(RunError)(effect(room.process)(_compaction, view))
        view = yield from _sessions.view(session)
        if isinstance(outcome, RunError):  # Or the next run would have to try it again first.
            yield from _sessions.append(session, {f"unmark{view.length}": Unmarked()})
            return (yield from fail(outcome))
        return view

    return (yield from holding(_sessions, session, work()))


@effect
def shaped(answer: Answer, parse: Callable[[str], Result[Any, str]]) -> Do[Answer[Any], RunError]:
    """Parse the answer, sending it back for repair while it is invalid."""
    repairs = 0
    while isinstance(parsed := parse(answer.text), Failure):
        if repairs == _REPAIRS:
            problem = f"the answer is still invalid after {repairs} repairs: {parsed.failure()}"
            error = InvalidOutput(problem, answer.text, session=answer.session)
            view = yield from _sessions.view(answer.session)
            yield from _sessions.append(answer.session, {f"end{view.length}": Ended(error)})
            return (yield from fail(error))
        repairs += 1
        request = f"That is not valid: {parsed.failure()}. Answer with the corrected JSON alone."
        answer = yield from _loop.run(answer.session, Correcting(request))
    return evolve(answer, value=parsed.unwrap())
