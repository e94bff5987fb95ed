"""The worker: hosts the workflow, and its one activity, which is the usual `Loop.step`.

An attempt may run twice, or live on after it was given up. Each takes a claim of its own, so only
the latest can append, and a tool that must not repeat runs only after an append.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import anyio
from attrs import Factory, define
from returns.result import Failure
from temporalio import activity
from temporalio.client import AsyncActivityCancelledError
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Worker

from effectagent import Agent, domain, kernel
from effectagent.backends.runtimes.live import Runtime
from effectagent.backends.stores.memory import MemoryStore
from effectagent.backends.temporal.client import ANOTHER_STORE, connect
from effectagent.backends.temporal.workflow import ADVANCE, Progress, SessionWorkflow
from effectagent.core.run.progress import answer_of
from effectagent.core.run.questions import questions
from effectagent.core.session.sessions import LoggedSessions
from effectagent.domain import Answer, Continue, Paused, RunError, SessionNotFound, StoreError, View
from effectagent.domain.log import Called, Ended, Started
from effectagent.domain.view import OpenCall
from effectagent.features.agent_code import depending_on, invoke
from effectagent.features.callbacks import PAUSING
from effectagent.features.jobs.board import Board
from effectagent.features.jobs.services import Action, Jobs
from effectagent.features.workflows.running import Alarms
from effectagent.kernel import Clock, Do, Effect, Layer, around, effect, locally, provide, service
from effectagent.rules import child_id
from effectagent.services import Catalog, Loop, Opening, Sessions, Store, ToolOutput, holding

Code: TypeAlias = Callable[[View], Effect[Sequence[Layer], RunError]]
"""Gives the layers that hold a session's tools and dependencies."""

_STEPS = 50  # In one activity, since each costs Temporal six events and several writes.
_PAGE = 32
_SOON, _LONGEST_ALARM = 0.01, 365 * 86_400  # Seconds.
_sessions = service(Sessions)
_BEAT = timedelta(seconds=1)  # A cancellation arrives as the reply to a heartbeat.
_GRACE = timedelta(seconds=25)
_QUIET = ApplicationErrorCategory.BENIGN  # Or the SDK logs a traceback.
_log = logging.getLogger("effectagent")


@effect
def check_store() -> Do[None, StoreError]:
    """Fail unless the store answers, and other processes can share it."""
    if isinstance((yield from kernel.provided(Store)), MemoryStore):
        advice = "give db a postgresql:// URL or a file"
        raise StoreError(f"workers cannot share a store in memory: {advice}")
    yield from kernel.catch(SessionNotFound)(service(Store).find(""))


def advance(
    session: str, stopping: Callable[[], bool], code: Code = lambda _: kernel.succeed([])
) -> Effect[Progress, StoreError]:
    """Step a session for a while, or until `stopping` says that the worker is."""
    attempt = _Attempt(session, stopping)
    return locally(
        holding(_sessions, session, kernel.within(domain.Source(session), attempt.run(code))),
        provide(Sessions).using(LoggedSessions),  # With no claims or views of another attempt.
        PAUSING,  # The client has the person, or the callback, that answers.
        provide(Jobs).value(Board(here=False)),
        provide(Alarms).value(attempt),
        around(Sessions.claim)(attempt.forcing),
        around(Sessions.append)(attempt.leaving),
        around(Loop.run)(attempt.deferring),
        around(Jobs.act)(attempt.timing),
    )


@define
class _Attempt:
    session: str
    is_leaving: Callable[[], bool]
    deferred: set[str] = Factory(set)  # The subagents that were found to have work left.
    waits: list[float] = Factory(list)  # The seconds that each call of `job` may still wait.
    alarm: float = math.inf

    @effect
    def run(self, code: Code) -> Do[Progress, Any]:
        outcome: object
        try:
            layers = yield from _sessions.view(self.session).bind(code)
            outcome = yield from locally(self._steps(), *layers)
        except StoreError:
            raise
        except RunError as error:
            outcome = error
        except Exception as bug:  # Trying again would only repeat it.
            _log.exception("session %s raised", self.session)
            outcome = RunError(f"a worker raised {type(bug).__name__}: see its log, then resume")
        view = yield from _sessions.view(self.session)
        jobs = (child_id(self.session, job.task) for job in view.jobs if job.task)
        background = tuple(child for child in jobs if child in self.deferred)
        if isinstance(outcome, Continue):
            return Progress("going", (), view.profile.concurrency, background)
        if isinstance(outcome, Paused) and view.draft is None:  # A draft is the client's to check.
            left = max(self.alarm - (yield from service(Clock).now()), _SOON)
            # Only a root hears of answers, so a subagent that waits for one must give way to it.
            rings = left < math.inf and not (view.info.is_subagents and outcome.questions)
            alarm = min(left, _LONGEST_ALARM) if rings else None
            patience = min([*self.waits, alarm] if alarm else self.waits, default=None)
            limit = view.profile.concurrency
            return Progress("paused", outcome.children, limit, background, patience, alarm)
        if isinstance(outcome, RunError) and not (isinstance(outcome, Paused) or view.failure):
            yield from _sessions.append(self.session, {f"end{view.length}": Ended(outcome)})
        return Progress("ended")

    @effect
    def _steps(self) -> Do[object, RunError]:
        for _ in range(_STEPS):
            outcome = yield from service(Loop).step(self.session)
            # The workflow starts and stops the jobs, so while there are any, it hears of each step.
            if not isinstance(outcome, Continue) or self.deferred or self.is_leaving():
                break
        return outcome

    def set(self, when: float) -> None:
        self.alarm = min(self.alarm, when)

    def forcing(self, inner: Sessions, session: str, *, force: bool = False) -> Effect[None, Any]:
        """Temporal has given this tree to us, so whoever holds part of it was given up."""
        return inner.claim(session, force=force or f"{session}/".startswith(f"{self.session}/"))

    def leaving(self, inner: Sessions, session: str, entries: Any) -> Do[View, Any]:
        """A tool that makes calls of its own starts no more, and goes on at the next worker."""
        for each in entries.values() if session == self.session and self.is_leaving() else ():
            if isinstance(each, Started):
                each = (yield from inner.view(session)).turn.call(each.key)
            if isinstance(each, Called | OpenCall) and each.by:
                self.set(0)
                raise Paused("")
        return (yield from inner.append(session, entries))

    def deferring(
        self, inner: Loop, session: str, opening: Opening | None = None
    ) -> Do[Answer, RunError]:
        # A run that code has asked for needs that code, so it stays here, with its own subagents.
        if opening is not None or session.rpartition("/")[0] != self.session:
            return (yield from inner.run(session, opening))
        view = yield from _sessions.view(session)
        if view.answer is not None:
            return answer_of(view)
        if view.failure is not None:
            raise view.failure
        self.deferred.add(session)
        # If it has stopped for questions that all still wait, its parent's pause must list them.
        waiting = (yield from questions(session)) if view.turn.paused else []
        asked = view.turn.paused if all(each in waiting for each in view.turn.paused) else ()
        raise Paused("waiting for a subagent", asked, (session,))

    def timing(
        self, inner: Jobs, session: str, id: str, action: Action, seconds: float
    ) -> Do[ToolOutput, domain.ToolError | RunError]:
        """A wait is the workflow's, and the call runs again after it. So the log keeps its time."""
        if action == "wait":
            seconds -= (yield from service(Clock).now()) - (yield from _calls_began(session))
            action = "wait" if seconds > 0 else "read"
        try:
            return (yield from inner.act(session, id, action, seconds))
        except Paused:
            self.waits.append(seconds)
            raise


def _calls_began(session: str) -> Do[float, StoreError]:
    """When the calls that are running now were started."""
    for end in range((yield from _sessions.view(session)).length, 0, -_PAGE):
        page = yield from service(Store).read(session, max(end - _PAGE, 0), _PAGE)
        for record in reversed(page):
            if isinstance(record.entry, Started):
                return record.time
    return 0


@effect
def code_of(
    agents: Sequence[Agent[Any]], deps: Callable[[View], object] | None, view: View
) -> Do[list[Layer], RunError]:
    """The layers of the agent that this session, or the root above it, was started with."""
    if view.profile.program:
        return []
    asked = (yield from _sessions.view(view.info.root)).profile
    named = [each for each in agents if asked.name in (each.name, each.role and each.role.name)]
    # A client may have taken one of the worker's subagents as its `role`.
    named += [each for each in agents if asked.name in (kin.name for kin in each._family.members)]
    if not named:
        raise RunError(f"this worker serves no agent named {asked.name!r}: give it to `work`")
    layers = [(agent := named[0]).layer]
    tools = yield from locally(service(Catalog).tools(), *layers)
    if lacking := [n for n in asked.pool if n not in tools and "*" not in n and "__" not in n]:
        raise RunError(f"this worker's agent {agent.name!r} lacks the tools {', '.join(lacking)}")
    if deps and agent.deps:
        layers.append(depending_on((yield from invoke(deps, view))))
    return layers


async def serve(
    runtime: Runtime, code: Code, address: str, slots: int, ready: Callable[[], object]
) -> None:
    """Work until cancelled, then let the steps that are under way end. Raises `RunError`."""

    @activity.defn(name=ADVANCE)
    async def advancing(session: str) -> Progress:
        await _confirm()
        beating = asyncio.create_task(_beat())
        try:
            outcome = await runtime.run(advance(session, activity.is_worker_shutdown, code))
        finally:
            beating.cancel()
        if not isinstance(outcome, Failure):
            return outcome.unwrap()
        error = outcome.failure()
        _log.warning("session %s: %s", session, error)
        hopeless = isinstance(error, SessionNotFound)
        raise ApplicationError(
            ANOTHER_STORE if hopeless else "a worker cannot use the store: see its log",
            type=type(error).__name__,
            non_retryable=hopeless,
            category=_QUIET,
        )

    client, queue = await connect(address)
    worker = Worker(
        client,
        task_queue=queue,
        workflows=[SessionWorkflow],
        activities=[advancing],
        max_concurrent_activities=slots,
        # Each open poll of a frozen worker swallows one attempt, until its heartbeat is missed.
        max_concurrent_activity_task_polls=2,
        max_heartbeat_throttle_interval=_BEAT,
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=3),
        graceful_shutdown_timeout=_GRACE,
    )
    running = asyncio.create_task(worker.run())
    try:
        ready()
        await asyncio.shield(running)
    except RuntimeError as error:
        raise RunError(f"the worker stopped: {error.__cause__ or error}") from None
    finally:
        with anyio.CancelScope(shield=True):
            await worker.shutdown()


async def _confirm() -> None:
    """A worker that thaws finds attempts long given up, which must not take a session back."""
    attempt = activity.client().get_async_activity_handle(task_token=activity.info().task_token)
    try:
        await attempt.heartbeat()
    except AsyncActivityCancelledError:
        activity.heartbeat()
        await anyio.sleep_forever()  # Until the SDK hears it too, and cancels this task.
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            raise ApplicationError("given up", category=_QUIET) from None


async def _beat() -> None:
    while True:
        await asyncio.sleep(_BEAT.total_seconds() / 2)
        activity.heartbeat()
