"""`Jobs`: keeping the log, the tasks and the model in step with each other."""

from __future__ import annotations

from collections.abc import Sequence

from attrs import Factory, evolve, frozen

from effectagent.core.run import questions as approvals
from effectagent.core.run.calls import suspend
from effectagent.core.run.masking import mask
from effectagent.domain import Continue, Paused, RunError, StoreError, ToolError, View
from effectagent.domain.log import Entry, Sound, Spawned
from effectagent.features.jobs import state as jobs
from effectagent.features.jobs.commands import MAX_RUNNING, NOT_HERE, Commands
from effectagent.features.jobs.services import Action, Jobs
from effectagent.features.jobs.state import JOB, MAX_JOBS, Ending
from effectagent.features.jobs.subagents import Children, child_of, last_word
from effectagent.kernel import (
    Do,
    Effect,
    Interpreter,
    around,
    effect,
    ensuring,
    fail,
    provide,
    service,
    shield,
)
from effectagent.kernel.tasks import stop, wait_for_any
from effectagent.services import Exit, Sessions, Store, ToolContext, ToolOutput
from effectagent.services.internal import Secrets

_POLL_SECONDS = 1  # A message or an answer may come from another process.
_sessions, _store = service(Sessions), service(Store)


@frozen
class Board:
    """Unless jobs run `here`, subagents run elsewhere, and commands are refused."""

    here: bool = True
    _commands: Commands = Factory(Commands)
    _children: Children = Factory(lambda self: Children(self.here), takes_self=True)

    @effect
    def command(
        self,
        context: ToolContext,
        job: Spawned,
        work: Effect[Exit, ToolError],
        writes: tuple[str, ...],
    ) -> Do[ToolOutput, ToolError | RunError]:
        if not self.here:
            return (yield from fail(NOT_HERE))
        if self._commands.is_full:
            problem = f"This program runs {MAX_RUNNING} commands already. Stop one, or wait."
            return (yield from fail(ToolError(problem)))
        yield from _check_room(context)
        view = yield from _sessions.append(context.view.info.id, _starting(job))
        yield from self._commands.start(view, job, work)
        return _started(job)

    @effect
    def subagent(
        self, context: ToolContext, job: Spawned, create: Effect[str, ToolError | StoreError]
    ) -> Do[ToolOutput, ToolError | RunError]:
        session = context.view.info.id
        if known := (yield from _look_up(session, job.key)):  # The call runs again after a crash.
            return _started(known)
        yield from _check_room(context)
        job = evolve(job, task=(yield from create).removeprefix(f"{session}/"))
        view = yield from _sessions.append(session, _starting(job))
        yield from self._children.state(view, job)
        return _started(job)

    @effect
    def act(
        self, session: str, id: str, action: Action, seconds: float
    ) -> Do[ToolOutput, ToolError | RunError]:
        view = yield from _sessions.view(session)
        running = jobs.listing(view.jobs) or "No job is running."
        if not id and action == "read":
            return ToolOutput(running)
        job = yield from _look_up(session, id.removeprefix("t"))
        if job is None or job.id in view.rewound:
            return (yield from fail(ToolError(f"You have no job {id!r:.60}. {running}")))
        if job.task and job not in view.jobs:
            return self._report(view, job, (yield from last_word(view, job)))
        if job not in view.jobs and not self._commands.task(view, job):
            return ToolOutput(f"[Job {job.id} is over, and its output is no longer kept.]")

        state = yield from self._state(view, job)
        task = self._children.task(view, job) or self._commands.task(view, job)
        if action == "stop" and job.task and not isinstance(state, Ending):
            state = yield from self._children.stop(view, job)
        elif task and state is None and action != "read":
            yield from stop(task) if action == "stop" else wait_for_any([task], seconds)
            state = yield from self._state(view, job)

        if isinstance(state, Ending):
            if job in view.jobs:
                yield from _sessions.append(session, jobs.reaping(view, job, state, notice=False))
            return self._report(view, job, state)
        if state and action == "wait":
            return (yield from fail(state))
        doing = "is waiting for a person" if state and state.questions else "is still running"
        if child := job.task and (yield from child_of(view, job)):
            doing += f", after {child.steps} steps"
        return self._report(view, job, Ending("done", doing))

    def _report(self, view: View, job: Spawned, state: Ending) -> ToolOutput:
        text = state.text if job.task else self._commands.read(view, job) or "[No new output.]"
        lines = (text.rstrip("\n"), f"[Job {job.id} {state.detail}.]{jobs.footer(job)}")
        return ToolOutput(
            "\n".join(filter(None, lines)), is_error=state.status in ("failed", "lost")
        )

    def _state(self, view: View, job: Spawned) -> Do[Ending | Paused | None, StoreError]:
        if job.task:
            return (yield from self._children.state(view, job))
        return self._commands.state(view, job)

    def _states(self, view: View) -> Do[dict[Spawned, Ending | Paused | None], StoreError]:
        states = {}
        for job in view.jobs:
            states[job] = yield from self._state(view, job)
        return states

    def _doze(self, view: View, working: Sequence[Spawned]) -> Effect[None]:
        tasks = (self._children.task(view, j) or self._commands.task(view, j) for j in working)
        return wait_for_any(filter(None, tasks), _POLL_SECONDS)

    @effect
    def tend(self, view: View) -> Do[Continue | Paused | None, RunError]:
        states = yield from self._states(view)
        entries: dict[str, Entry] = {}
        for job, state in states.items():
            if isinstance(state, Ending) and not view.calls:  # An open call may be about to ask.
                entries |= jobs.reaping(view, job, (yield from self._told(view, job, state)))
        if entries:
            yield from _sessions.append(view.info.id, entries)
        elif not jobs.is_waiting(view):
            return None
        elif any(job.task and state is None for job, state in states.items()):
            yield from self._doze(view, [job for job, state in states.items() if state is None])
        else:
            return (yield from suspend(view.info.id, ())) or Continue()
        return Continue()

    def _told(self, view: View, job: Spawned, ending: Ending) -> Do[Ending]:
        """A command's output reaches the model only as a tool's result, which every layer sees."""
        text, keys = ending.text, (yield from service(Secrets).known())
        if self._commands.has_output(view, job):
            text = f'It has output that you have not read: {JOB}(id="{job.id}") gives it.'
        return evolve(ending, text=mask(text, keys), detail=mask(ending.detail, keys))

    @effect
    def rest(self, view: View, pauses: Sequence[Paused]) -> Do[Sequence[Paused], RunError]:
        below = tuple(f"{child}/" for child in jobs.children(view))
        own = [each for each in pauses if not f"{_whose(each)}/".startswith(below)]
        while True:
            states = yield from self._states(view)
            theirs = [state for state in states.values() if isinstance(state, Paused)]
            working = [job for job, state in states.items() if job.task and state is None]
            if any(each not in own and each not in theirs for each in pauses):
                return ()  # The subagent that a call waits for has moved on.
            if not pauses and any(isinstance(s, Ending) for s in states.values()):
                return ()  # The model has news to hear first.
            if not working:
                return [*own, *theirs]
            for question in (question for each in own for question in each.questions):
                if (yield from approvals.is_answered(question)):
                    return ()
            yield from self._doze(view, working)

    def release(self, session: str, then: Effect[None]) -> Effect[None]:
        if not self._children.has_any(session):
            return then
        return ensuring(shield(effect(self._children.release)(session)), then)

    @effect
    def stop_unlisted(self, root: str) -> Do[None, StoreError]:
        return self._commands.stop_unlisted(root)


@around(Sessions.release)
def _releasing(inner: Sessions, session: str) -> Effect[None]:
    """However a run ends, its subagents have stopped before anyone else can take the session."""
    return service(Jobs).release(session, inner.release(session))


@around(Store.delete)
def _deleting(inner: Store, session: str) -> Effect[None, StoreError]:
    return inner.delete(session).bind(lambda _: service(Jobs).stop_unlisted(session))


JOBS = Interpreter(provide(Jobs).using(Board), _releasing, _deleting)


def _whose(paused: Paused) -> str:
    return paused.session or next(iter(paused.children), "")


def _starting(job: Spawned) -> Sound:
    return Sound({f"job{job.key}": job})


def _look_up(session: str, key: str) -> Do[Spawned | None, StoreError]:
    record = (yield from _store.get(session, f"job{key}")) if key.isprintable() else None
    return record.entry if record and isinstance(record.entry, Spawned) else None


def _check_room(context: ToolContext) -> Do[None, ToolError | StoreError]:
    if jobs.is_full((yield from _sessions.view(context.view.info.id)), context.key):
        problem = f"You have {MAX_JOBS} jobs running already. Wait for one, or stop one."
        yield from fail(ToolError(problem))


def _started(job: Spawned) -> ToolOutput:
    return ToolOutput(f"Started job {job.id}. You will be told when it ends.{jobs.footer(job)}")
