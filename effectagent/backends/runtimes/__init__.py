"""What runs effects, live or simulated, and the `Result` that a run gives."""

from contextvars import ContextVar
from typing import Any, Never

from returns.primitives.exceptions import UnwrapFailedError
from returns.result import Failure, Result

from effectagent.kernel.effects import T, Y

IS_SIMULATED = ContextVar("is_simulated", default=False)


class _Failure(Failure[Any]):  # type: ignore[misc]
    """A `Failure` in every other way. That of `returns` raises an error with no message."""

    __slots__ = ()
    __hash__ = Failure.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Failure) and bool(self.failure() == other.failure())

    def unwrap(self) -> Never:
        error, raised = self.failure(), UnwrapFailedError(self)
        raised.args = (f"{type(error).__name__}: {error}",)
        raise raised from (error if isinstance(error, Exception) else None)


def explained(result: Result[T, Y]) -> Result[T, Y]:
    return _Failure(result.failure()) if isinstance(result, Failure) else result
