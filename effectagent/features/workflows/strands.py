"""The branches of a workflow, run in an order that only the order of their results decides.

Nothing here waits. A strand runs until it asks for work, and goes on when `wake` says that it
is done. So the same outcomes in the same order always give the same run, races included.
"""

from __future__ import annotations

import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from typing import Any, Never, TypeAlias

from attrs import Factory, define

from effectagent.kernel import is_failure, is_mistake, mistake

Fiber: TypeAlias = Generator[Any, Any, Any]

FOREIGN = (
    "a workflow can wait only for steps, agents and effects. In place of asyncio's gather, "
    "wait_for, timeout and sleep, write gather, timeout and sleep from effectagent.kernel, and "
    "put any other await in a step"
)


class Cancelled(BaseException):
    """What a strand sees once a race or a failure beside it has made it needless."""


class Wait:
    """Something that a strand yields, and that its driver later wakes it from."""

    strand: Strand

    @property
    def takes_slot(self) -> bool:
        return True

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
    holders: dict[Strand, int] = Factory(dict)  # Those with a slot, and their work under way.
    line: OrderedDict[Strand, list[Wait]] = Factory(OrderedDict)  # Those that wait for one.


@define(eq=False)
class Strand:
    fiber: Fiber
    join: Join | None = None  # The one that it is a branch of.
    cancelled: bool = False
    shields: int = 0
    waits: Wait | None = None

    def lineage(self) -> Iterator[tuple[Strand, Join]]:
        """This strand and those above it, each with the join that it is a branch of."""
        strand = self
        while join := strand.join:
            yield strand, join
            strand = join.strand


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

    def start(self, fiber: Fiber) -> None:
        self._add(Strand(fiber))
        self._run()

    def wake(self, wait: Wait) -> None:
        wait.strand.waits = None
        self._ready.append((wait.strand, None))
        self._run()

    def shield(self, fiber: Fiber) -> Fiber:
        strand = self.current
        assert strand
        strand.shields += 1
        try:
            return (yield from fiber)
        finally:
            strand.shields -= 1

    def abandon(self) -> None:
        """Drop what is left, as a crash would. No finalizer runs, since a later run will go on."""
        while self._alive:
            self.current, _ = self._alive.popitem()
            with suppress(Exception):
                self.current.fiber.close()
        self.current = None

    def _add(self, strand: Strand) -> None:
        self._alive[strand] = None
        self._ready.append((strand, None))

    def _run(self) -> None:
        # A task or a timer that the workflow started would be out of our sight, and of the log's.
        if loop := self._loop:
            usual = loop.get_task_factory()
            loop.set_task_factory(_refuse_task)
            loop.call_at = _refuse
        try:
            while self._ready:
                self._resume(*self._ready.popleft())
        finally:
            self.current = None
            if loop:
                loop.set_task_factory(usual)
                vars(loop).pop("call_at", None)

    def _resume(self, strand: Strand, error: BaseException | None) -> None:
        self.current = strand
        try:
            wait = next(strand.fiber) if error is None else strand.fiber.throw(error)
            while wait is None:
                wait = next(strand.fiber)
        except BaseException as end:
            self._exit(strand, end)
        else:
            self._park(strand, wait)

    def _park(self, strand: Strand, wait: object) -> None:
        if not isinstance(wait, Wait):
            raise mistake(TypeError(FOREIGN))
        if strand.cancelled and not strand.shields:
            self._ready.append((strand, Cancelled()))
            return
        wait.strand, strand.waits = strand, wait
        if isinstance(wait, Join):
            wait.branches = dict.fromkeys(Strand(fiber, wait) for fiber in wait.fibers)
            for branch in wait.branches:
                self._add(branch)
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
            join.strand.waits = None
            self._ready.append((join.strand, min(join.errors, key=_rank, default=None)))

    def _cancel(self, doomed: list[Strand]) -> None:
        while doomed:
            strand = doomed.pop()
            strand.cancelled = True
            if strand.shields or (wait := strand.waits) is None:
                continue
            if isinstance(wait, Join):
                doomed += wait.branches
            else:
                strand.waits = None
                self._dropped(wait)
                self._ready.append((strand, Cancelled()))


def _refuse_task(loop: object, coroutine: Any, **options: object) -> Never:
    coroutine.close()
    _refuse()


def _refuse(*args: object, **options: object) -> Never:
    raise mistake(TypeError(FOREIGN))


def _rank(error: BaseException) -> int:
    """A join raises its first failure, unless there is a bug, which must not vanish."""
    return 2 if isinstance(error, Cancelled) else is_failure(error)


class Slots:
    """Holds each `gather` to its limit. A branch that only waits for an answer takes no slot."""

    def __init__(self) -> None:
        self._idle: list[tuple[Strand, Join]] = []  # Holders that may have nothing under way.

    def admit(self, new: deque[Any]) -> list[Any]:
        """Give the work that may start now. The rest waits in line, until a slot is free."""
        starting = []
        while new or self._idle:
            while new:
                if (wait := new.popleft()).is_wanted and self._enter(wait):
                    starting.append(wait)
            idle, self._idle = self._idle, []
            for branch, join in idle:
                if join.holders.get(branch) == 0:
                    del join.holders[branch]
                if join.line and len(join.holders) != join.limit:
                    heir, waits = join.line.popitem(last=False)
                    self._count(heir, join, 0)
                    new += waits
        return starting

    def leave(self, wait: Wait) -> None:
        for branch, join in _limited(wait):
            self._count(branch, join, -wait.takes_slot)

    def _enter(self, wait: Wait) -> bool:
        for branch, join in _limited(wait):
            if branch not in join.holders and len(join.holders) == join.limit:
                join.line.setdefault(branch, []).append(wait)
                return False
            self._count(branch, join, 0)
        for branch, join in _limited(wait):
            self._count(branch, join, wait.takes_slot)
        return True

    def _count(self, branch: Strand, join: Join, more: int) -> None:
        join.holders[branch] = join.holders.get(branch, 0) + more
        self._idle.append((branch, join))


def _limited(wait: Wait) -> list[tuple[Strand, Join]]:
    return [each for each in wait.strand.lineage() if each[1].limit][::-1]
