"""`Jobs`, which keeps the log, the tasks and the model in step, and `job`, the model's tool."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, TypeAlias

from attrs import Factory, evolve, frozen

from effectagent import kernel, services, tool
from effectagent.domain import Continue, Paused, RunError, StoreError, ToolError, ToolSpec, View
from effectagent.domain.log import Entry, Reaped, Spawned
from effectagent.features.jobs.commands import NOT_HERE, POLL_SECONDS, Commands
from effectagent.features.jobs.services import (
    JOB,
    STARTERS,
    Action,
    Command,
    Creation,
    Ending,
    Jobs,
)
from effectagent.features.jobs.subagents import Children, child_of, last_word
from effectagent.kernel import Do, Effect, around, effect, provide, service, shield
from effectagent.rules import child_id, mask
from effectagent.services import Background, Sessions, Shortlist, Store, ToolContext, ToolOutput

_Output: TypeAlias = Do[ToolOutput, ToolError | RunError]
MAX_JOBS = 16  # In one session at a time.
_MAX_SECONDS = 3600
_LONGEST_NOTICE = 16_000  # Characters of a subagent's answer.
_STOP_SECONDS = 10  # For another runtime to hear that its command is to stop.
_ELSEWHERE = "[Another program started it, and its output cannot be read from here.]"
_sessions, _store = service(Sessions), service(Store)


@frozen
class Board:
    """Unless jobs run `here`, subagents run elsewhere, and commands are refused."""

    here: bool = True
    _commands: Commands = Factory(Commands)
    _children: Children = Factory(lambda self: Children(self.here), takes_self=True)

    def _runner(self, job: Spawned) -> Children | Commands:
        return self._children if job.task else self._commands

    @effect
    def command(self, context: ToolContext, job: Spawned, work: Command, writes: object) -> _Output:
        if not self.here:
            raise ToolError(NOT_HERE)
        yield from _check_room(context)
        yield from shield(self._commands.start(context.view, job, work))
        return _started(job)

    @effect
    def subagent(self, context: ToolContext, job: Spawned, create: Creation) -> _Output:
        session = context.view.info.id
        if known := (yield from _look_up(session, job.key)):  # The call runs again after a crash.
            return _started(known)
        yield from _check_room(context)
        job = evolve(job, task=(yield from create).removeprefix(f"{session}/"))
        view = yield from _sessions.append(session, {f"job{job.key}": job})
        yield from self._children.state(view, job)
        return _started(job)

    @effect
    def act(self, session: str, id: str, action: Action, seconds: float) -> _Output:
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
            raise ToolError(f"You have no job {id!r:.60}. {running}")
        if job.task and job not in view.jobs:
            return self._report(view, job, last_word((yield from child_of(view, job))))
        if job not in view.jobs and not self._commands.local(view, job):
            return ToolOutput(f"[Job {job.id} is over, and its output is no longer kept.]")
        runner = self._runner(job)
        state = yield from runner.state(view, job)
        if action == "stop" and not isinstance(state, Ending):
            yield from runner.stop(view, job)
            state, seconds = (yield from runner.state(view, job)), _STOP_SECONDS
        while state is None and action != "read" and seconds > 0:
            yield from self._doze(view, [job], min(seconds, POLL_SECONDS))
            state, seconds = (yield from runner.state(view, job)), seconds - POLL_SECONDS
        if isinstance(state, Ending):
            if job in view.jobs:  # The model needs no notice of what this call will say.
                yield from _sessions.append(session, _reaping(view, job, state, ""))
            return self._report(view, job, state)
        if state and action == "wait":
            raise state
        doing = "is waiting for a person" if state and state.questions else "is still running"
        if child := job.task and (yield from child_of(view, job)):
            doing += f", after {child.steps} steps"
        return self._report(view, job, Ending("done", doing))

    def _report(self, view: View, job: Spawned, state: Ending) -> ToolOutput:
        text = state.text if job.task else _ELSEWHERE
        if local := self._commands.local(view, job):
            text = local.tail.take() or "[No new output.]"
        lines = filter(None, (text.rstrip("\n"), f"[Job {job.id} {state.detail}.]{_footer(job)}"))
        return ToolOutput("\n".join(lines), is_error=state.status in ("failed", "lost"))

    def _states(self, view: View) -> Do[dict[Spawned, Ending | Paused | None], StoreError]:
        states = {}
        for job in view.jobs:
            states[job] = yield from self._runner(job).state(view, job)
        return states

    def _doze(self, view: View, working: Sequence[Spawned], seconds: float) -> Do[None]:
        tasks = [task for job in working if (task := self._runner(job).task(view, job))]
        if not any(task.done and task.outcome() for task in tasks):
            yield from kernel.wait_for_any([task for task in tasks if not task.done], seconds)

    @effect
    def tend(self, view: View) -> Do[Continue | Paused | None, RunError]:
        states = yield from self._states(view)
        working = [job for job, state in states.items() if state is None]
        entries: dict[str, Entry] = {}
        for job, state in states.items():
            if isinstance(state, Ending) and not view.calls:  # An open call may be about to ask.
                entries |= yield from self._telling(view, job, state)
        if entries:
            yield from _sessions.append(view.info.id, entries)
        elif not view.awaits_jobs:
            return None
        elif any(job.task for job in working):
            yield from self._doze(view, working, POLL_SECONDS)
        else:
            return Paused("")
        return Continue()

    def _telling(self, view: View, job: Spawned, ending: Ending) -> Do[dict[str, Entry]]:
        """A command's output reaches the model only as a tool's result, which every layer sees."""
        keys, way = (yield from service(services.Secrets).known()), f'{JOB}(id="{job.id}")'
        text, ending = mask(ending.text, keys), evolve(ending, detail=mask(ending.detail, keys))
        if (local := self._commands.local(view, job)) and local.tail.unread:
            text = f"It has output that you have not read: {way} gives it."
        elif len(text) > (room := min(_LONGEST_NOTICE, view.window // 4)):
            text = f"{text[:room]}\n[Read the rest with {way}.]"
        return _reaping(view, job, ending, job.notice(ending.detail, text))

    @effect
    def rest(self, view: View, pauses: Sequence[Paused]) -> Do[Sequence[Paused], RunError]:
        below = tuple(f"{child_id(view.info.id, job.task)}/" for job in view.jobs if job.task)
        whose = (f"{each.session or next(iter(each.children), '')}/" for each in pauses)
        own = [each for each, id in zip(pauses, whose, strict=True) if not id.startswith(below)]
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
            if (yield from services.is_answered(*(q for each in own for q in each.questions))):
                return ()
            yield from self._doze(view, working, POLL_SECONDS)

    def release(self, session: str, then: Effect[None]) -> Effect[None]:
        if session not in self._children.working:
            return then
        return kernel.ensuring(shield(self._children.release(session)), then)

    @effect
    def sweep(self, root: str) -> Do[None, StoreError]:
        return self._commands.sweep(root)


def _reaping(view: View, job: Spawned, ending: Ending, notice: str) -> dict[str, Entry]:
    entry = Reaped(job.key, ending.status, ending.detail, notice, ending.usage)
    return {f"reaped{job.key}-{view.length}": entry}


def _look_up(session: str, key: str) -> Do[Spawned | None, StoreError]:
    record = (yield from _store.get(session, f"job{key}")) if key.isprintable() else None
    return record.entry if record and isinstance(record.entry, Spawned) else None


def _check_room(context: ToolContext) -> Do[None, StoreError]:
    """Earlier calls of the same reply count too, since they may be starting at this moment."""
    view = yield from _sessions.view(context.view.info.id)
    earlier = [each for each in view.calls[: view.turn.index(context.key)] if each.result is None]
    starting = {each.key for each in earlier if json.loads(each.call.arguments).get("background")}
    if len(starting | {job.key for job in view.jobs}) >= MAX_JOBS:
        raise ToolError(f"You have {MAX_JOBS} jobs running already. Wait for one, or stop one.")


def _started(job: Spawned) -> ToolOutput:
    return ToolOutput(f"Started job {job.id}. You will be told when it ends.{_footer(job)}")


def _footer(job: Spawned) -> str:
    return f"\n\n[task_id: {job.task}]" if job.task else ""


@tool(name=JOB, repeatable=True, polling=True, read_only=True)
def _job(
    context: ToolContext,
    id: str = "",
    action: Literal["read", "wait", "stop"] = "read",
    timeout: Annotated[float, "seconds"] = 120,
) -> _Output:
    """Read a background job's new output, wait for it, or stop it. No id lists them."""
    if not timeout >= 0:
        raise ToolError("timeout must be a number of seconds, 0 or more.")
    seconds = min(timeout, _MAX_SECONDS)
    return (yield from service(Jobs).act(context.view.info.id, id.strip(), action, seconds))


@effect
def _offer(profile: object, listed: Mapping[str, ToolSpec]) -> ToolSpec | None:
    """Whoever can start a job can look after it, so no list of tools has to name this one."""
    return _job.spec if listed.keys() & {JOB, *STARTERS} else None


job = evolve(_job, offer=_offer)


@around(Shortlist.choose)
def _from_the_first_job(
    inner: Shortlist, view: View, offered: Sequence[ToolSpec], window: int
) -> Effect[Sequence[ToolSpec], StoreError]:
    """Unless an agent names `job`, its requests carry that tool only from its first job on."""
    if not (view.spawned or JOB in view.profile.tools):
        offered = [tool for tool in offered if tool.description != job.spec.description]
    return inner.choose(view, offered, window)


@around(Sessions.release)
def _releasing(inner: Sessions, session: str) -> Effect[None]:
    """However a run ends, its subagents have stopped before anyone else can take the session."""
    return service(Jobs).release(session, inner.release(session))


@around(Store.delete)
def _deleting(inner: Store, session: str) -> Effect[None, StoreError]:
    return inner.delete(session).bind(lambda _: service(Background).sweep(session))


_PROVIDERS = provide(Jobs).using(Board), provide(Background).value(service(Jobs))
JOBS = kernel.Interpreter(*_PROVIDERS, _from_the_first_job, _releasing, _deleting)
