"""Commands in the background. They last from run to run, until the runtime closes.

The next turn may land on another server. So each command has a session of its own, whose claim its
runtime holds while it runs. A claim that is taken says that the command is alive. That log holds
how it ended, and any request to stop it. Its output stays in the runtime that runs it.
"""

from typing import Any

from attrs import Factory, frozen

from effectagent.domain import (
    SessionBusy,
    SessionInfo,
    SessionNotFound,
    StoreError,
    ToolError,
    View,
)
from effectagent.domain.log import Own, Spawned
from effectagent.features.jobs.services import LOST, STOPPED, Ending, Tail, Watcher
from effectagent.kernel import (
    Do,
    Effect,
    Entropy,
    Task,
    attempt,
    catch,
    effect,
    ensuring,
    fail,
    is_mistake,
    locally,
    provide,
    race,
    service,
    shield,
    spawn,
    stop,
    wait_for_any,
)
from effectagent.rules import child_id, mask
from effectagent.services import Exit, Secrets, Sessions, Store, holding

POLL_SECONDS = 1  # A message, an answer or a request to stop may come from another process.
MAX_RUNNING = 128  # In one runtime.
_MAX_ENDED = 128  # Those whose output can still be read.
NOT_HERE = ToolError(
    "This runtime cannot keep a command running in the background. Run it in the foreground, or "
    "start it and use it in one line, as in `server & sleep 1; client`."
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
    own: SessionInfo  # Its title is random, which tells it from a later session of the same id.
    task: Task[Ending, StoreError]
    tail: Tail


@frozen
class Commands:
    _known: dict[str, _Command] = Factory(dict)

    @property
    def is_full(self) -> bool:
        return sum(not each.task.done for each in self._known.values()) >= MAX_RUNNING

    def start(
        self, view: View, job: Spawned, work: Effect[Exit, ToolError]
    ) -> Effect[None, ToolError | StoreError]:
        return shield(effect(self._start)(view, job, work))

    def _start(
        self, view: View, job: Spawned, work: Effect[Exit, ToolError]
    ) -> Do[None, ToolError | StoreError]:
        id, title = child_id(view.info.id, job.id), (yield from service(Entropy).token())
        own = yield from _store.find(
            (yield from _sessions.create(id, title=title, parent=view.info))
        )
        yield from _sessions.claim(id)
        tail = Tail()
        try:
            yield from _sessions.append(view.info.id, {f"job{job.key}": job})
            running = ensuring(_carry_out(own, work, tail), _sessions.release(id))
            task = (yield from spawn(running)) or (yield from fail(NOT_HERE))
        except Exception:
            yield from _sessions.release(id)
            raise
        self._known[id] = _Command(own, task, tail)
        for ended in [id for id, each in self._known.items() if each.task.done][:-_MAX_ENDED]:
            del self._known[ended]

    def local(self, view: View, job: Spawned) -> Do[_Command | None, StoreError]:
        """The command, if this runtime has started it."""
        known = self._known.get(child_id(view.info.id, job.id))
        return known if known and (yield from _is_there(known.own)) else None

    def state(self, view: View, job: Spawned) -> Do[Ending | None, StoreError]:
        """How it ended, or None while it runs."""
        if known := (yield from self.local(view, job)):
            outcome = known.task.outcome()
            return outcome.value_or(LOST) if outcome else STOPPED if known.task.done else None
        id = child_id(view.info.id, job.id)
        try:
            record = yield from holding(_sessions, id, _store.get(id, "exit"))
        except SessionBusy:
            return None
        except SessionNotFound:
            return LOST
        return record.entry.ending if record and isinstance(record.entry, Exited) else LOST

    def stop(self, view: View, job: Spawned) -> Do[None, StoreError]:
        """Stop it, or ask the runtime that runs it to."""
        id = child_id(view.info.id, job.id)
        if known := (yield from self.local(view, job)):
            yield from stop(known.task)
        else:
            yield from _sessions.append(id, {"stop": StopAsked()})

    def sweep(self, root: str) -> Do[None, StoreError]:
        for each in list(self._known.values()):
            if each.own.root == root and not (each.task.done or (yield from _is_wanted(each.own))):
                yield from stop(each.task)


@effect
def _carry_out(own: SessionInfo, work: Effect[Exit, ToolError], tail: Tail) -> Do[Ending, Any]:
    try:
        ended = yield from race(locally(work, provide(Watcher).value(tail)), _watch(own))
    except Exception as error:  # As in a tool's call, a bug is the model's to work around.
        if is_mistake(error):
            raise
        kind = f"{type(error).__name__}: " * (not isinstance(error, ToolError))
        words = mask(f"{kind}{error}".rstrip("."), (yield from service(Secrets).known()))
        ending = Ending("failed", f"failed: {words}")
    else:
        ending = STOPPED if ended is None else _ending(ended.status)
        if ended:
            tail.close(ended)
    if (yield from attempt(effect(_is_there)(own))).value_or(False):
        yield from attempt(_sessions.append(own.id, {"exit": Exited(ending)}))
    return ending


def _ending(status: int | None) -> Ending:
    if status is None:
        return Ending("failed", "timed out and was killed")
    return Ending("failed" if status else "done", f"ended with exit code {status}")


@effect
def _watch(own: SessionInfo) -> Do[None]:
    """Ends once the command is no longer wanted. It outlasts an outage of the store."""
    while True:
        yield from wait_for_any((), POLL_SECONDS)
        if not (yield from attempt(effect(_is_wanted)(own))).value_or(True):
            return


def _is_there(own: SessionInfo) -> Do[bool, StoreError]:
    return bool((yield from catch(SessionNotFound)(_store.find(own.id))) == own)


def _is_wanted(own: SessionInfo) -> Do[bool, StoreError]:
    if not (yield from _is_there(own)) or (yield from _store.get(own.id, "stop")):
        return False
    session, _, id = own.id.rpartition("/")
    view = yield from catch(SessionNotFound)(_sessions.view(session))
    listed = isinstance(view, View) and any(job.id == id for job in view.jobs)
    return listed and not (yield from _is_taken_back(session, own.root))


def _is_taken_back(session: str, root: str) -> Do[bool, StoreError]:
    """Whether the call that made this subagent was rewound, which leaves its log as it was."""
    while session != root:
        session, _, task = session.rpartition("/")
        if task in (yield from _sessions.view(session)).rewound:
            return True
    return False
