"""`Jobs`: keeping the log, the tasks and the model in step with each other."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from attrs import Factory, evolve, frozen

from effectagent import tool
from effectagent.domain import (
    Continue,
    Paused,
    Profile,
    RunError,
    StoreError,
    ToolError,
    ToolSpec,
    View,
)
from effectagent.domain.log import Entry, Spawned
from effectagent.features.jobs.commands import MAX_RUNNING, NOT_HERE, POLL_SECONDS, Commands
from effectagent.features.jobs.services import JOB, STARTERS, SUMMARY, Action, Ending, Jobs, reaping
from effectagent.features.jobs.subagents import Children, child_of, last_word
from effectagent.kernel import (
    Do,
    Effect,
    Interpreter,
    Task,
    around,
    effect,
    ensuring,
    fail,
    provide,
    service,
    shield,
    wait_for_any,
)
from effectagent.rules import child_id, mask
from effectagent.services import (
    Background,
    Exit,
    Secrets,
    Sessions,
    Shortlist,
    Store,
    ToolContext,
    ToolOutput,
    is_answered,
)

MAX_JOBS = 16  # In one session at a time.
_ELSEWHERE = "[Another program started it, and its output cannot be read from here.]"
_STOP_SECONDS = 10  # For another runtime to hear that its command is to stop.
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
        yield from self._commands.start(context.view, job, work)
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
        view = yield from _sessions.append(session, {f"job{job.key}": job})
        yield from self._children.state(view, job)
        return _started(job)

    @effect
    def act(
        self, session: str, id: str, action: Action, seconds: float
    ) -> Do[ToolOutput, ToolError | RunError]:
        view = yield from _sessions.view(session)
        running = "".join(
            f"\n- {job} {state.detail if isinstance(state, Ending) else 'is running'}"
            for job, state in (yield from self._states(view)).items()
        )
        running = f"[Background jobs.]{running}" if running else "No job is running."
        if not id and action == "read":
            return ToolOutput(running)
        job = yield from _look_up(session, id.removeprefix("t"))
        if job is None or job.id in view.rewound:
            return (yield from fail(ToolError(f"You have no job {id!r:.60}. {running}")))
        if job.task and job not in view.jobs:
            return (yield from self._report(view, job, (yield from last_word(view, job))))
        if job not in view.jobs and not (yield from self._commands.local(view, job)):
            return ToolOutput(f"[Job {job.id} is over, and its output is no longer kept.]")
        state = yield from self._state(view, job)
        if action == "stop" and not isinstance(state, Ending):
            yield from (self._children if job.task else self._commands).stop(view, job)
            state, seconds = (yield from self._state(view, job)), _STOP_SECONDS
        while state is None and action != "read" and seconds > 0:
            yield from self._doze(view, [job], min(seconds, POLL_SECONDS))
            state, seconds = (yield from self._state(view, job)), seconds - POLL_SECONDS
        if isinstance(state, Ending):
            if job in view.jobs:
                yield from _sessions.append(session, reaping(view, job, state, notice=False))
            return (yield from self._report(view, job, state))
        if state and action == "wait":
            return (yield from fail(state))
        doing = "is waiting for a person" if state and state.questions else "is still running"
        if child := job.task and (yield from child_of(view, job)):
            doing += f", after {child.steps} steps"
        return (yield from self._report(view, job, Ending("done", doing)))

    def _report(self, view: View, job: Spawned, state: Ending) -> Do[ToolOutput, StoreError]:
        text = state.text
        if not job.task:
            local = yield from self._commands.local(view, job)
            text = (local.tail.take() or "[No new output.]") if local else _ELSEWHERE
        lines = (text.rstrip("\n"), f"[Job {job.id} {state.detail}.]{_footer(job)}")
        failed = state.status in ("failed", "lost")
        return ToolOutput("\n".join(filter(None, lines)), is_error=failed)

    def _state(self, view: View, job: Spawned) -> Do[Ending | Paused | None, StoreError]:
        return (yield from (self._children if job.task else self._commands).state(view, job))

    def _states(self, view: View) -> Do[dict[Spawned, Ending | Paused | None], StoreError]:
        states = {}
        for job in view.jobs:
            states[job] = yield from self._state(view, job)
        return states

    def _doze(
        self, view: View, working: Sequence[Spawned], seconds: float = POLL_SECONDS
    ) -> Do[None, StoreError]:
        tasks: list[Task[Any, Any] | None] = [self._children.task(view, job) for job in working]
        for job in working:
            if local := (yield from self._commands.local(view, job)):
                tasks.append(local.task)
        if not any(task and task.done and task.outcome() for task in tasks):
            yield from wait_for_any([task for task in tasks if task and not task.done], seconds)

    @effect
    def tend(self, view: View) -> Do[Continue | Paused | None, RunError]:
        states = yield from self._states(view)
        entries: dict[str, Entry] = {}
        for job, state in states.items():
            if isinstance(state, Ending) and not view.calls:  # An open call may be about to ask.
                entries |= reaping(view, job, (yield from self._told(view, job, state)))
        if entries:
            yield from _sessions.append(view.info.id, entries)
        elif not view.awaits_jobs:
            return None
        elif any(job.task and state is None for job, state in states.items()):
            yield from self._doze(view, [job for job, state in states.items() if state is None])
        else:
            return Paused("")
        return Continue()

    def _told(self, view: View, job: Spawned, ending: Ending) -> Do[Ending, StoreError]:
        """A command's output reaches the model only as a tool's result, which every layer sees."""
        text, keys = ending.text, (yield from service(Secrets).known())
        if (local := (yield from self._commands.local(view, job))) and local.tail.unread:
            text = f'It has output that you have not read: {JOB}(id="{job.id}") gives it.'
        return evolve(ending, text=mask(text, keys), detail=mask(ending.detail, keys))

    @effect
    def rest(self, view: View, pauses: Sequence[Paused]) -> Do[Sequence[Paused], RunError]:
        below = tuple(f"{child_id(view.info.id, job.task)}/" for job in view.jobs if job.task)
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
                if (yield from is_answered(question)):
                    return ()
            yield from self._doze(view, working)

    def release(self, session: str, then: Effect[None]) -> Effect[None]:
        if not self._children.has_any(session):
            return then
        return ensuring(shield(effect(self._children.release)(session)), then)

    @effect
    def sweep(self, root: str) -> Do[None, StoreError]:
        return self._commands.sweep(root)


@around(Sessions.release)
def _releasing(inner: Sessions, session: str) -> Effect[None]:
    """However a run ends, its subagents have stopped before anyone else can take the session."""
    return service(Jobs).release(session, inner.release(session))


@around(Store.delete)
def _deleting(inner: Store, session: str) -> Effect[None, StoreError]:
    return inner.delete(session).bind(lambda _: service(Background).sweep(session))


@around(Shortlist.choose)
def _from_the_first_job(
    inner: Shortlist, view: View, offered: Sequence[ToolSpec], window: int
) -> Effect[Sequence[ToolSpec], StoreError]:
    """Unless an agent names `job`, its requests carry that tool only from its first job on."""
    if not (view.spawned or JOB in view.profile.tools):
        offered = [tool for tool in offered if tool.description != SUMMARY]
    return inner.choose(view, offered, window)


def _background(jobs: Jobs) -> Background:
    return jobs


JOBS = Interpreter(
    provide(Jobs).using(Board),
    provide(Background).using(_background),
    _releasing,
    _deleting,
    _from_the_first_job,
)


def _whose(paused: Paused) -> str:
    return paused.session or next(iter(paused.children), "")


def _footer(job: Spawned) -> str:
    return f"\n\n[task_id: {job.task}]" if job.task else ""


def _is_full(view: View, key: str) -> bool:
    """Earlier calls of the same reply count too, since they may be starting at this moment."""
    keys = {job.key for job in view.jobs}
    for each in view.calls:
        if each.key == key:
            break
        if each.result is None and json.loads(each.call.arguments).get("background"):
            keys.add(each.key)
    return len(keys) >= MAX_JOBS


def _look_up(session: str, key: str) -> Do[Spawned | None, StoreError]:
    record = (yield from _store.get(session, f"job{key}")) if key.isprintable() else None
    return record.entry if record and isinstance(record.entry, Spawned) else None


def _check_room(context: ToolContext) -> Do[None, ToolError | StoreError]:
    if _is_full((yield from _sessions.view(context.view.info.id)), context.key):
        problem = f"You have {MAX_JOBS} jobs running already. Wait for one, or stop one."
        yield from fail(ToolError(problem))


def _started(job: Spawned) -> ToolOutput:
    return ToolOutput(f"Started job {job.id}. You will be told when it ends.{_footer(job)}")


_MAX_SECONDS = 3600


@tool(name=JOB, description=SUMMARY, repeatable=True, polling=True, read_only=True)
def _job(
    context: ToolContext,
    id: str = "",
    action: Literal["read", "wait", "stop"] = "read",
    timeout: Annotated[float, "seconds"] = 120,
) -> Do[ToolOutput, ToolError | RunError]:
    if not timeout >= 0:
        yield from fail(ToolError("timeout must be a number of seconds, 0 or more."))
    seconds = min(timeout, _MAX_SECONDS)
    return (yield from service(Jobs).act(context.view.info.id, id.strip(), action, seconds))


@effect
def _offer(profile: Profile, listed: Mapping[str, ToolSpec]) -> ToolSpec | None:
    """Whoever can start a job can look after it, so no list of tools has to name this one."""
    return _job.spec if listed.keys() & {JOB, *STARTERS} else None


job = evolve(_job, offer=_offer)
