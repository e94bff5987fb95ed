"""Subagents in the background. They work for as long as their parent's session is held."""

import math
from contextlib import suppress
from typing import Any, TypeAlias

from attrs import Factory, evolve, frozen
from returns.result import Failure, Result

from effectagent.domain import Paused, RunError, SessionNotFound, StepLimit, StoreError, Usage, View
from effectagent.domain.log import Ended, Spawned
from effectagent.features.jobs.services import STOPPED, Ending
from effectagent.kernel import Do, Task, attempt, effect, service, spawn, stop, wait_for_any
from effectagent.rules import child_id
from effectagent.services import Sessions, Tasks, holding, is_answered

Child: TypeAlias = Task[Any, Any]
_STOPPED = RunError("its parent stopped it")
_sessions, _tasks = service(Sessions), service(Tasks)


@frozen
class Children:
    """Unless they run `here`, `Tasks.process` only reports on children that run elsewhere."""

    here: bool
    working: dict[str, dict[str, Child]] = Factory(dict)  # By the parent, and then by the job.
    _stopping: set[tuple[str, str]] = Factory(set)  # Nothing may start these again.

    def task(self, view: View, job: Spawned) -> Child | None:
        return self.working.get(view.info.id, {}).get(job.key)

    def state(self, view: View, job: Spawned) -> Do[Ending | Paused | None, StoreError]:
        """How it ended, what it waits for, or None while it works. One that can go on does."""
        task, place = self.task(view, job), (view.info.id, job.key)
        if task is None or (task.done and (yield from _can_go_on(task))):
            child = yield from child_of(view, job)
            if self.task(view, job) is not task or place in self._stopping:
                return None  # A call beside this one is seeing to it.
            if child and child.status in ("done", "failed"):
                return last_word(child)
            ahead = list(self.working.get(view.info.id, {}).values())
            if not (task := (yield from spawn(_work(view, job, ahead))) if self.here else None):
                return (yield from _state(view, job, (yield from attempt(_work(view, job, [])))))
            self.working.setdefault(view.info.id, {})[job.key] = task
        outcome = task.outcome()
        return None if outcome is None else (yield from _state(view, job, outcome))

    def stop(self, view: View, job: Spawned) -> Do[None, StoreError]:
        if (place := (view.info.id, job.key)) in self._stopping:
            return
        self._stopping.add(place)
        try:
            if task := self.task(view, job):
                yield from stop(task)
            if (child := (yield from child_of(view, job))) and child.status in ("open", "paused"):
                ending = _sessions.append(child.info.id, {f"end{child.length}": Ended(_STOPPED)})
                yield from holding(_sessions, child.info.id, ending)
            self.working.get(view.info.id, {}).pop(job.key, None)
        finally:
            self._stopping.remove(place)

    @effect
    def release(self, session: str) -> Do[None]:
        yield from stop(*self.working.pop(session, {}).values())


@effect
def _work(parent: View, job: Spawned, ahead: list[Child]) -> Do[object, Any]:
    while len(ahead := [task for task in ahead if not task.done]) >= parent.profile.concurrency:
        yield from wait_for_any(ahead, math.inf)
    # The child has its prompt, so this only hands down the rules that a resumed parent has now.
    child = yield from _tasks.create(parent, job.key, job.agent, job.description, job.task)
    return (yield from _tasks.process(child))


def _can_go_on(task: Child) -> Do[bool, StoreError]:
    outcome = task.outcome()
    if isinstance(outcome, Failure) and isinstance(paused := outcome.failure(), Paused):
        return (yield from is_answered(*paused.questions))
    return outcome is None


def child_of(parent: View, job: Spawned) -> Do[View | None, StoreError]:
    with suppress(SessionNotFound):
        return (yield from _sessions.view(child_id(parent.info.id, job.task)))
    return None


def _state(view: View, job: Spawned, outcome: Result[Any, Any]) -> Do[Ending | Paused, StoreError]:
    if not isinstance(outcome, Failure):  # A layer around `Tasks` may have changed the answer.
        return Ending("done", "has finished", outcome.unwrap().text, outcome.unwrap().usage)
    if isinstance(error := outcome.failure(), StoreError):
        raise error
    return error if isinstance(error, Paused) else _failed(error, (yield from child_of(view, job)))


def _failed(error: Exception, child: View | None) -> Ending:
    usage = child.usage if child else Usage()
    said = error.text if isinstance(error, StepLimit) else ""
    if str(error) == str(_STOPPED):
        return evolve(STOPPED, usage=usage)
    return Ending("failed", f"failed: {str(error).rstrip('.')}", said, usage)


def last_word(child: View | None) -> Ending:
    """How a child that no longer works has ended, from its log."""
    if child and child.answer is not None:
        return Ending("done", "has finished", child.answer, child.usage)
    return _failed((child and child.failure) or _STOPPED, child)
