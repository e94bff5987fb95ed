"""What a worker does with a session: the usual `Loop.step`, with subagents run elsewhere.

An attempt may run twice, or live on after it was given up. Each takes a claim of its own, so only
the latest can append, and a tool that must not repeat runs only after an append.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

from attrs import define

from effectagent.backends.stores.memory import MemoryStore
from effectagent.backends.temporal.workflow import Progress
from effectagent.core.run import questions as approvals
from effectagent.core.run.progress import answer_of
from effectagent.core.session.sessions import LoggedSessions
from effectagent.domain import (
    Answer,
    Continue,
    Done,
    Paused,
    Question,
    RunError,
    SessionNotFound,
    StoreError,
    ToolError,
    View,
)
from effectagent.domain.log import Ended, Started
from effectagent.features.jobs.board import Board
from effectagent.features.jobs.services import Action, Jobs
from effectagent.features.workflows.running import Alarms
from effectagent.kernel import (
    Clock,
    Do,
    Effect,
    Layer,
    around,
    catch,
    effect,
    fail,
    locally,
    provide,
    service,
    succeed,
)
from effectagent.kernel.fiber import HANDLERS
from effectagent.rules import child_id
from effectagent.services import Approval, Loop, Opening, Sessions, Store, ToolOutput, holding

Code: TypeAlias = Callable[[View], Effect[Sequence[Layer], RunError]]
"""Gives the layers that hold a session's tools and dependencies."""

_STEPS = 50  # In one activity, since each costs Temporal six events and several writes.
_PAGE = 32
_SOON, _LONGEST_ALARM = 0.01, 365 * 86_400  # Seconds.
_loop, _sessions = service(Loop), service(Sessions)
_log = logging.getLogger("effectagent")


@effect
def check_store() -> Do[None, StoreError]:
    """Fail unless the store answers, and other processes can share it."""
    if isinstance((yield from HANDLERS).provider(Store), MemoryStore):
        problem = "workers cannot share a store in memory: give db a postgresql:// URL or a file"
        yield from fail(StoreError(problem))
    yield from catch(SessionNotFound)(service(Store).find(""))


def advance(
    session: str, stopping: Callable[[], bool], code: Code = lambda _: succeed([])
) -> Effect[Progress, StoreError]:
    tree = f"{session}/"
    deferred: set[str] = set()  # The subagents that were found to have work left.
    waits: list[float] = []  # The seconds that each call of `job` may still wait.
    alarms = _Alarms(stopping)

    @around(Sessions.claim)
    def forcing(inner: Sessions, session: str, *, force: bool = False) -> Effect[None, StoreError]:
        # Temporal has given this tree to us, so whoever holds part of it was given up.
        return inner.claim(session, force=force or f"{session}/".startswith(tree))

    @around(Loop.run)
    def deferring(
        inner: Loop, session: str, opening: Opening | None = None
    ) -> Effect[Answer, RunError]:
        # A run that code has asked for needs that code, so it stays here, with its own subagents.
        if opening is None and session.rpartition("/")[0] == tree[:-1]:
            return _outcome(session, deferred)
        return inner.run(session, opening)

    @around(Jobs.act)
    def timing(
        inner: Jobs, session: str, id: str, action: Action, seconds: float
    ) -> Do[ToolOutput, ToolError | RunError]:
        # A wait is the workflow's, and the call runs again after it. So the log keeps its time.
        if action == "wait":
            seconds -= (yield from service(Clock).now()) - (yield from _calls_began(session))
            action = "wait" if seconds > 0 else "read"
        outcome = yield from catch(Paused)(inner.act(session, id, action, seconds))
        if isinstance(outcome, Paused):
            waits.append(seconds)
            return (yield from fail(outcome))
        return outcome

    # The workflow starts and stops the jobs, so while there are any, it hears of every step.
    steps = _steps(session, lambda: bool(deferred) or stopping(), code, alarms)
    return locally(
        holding(_sessions, session, steps.bind(lambda done: _with_jobs(done, session, deferred))),
        provide(Sessions).using(LoggedSessions),  # With no claims or views of another attempt.
        provide(Approval).value(_Pausing()),
        provide(Jobs).value(Board(here=False)),
        provide(Alarms).value(alarms),
        forcing,
        deferring,
        timing,
    ).map(
        lambda done: replace(
            done, patience=min([*waits, *filter(None, [done.alarm])], default=None)
        )
    )


def _calls_began(session: str) -> Do[float, StoreError]:
    """When the calls that are running now were started."""
    for end in range((yield from _sessions.view(session)).length, 0, -_PAGE):
        for record in reversed(
            (yield from service(Store).read(session, max(end - _PAGE, 0), _PAGE))
        ):
            if isinstance(record.entry, Started):
                return record.time
    return 0


@define
class _Alarms:
    stopping: Callable[[], bool]
    earliest: float = math.inf

    @effect
    def set(self, when: float) -> None:
        self.earliest = min(self.earliest, when)

    @effect
    def is_leaving(self) -> bool:
        return self.stopping()


class _Pausing:
    """The client has the person, or the callback, that answers."""

    def ask(self, question: Question) -> Effect[Literal["pause"]]:
        return succeed("pause")


@effect
def _with_jobs(progress: Progress, session: str, deferred: set[str]) -> Do[Progress, StoreError]:
    if not deferred or progress.state == "ended":
        return progress
    view = yield from _sessions.view(session)
    children = (child_id(session, job.task) for job in view.jobs if job.task)
    background = tuple(child for child in children if child in deferred)
    return replace(progress, background=background, concurrency=view.profile.concurrency)


@effect
def _outcome(child: str, deferred: set[str]) -> Do[Answer, RunError]:
    view = yield from _sessions.view(child)
    if view.answer is not None:
        return answer_of(view)
    if view.failure is not None:
        return (yield from fail(view.failure))
    deferred.add(child)
    # If it has stopped for questions that all still wait, its parent's pause must list them.
    waiting = (yield from approvals.questions(child)) if view.turn.paused else []
    asked = view.turn.paused if all(each in waiting for each in view.turn.paused) else ()
    return (yield from fail(Paused("waiting for a subagent", asked, (child,))))


@effect
def _steps(
    session: str, stopping: Callable[[], bool], code: Code, alarms: _Alarms
) -> Do[Progress, Any]:
    @effect
    def steps() -> Do[Continue | Paused | Done, RunError]:
        for _ in range(_STEPS):
            outcome = yield from _loop.step(session)
            if not isinstance(outcome, Continue) or stopping():
                break
        return outcome

    outcome: Continue | Done | RunError
    try:
        outcome = yield from locally(steps(), *(yield from _sessions.view(session).bind(code)))
    except StoreError:
        raise
    except RunError as error:
        outcome = error
    except Exception as bug:  # Trying again would only repeat it.
        _log.exception("session %s raised", session)
        outcome = RunError(f"a worker raised {type(bug).__name__}: see its log, then resume")
    if isinstance(outcome, Continue):
        return Progress("going")
    view = yield from _sessions.view(session)
    if isinstance(outcome, Paused) and view.draft is None:  # A draft is the client's to check.
        left = max(alarms.earliest - (yield from service(Clock).now()), _SOON)
        # Only a root hears of answers, so a subagent that waits for one must give way to it.
        rings = left < math.inf and not (view.info.is_subagents and outcome.questions)
        alarm = min(left, _LONGEST_ALARM) if rings else None
        return Progress("paused", outcome.children, view.profile.concurrency, alarm=alarm)
    if isinstance(outcome, RunError) and not (isinstance(outcome, Paused) or view.failure):
        yield from _sessions.append(session, {f"end{view.length}": Ended(outcome)})
    return Progress("ended")
