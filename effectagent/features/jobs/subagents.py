"""Subagents in the background. They work for as long as their parent's session is held."""

import math
from typing import TypeAlias

from attrs import Factory, frozen
from returns.result import Failure, Result

from effectagent.domain import (
    Answer,
    Paused,
    RunError,
    SessionNotFound,
    StepLimit,
    StoreError,
    ToolError,
    Usage,
    View,
)
from effectagent.domain.log import Ended, Spawned
from effectagent.features.jobs.services import STOPPED, Ending
from effectagent.kernel import (
    Do,
    Task,
    attempt,
    catch,
    effect,
    fail,
    service,
    spawn,
    stop,
    wait_for_any,
)
from effectagent.rules import child_id
from effectagent.services import Sessions, Tasks, holding, is_answered

Child: TypeAlias = Task[Answer, RunError | ToolError]
_STOPPED = RunError("its parent stopped it")
_sessions, _tasks = service(Sessions), service(Tasks)


@frozen
class Children:
    """Unless they run `here`, `Tasks.process` only reports on children that run elsewhere."""

    here: bool
    _working: dict[str, dict[str, Child]] = Factory(dict)
    _stopping: set[tuple[str, str]] = Factory(set)  # Nothing may start these again.

    def task(self, view: View, job: Spawned) -> Child | None:
        return self._working.get(view.info.id, {}).get(job.key)

    def state(self, view: View, job: Spawned) -> Do[Ending | Paused | None, StoreError]:
        """How it ended, what it waits for, or None while it works. One that can go on does."""
        task, place = self.task(view, job), (view.info.id, job.key)
        if task is None or (task.done and (yield from _can_go_on(task))):
            child = yield from child_of(view, job)
            if self.task(view, job) is not task or place in self._stopping:
                return None  # A call beside this one is seeing to it.
            if child and child.status in ("done", "failed"):
                return (yield from last_word(view, job))
            ahead = list(self._working.get(view.info.id, {}).values())
            if not (task := (yield from spawn(_work(view, job, ahead))) if self.here else None):
                return (yield from _state(view, job, (yield from attempt(_work(view, job, [])))))
            self._working.setdefault(view.info.id, {})[job.key] = task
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
            self._working.get(view.info.id, {}).pop(job.key, None)
        finally:
            self._stopping.remove(place)

    def release(self, session: str) -> Do[None]:
        yield from stop(*self._working.pop(session, {}).values())

    def has_any(self, session: str) -> bool:
        return session in self._working


@effect
def _work(parent: View, job: Spawned, ahead: list[Child]) -> Do[Answer, RunError | ToolError]:
    while len(ahead := [task for task in ahead if not task.done]) >= parent.profile.concurrency:
        yield from wait_for_any(ahead, math.inf)
    # The child has its prompt, so this only hands down the rules that a resumed parent has now.
    child = yield from _tasks.create(parent, job.key, job.agent, job.description, job.task)
    return (yield from _tasks.process(child))


def _can_go_on(task: Child) -> Do[bool, StoreError]:
    outcome = task.outcome()
    if isinstance(outcome, Failure) and isinstance(paused := outcome.failure(), Paused):
        for question in paused.questions:
            if (yield from is_answered(question)):
                return True
    return outcome is None


def child_of(parent: View, job: Spawned) -> Do[View | None, StoreError]:
    child = yield from catch(SessionNotFound)(_sessions.view(child_id(parent.info.id, job.task)))
    return child if isinstance(child, View) else None


def _state(
    parent: View, job: Spawned, outcome: Result[Answer, RunError | ToolError]
) -> Do[Ending | Paused, StoreError]:
    if not isinstance(outcome, Failure):
        answer = outcome.unwrap()
        return Ending("done", "has finished", answer.text, answer.usage)
    if isinstance(error := outcome.failure(), Paused):
        return error
    if isinstance(error, StoreError):
        return (yield from fail(error))
    return _failed(error, (yield from child_of(parent, job)))


def _failed(error: RunError | ToolError, child: View | None) -> Ending:
    usage = child.usage if child else Usage()
    if str(error) == str(_STOPPED):
        return Ending(STOPPED.status, STOPPED.detail, usage=usage)
    said = error.text if isinstance(error, StepLimit) else ""
    return Ending("failed", f"failed: {str(error).rstrip('.')}", said, usage)


def last_word(parent: View, job: Spawned) -> Do[Ending, StoreError]:
    """How a child that no longer works has ended, from its log."""
    child = yield from child_of(parent, job)
    if child and child.answer is not None:
        return Ending("done", "has finished", child.answer, child.usage)
    return _failed((child and child.failure) or _STOPPED, child)
