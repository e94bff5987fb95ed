"""Commands in the background. They last from run to run, until the runtime closes."""

from __future__ import annotations

from attrs import Factory, frozen
from returns.result import Failure

from effectagent.domain import SessionNotFound, StoreError, ToolError, View
from effectagent.domain.log import Spawned
from effectagent.features.jobs.services import Tail, Watcher
from effectagent.features.jobs.state import LOST, STOPPED, Ending
from effectagent.kernel import Do, Effect, catch, fail, locally, provide, service, succeed
from effectagent.kernel.mistakes import is_mistake
from effectagent.kernel.tasks import Task, spawn, stop
from effectagent.services import Exit, Sessions

MAX_RUNNING = 128  # In one runtime.
_MAX_ENDED = 128  # Those whose output can still be read.
NOT_HERE = ToolError(
    "This runtime cannot keep a command running in the background. Run it in the foreground, or "
    "start it and use it in one line, as in `server & sleep 1; client`."
)


@frozen
class _Command:
    root: str
    task: Task[Exit, ToolError]
    tail: Tail


@frozen
class _Watching:
    _tail: Tail

    def tail(self) -> Effect[Tail]:
        return succeed(self._tail)


@frozen
class Commands:
    _known: dict[tuple[str, str], _Command] = Factory(dict)

    @property
    def is_full(self) -> bool:
        return sum(not each.task.done for each in self._known.values()) >= MAX_RUNNING

    def start(self, view: View, job: Spawned, work: Effect[Exit, ToolError]) -> Do[None, ToolError]:
        tail = Tail()

        def closing(ended: Exit) -> Exit:
            tail.close(ended)
            return Exit("", ended.status)

        watched = locally(work, provide(Watcher).value(_Watching(tail))).map(closing)
        task = (yield from spawn(watched)) or (yield from fail(NOT_HERE))
        self._known[view.info.id, job.key] = _Command(view.info.root, task, tail)
        for place in [p for p, each in self._known.items() if each.task.done][:-_MAX_ENDED]:
            del self._known[place]

    def task(self, view: View, job: Spawned) -> Task[Exit, ToolError] | None:
        known = self._known.get((view.info.id, job.key))
        return known.task if known else None

    def state(self, view: View, job: Spawned) -> Ending | None:
        """How it ended, or None while it runs."""
        if (known := self._known.get((view.info.id, job.key))) is None:
            return LOST
        if not known.task.done:
            return None
        try:
            outcome = known.task.outcome()
        except Exception as bug:  # As in a tool's call, it is the model's to work around.
            if is_mistake(bug):
                raise
            return Ending("failed", f"failed: {type(bug).__name__}: {bug}")
        if outcome is None:
            return STOPPED
        if isinstance(outcome, Failure):
            return Ending("failed", f"failed: {str(outcome.failure()).rstrip('.')}")
        if (status := outcome.unwrap().status) is None:
            return Ending("failed", "timed out and was killed")
        return Ending("failed" if status else "done", f"ended with exit code {status}")

    def has_output(self, view: View, job: Spawned) -> bool:
        known = self._known.get((view.info.id, job.key))
        return bool(known and known.tail.unread)

    def read(self, view: View, job: Spawned) -> str:
        known = self._known.get((view.info.id, job.key))
        return known.tail.take() if known else ""

    def stop_unlisted(self, root: str) -> Do[None, StoreError]:
        for (session, key), each in list(self._known.items()):
            if each.root == root and not each.task.done:
                view = yield from catch(SessionNotFound)(service(Sessions).view(session))
                listed = isinstance(view, View) and any(job.key == key for job in view.jobs)
                if not listed or (yield from _is_taken_back(session, root)):
                    yield from stop(each.task)


def _is_taken_back(session: str, root: str) -> Do[bool, StoreError]:
    """Whether the call that made this subagent was rewound, which leaves its log as it was."""
    while session != root:
        session, _, task = session.rpartition("/")
        if task in (yield from service(Sessions).view(session)).rewound:
            return True
    return False
