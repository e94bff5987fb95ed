"""The branches of a workflow, run in an order that only the order of their results decides.

Nothing here waits. A strand runs until it asks for work, and goes on when `wake` says that it
is done. So the same outcomes in the same order always give the same run, races included.
"""

from __future__ import annotations

import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import Any, Never, TypeAlias

from attrs import Factory, define, field

from effectagent.kernel import is_failure, is_mistake, mistake

Fiber: TypeAlias = Generator[Any, Any, Any]

_FOREIGN = (
    "a workflow can wait only for steps, agents and effects. In place of asyncio's gather, "
    "wait_for, timeout and sleep, write gather, timeout and sleep from effectagent.kernel, and "
    "put any other await in a step"
)


class Cancelled(BaseException):
    """What a strand sees once a race or a failure beside it has made it needless."""


@define(eq=False)
class Wait:
    """Something that a strand yields, and is later woken from."""

    strand: Strand = field(init=False)

    @property
    def is_wanted(self) -> bool:
        return self.strand.waits is self


@define(eq=False)
class Join(Wait):
    """Branches that run together. The first error cancels the rest."""

    fibers: Sequence[Fiber]
    is_race: bool = False
    limit: int | None = None
    branches: dict[Strand, None] = Factory(dict)
    errors: list[BaseException] = Factory(list)
    # For its limit: the work that each branch has under way, and that which waits for a slot.
    busy: dict[Strand, set[Wait]] = Factory(dict)
    line: OrderedDict[Strand, list[Any]] = Factory(OrderedDict)


class Strand:
    def __init__(self, fiber: Fiber, join: Join | None = None) -> None:
        self.fiber, self.join, self.cancelled, self.shields = fiber, join, False, 0
        self.waits: Wait | None = None
        # Each join above it, from the outermost, with the branch that leads here.
        self.path: dict[Join, Strand] = {**join.strand.path, join: self} if join else {}


class Strands:
    def __init__(self, asked: Callable[[Any], None], dropped: Callable[[Any], None]) -> None:
        self._asked, self._dropped = asked, dropped
        self._ready: deque[tuple[Strand, BaseException | None]] = deque()
        self._alive: dict[Strand, None] = {}
        self._loop: Any = None
        with suppress(KeyError, RuntimeError):
            loop = sys.modules["asyncio"].get_running_loop()
            loop.set_task_factory(loop.get_task_factory())  # A loop for tests may not have them.
            self._loop = loop
        self.current: Strand | None = None  # Set only while the workflow's own code runs.
        self.end: BaseException | None = None  # A `StopIteration` holds the result.

    def wake(self, strand: Strand) -> None:
        """Start or resume a strand, and go on until all of them wait."""
        self._ready.append((strand, None))
        # A task or a timer that the workflow started would be out of our sight, and of the log's.
        if loop := self._loop:
            usual = loop.get_task_factory()
            loop.set_task_factory(_refuse_task)
            loop.call_at = refuse
        try:
            while self._ready:
                self._resume(*self._ready.popleft())
        finally:
            self.current = None
            if loop:
                loop.set_task_factory(usual)
                del loop.call_at

    def abandon(self) -> None:
        """Drop what is left, as a crash would. No finalizer runs, since a later run will go on."""
        while self._alive:
            self.current, _ = self._alive.popitem()
            with suppress(Exception):
                self.current.fiber.close()
        self.current = None

    def _resume(self, strand: Strand, error: BaseException | None) -> None:
        self.current, self._alive[strand], strand.waits = strand, None, None
        try:
            wait = next(strand.fiber) if error is None else strand.fiber.throw(error)
            while wait is None:
                wait = next(strand.fiber)
        except BaseException as end:
            self._exit(strand, end)
            return
        if not isinstance(wait, Wait):
            refuse()
        wait.strand, strand.waits = strand, wait
        if strand.cancelled and not strand.shields:
            self._ready.appendleft((strand, Cancelled()))
        elif isinstance(wait, Join):
            wait.branches = dict.fromkeys(Strand(fiber, wait) for fiber in wait.fibers)
            # Depth first, so that the branches of a `gather` ask for its slots in their order.
            self._ready.extendleft((branch, None) for branch in reversed(wait.branches))
        else:
            self._asked(wait)

    def _exit(self, strand: Strand, end: BaseException) -> None:
        del self._alive[strand]
        if not isinstance(end, Exception | Cancelled) or is_mistake(end):
            raise end  # Such as Ctrl-C, which stops the run and is no outcome of the program.
        if (join := strand.join) is None:
            self.end = end
            return
        del join.branches[strand]
        if not isinstance(end, StopIteration):
            join.errors.append(end)
            if len(join.errors) == 1:
                self._cancel(list(join.branches))
        if not join.branches:
            self._ready.append((join.strand, min(join.errors, key=_rank, default=None)))

    def _cancel(self, doomed: list[Strand]) -> None:
        while doomed:
            strand = doomed.pop()
            strand.cancelled = True
            if isinstance(wait := None if strand.shields else strand.waits, Join):
                doomed += wait.branches
            elif wait:
                strand.waits = None
                self._dropped(wait)
                self._ready.append((strand, Cancelled()))


def refuse(*args: object, **options: object) -> Never:
    raise mistake(TypeError(_FOREIGN))


def _refuse_task(loop: object, coroutine: Any, **options: object) -> Never:
    coroutine.close()
    refuse()


def _rank(error: BaseException) -> int:
    """A join raises its first failure, unless there is a bug, which must not vanish."""
    return 2 if isinstance(error, Cancelled) else is_failure(error)


class Slots:
    """Holds each `gather` to its limit. A branch that only waits for an answer takes no slot."""

    def __init__(self) -> None:
        self.new: list[Any] = []
        self._freed: list[Join] = []

    def admit(self) -> list[Any]:
        """Give the work that may start now. A branch that goes on comes before those in line."""
        starting, self.new = list(filter(self._enter, self.new)), []
        self._freed.sort(key=lambda join: len(join.strand.path))
        while self._freed:
            join = self._freed.pop()  # The innermost, whose work keeps its slots in those above.
            while join.line and len(join.busy) != join.limit:
                starting += filter(self._enter, join.line.popitem(last=False)[1])
        return starting

    def leave(self, work: Wait) -> None:
        for join, branch in work.strand.path.items():
            if work in join.busy.get(branch, ()):
                join.busy[branch].remove(work)
                if not join.busy[branch]:
                    del join.busy[branch]
                    self._freed.append(join)

    def _enter(self, work: Any) -> bool:
        if not work.is_wanted:
            return False
        limited = [each for each in work.strand.path.items() if each[0].limit]
        for join, branch in limited:
            if branch not in join.busy and len(join.busy) == join.limit:
                join.line.setdefault(branch, []).append(work)
                return False
        for join, branch in () if work.sort == "deadline" else limited:
            join.busy.setdefault(branch, set()).add(work)
        return True
