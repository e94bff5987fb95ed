"""Commands in the background. They last from run to run, until the runtime closes.

The next turn may land on another server. So each command has a session of its own, whose claim its
runtime holds while it runs. A claim that is taken says that the command is alive. That log holds
how it ended, and any request to stop it. Its output stays in the runtime that runs it.
"""

from typing import Any

from attrs import Factory, frozen

from effectagent import kernel
from effectagent.domain import (
    SessionBusy,
    SessionInfo,
    SessionNotFound,
    StoreError,
    ToolError,
    View,
)
from effectagent.domain.log import Own, Spawned
from effectagent.features.jobs.services import STOPPED, Command, Ending, Tail
from effectagent.kernel import Do, Task, attempt, effect, locally, provide, service
from effectagent.rules import child_id, mask
from effectagent.services import Secrets, Sessions, Store, holding

POLL_SECONDS = 1  # A message, an answer or a request to stop may come from another process.
MAX_RUNNING = 128  # In one runtime.
_MAX_ENDED = 128  # Those whose output can still be read.
NOT_HERE = (
    "This runtime cannot keep a command running in the background. Run it in the foreground, or "
    "start it and use it in one line, as in `server & sleep 1; client`."
)
_LOST = Ending(
    "lost",
    "was lost, since the program that ran it has ended. It may or may not have finished, and "
    "after a crash it may still be running",
)
_sessions, _store = service(Sessions), service(Store)


@frozen
class StopAsked(Own):
    """Another runtime wants the command stopped."""


@frozen
class Exited(Own):
    ending: Ending


@frozen
class _Command:
    own: SessionInfo
    task: Task[Ending, StoreError]
    tail: Tail


@frozen
class Commands:
    # The time tells a session from a deleted one that had the same id.
    _known: dict[tuple[str, float, str], _Command] = Factory(dict)

    @effect
    def start(self, view: View, job: Spawned, work: Command) -> Do[None, ToolError | StoreError]:
        if sum(not each.task.done for each in self._known.values()) >= MAX_RUNNING:
            raise ToolError(f"This program runs {MAX_RUNNING} commands already. Stop one, or wait.")
        id = yield from _sessions.create(child_id(view.info.id, job.id), parent=view.info)
        own, tail = (yield from _store.find(id)), Tail()
        yield from _sessions.claim(id)
        try:
            yield from _sessions.append(view.info.id, {f"job{job.key}": job})
            running = kernel.ensuring(_carry_out(own, work, tail), _sessions.release(id))
            if not (task := (yield from kernel.spawn(running))):
                raise ToolError(NOT_HERE)
        except Exception:
            yield from _sessions.release(id)
            raise
        self._known[view.info.id, view.info.created, job.key] = _Command(own, task, tail)
        for ended in [key for key, each in self._known.items() if each.task.done][:-_MAX_ENDED]:
            del self._known[ended]

    def local(self, view: View, job: Spawned) -> _Command | None:
        """The command, if this runtime has started it."""
        return self._known.get((view.info.id, view.info.created, job.key))

    def task(self, view: View, job: Spawned) -> Task[Any, Any] | None:
        return known.task if (known := self.local(view, job)) else None

    def state(self, view: View, job: Spawned) -> Do[Ending | None, StoreError]:
        """How it ended, or None while it runs."""
        if task := self.task(view, job):
            outcome = task.outcome()
            return outcome.value_or(_LOST) if outcome else STOPPED if task.done else None
        id = child_id(view.info.id, job.id)
        try:
            record = yield from holding(_sessions, id, _store.get(id, "exit"))
        except (SessionBusy, SessionNotFound) as error:
            return None if isinstance(error, SessionBusy) else _LOST
        return record.entry.ending if record and isinstance(record.entry, Exited) else _LOST

    def stop(self, view: View, job: Spawned) -> Do[None, StoreError]:
        """Stop it, or ask the runtime that runs it to."""
        asking = _sessions.append(child_id(view.info.id, job.id), {"stop": StopAsked()})
        yield from kernel.stop(task) if (task := self.task(view, job)) else asking

    def sweep(self, root: str) -> Do[None, StoreError]:
        for each in list(self._known.values()):
            if each.own.root == root and not (each.task.done or (yield from _is_wanted(each.own))):
                yield from kernel.stop(each.task)


@effect
def _carry_out(own: SessionInfo, work: Command, tail: Tail) -> Do[Ending, Any]:
    ending = STOPPED
    try:
        watched = locally(work, provide(Tail).value(tail))
        if ended := (yield from kernel.race(watched, _until_unwanted(own))):
            tail.close(ended)
            code = ended.status
            how = "timed out and was killed" if code is None else f"ended with exit code {code}"
            ending = Ending("done" if code == 0 else "failed", how)
    except Exception as error:  # As in a tool's call, a bug is the model's to work around.
        if kernel.is_mistake(error):
            raise
        kind = f"{type(error).__name__}: " * (not isinstance(error, ToolError))
        words = mask(f"{kind}{error}".rstrip("."), (yield from service(Secrets).known()))
        ending = Ending("failed", f"failed: {words}")
    if (yield from attempt(_store.find(own.id))).value_or(None) == own:
        yield from attempt(_sessions.append(own.id, {"exit": Exited(ending)}))
    return ending


@effect
def _until_unwanted(own: SessionInfo) -> Do[None]:
    """It outlasts an outage of the store."""
    yield from kernel.wait_for_any((), POLL_SECONDS)
    while (yield from attempt(_is_wanted(own))).value_or(True):
        yield from kernel.wait_for_any((), POLL_SECONDS)


@effect
def _is_wanted(own: SessionInfo) -> Do[bool, StoreError]:
    session, _, id = own.id.rpartition("/")
    try:
        if (yield from _store.find(own.id)) != own or (yield from _store.get(own.id, "stop")):
            return False
        wanted = any(job.id == id for job in (yield from _sessions.view(session)).jobs)
        while wanted and session != own.root:  # A subagent's log stays as it was after a rewind.
            session, _, task = session.rpartition("/")
            wanted = task not in (yield from _sessions.view(session)).rewound
    except SessionNotFound:
        return False
    return wanted
