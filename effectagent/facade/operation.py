"""The one form of everything that an agent can be asked to do."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, cast

from returns.result import Failure, Result

from effectagent.kernel import Effect, Interpreter, attempt, finish
from effectagent.kernel.effects import CALLER, A, E, Program, T, Y
from effectagent.presets.family import Family


class Operation(Program[A, E], frozen=True):
    """Something to do with a session, such as `agent.resume(session)`. Making one does nothing.

    | Written as | It gives |
    |---|---|
    | `await operation` | The value. A failure is raised. |
    | `await operation.run(interpreter)` | A `Result`. |
    | `operation.run_sync(interpreter)` | A `Result`, in code with no event loop. |
    | `await runtime.run(operation)` | A `Result`, on a runtime that is already open. |
    | `yield from operation` | The value, as an effect inside a program. |

    Inside a program, such as a tool, an operation that is given no interpreter uses that program's.
    Anywhere else it uses `agent.interpreter`.
    """

    _default: Callable[[], Interpreter]
    _is_run: bool = False  # Only `ask` and `resume` give one that `Runtime.start` can take.

    @classmethod
    def of(
        cls, work: Effect[T, Y], default: Callable[[], Interpreter], *, is_run: bool = False
    ) -> Operation[T, Y]:
        """Make one of any effect. `default` gives the interpreter to use where none is given."""
        return Operation(finish, (work,), {}, default, is_run)

    async def run(self, interpreter: Interpreter | None = None) -> Result[A, E]:
        """Open the interpreter, do the work, and close it again."""
        from effectagent.backends.runtimes import live

        if interpreter is None and CALLER.get():
            return await attempt(self)
        return await live.run(self, interpreter or self._default())

    def run_sync(self, interpreter: Interpreter | None = None) -> Result[A, E]:
        """Do as `run` does, from code that has no event loop."""
        from effectagent.backends.runtimes import IS_SIMULATED, live

        if interpreter is None and (caller := CALLER.get()) and caller.is_thread:
            return cast("Result[A, E]", caller.in_thread(attempt(self)))
        if interpreter is None and IS_SIMULATED.get():  # A test would reach the real model.
            raise RuntimeError("run_sync cannot wait inside a program: use `await` or `yield from`")
        return live.run_sync(self, interpreter or self._default())

    def _alone(self) -> Generator[Any, Any, A]:
        result = yield from self.run().__await__()
        if isinstance(result, Failure):
            raise result.failure()
        return result.unwrap()

    def __repr__(self) -> str:
        return "an agent's operation"


class Operations:
    """The base of each group of `Agent`'s methods. It says what they may use of the agent."""

    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def interpreter(self) -> Interpreter: ...
        @property
        def _family(self) -> Family: ...

    def _operation(self, work: Effect[T, Y], *, is_run: bool = False) -> Operation[T, Y]:
        return Operation.of(work, lambda: self.interpreter, is_run=is_run)
