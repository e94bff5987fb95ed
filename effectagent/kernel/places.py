"""Naming work by its place in the program, since the order in which it starts may differ."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from attrs import frozen
from msgspec import Struct

from effectagent.kernel.effects import Do, Effect, T, Y, effect


class Under(Effect[Any, Any], Struct, frozen=True):
    """Runs `inner` with another counter of places, and with other handlers if it has some."""

    counter: Any
    inner: Any
    handlers: Any = None


COUNTER: Effect[Any] = Effect()
"""Gives the fiber's counter of places, or None outside any scope."""


@frozen
class Place:
    """Where a piece of work stands in a program. It is the same each time that the program runs.

    Attributes:
        scope: What the nearest `within` was given. In a tool, that is its `ToolContext`.
        path: Unique in that scope. "3" is the third piece of work. If that is a `gather`, "3.2.1"
            is the first piece in its second branch. An "x" marks a task that we did not start, as
            under `asyncio.gather`, whose number a second run may not repeat.
    """

    scope: Any
    path: str


class Counter:
    """Numbers work in order. It takes a number from the one above only when first asked.

    So a timeout or a retry that holds no placed work does not move the work after it.
    """

    __slots__ = ("_above", "_count", "_prefix", "scope")

    def __init__(self, scope: object, above: Counter | None = None, prefix: str = "") -> None:
        self.scope, self._above, self._prefix, self._count = scope, above, prefix, 0

    def take(self) -> str:
        self._count += 1
        return f"{self._start()}{self._count}"

    def _start(self) -> str:
        if above := self._above:
            start = above._start() if self._prefix else f"{above.take()}."
            self._above, self._prefix = None, start + self._prefix
        return self._prefix


def branches(above: Counter | None, count: int) -> list[Counter | None]:
    """A counter for each branch of a join."""
    if above is None:
        return [None] * count
    join = Counter(above.scope, above)
    return [Counter(above.scope, join, f"{number}.") for number in range(1, count + 1)]


@effect
def within(scope: object, inner: Effect[T, Y]) -> Effect[T, Y]:
    """Run `inner` with its places counted afresh, under `scope`. A scope of None has no places."""
    return Under(None if scope is None else Counter(scope), inner)


@effect
def placed(work: Callable[[Place | None], Effect[T, Y]]) -> Do[T, Y]:
    """Take the next place, and run the effect that `work` makes of it.

    What that effect does is numbered below the place, so skipping it moves nothing after it.
    Outside any scope the place is None.
    """
    if (above := (yield COUNTER)) is None or above.scope is None:
        return (yield from work(None))
    place = Place(above.scope, above.take())
    value: T = yield Under(Counter(place.scope, None, f"{place.path}."), work(place))
    return value


@effect
def outermost(inner: Effect[T, Y]) -> Effect[T, Y]:
    """How a runtime starts an effect. It is in no scope, but `at_top` can tell its parts apart."""
    return Under(Counter(None), inner)


@effect
def at_top(work: Callable[[str | None], Effect[T, Y]]) -> Do[T, Y]:
    """`placed`, for work in no scope and no run. Any other gets None for a path, and takes none."""
    if (above := (yield COUNTER)) is None or above.scope is not None:
        return (yield from work(None))
    return (yield from within(None, work(above.take())))
