"""Looking at a program call by call."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple

from returns.result import Result

from effectagent.backends.runtimes.simulation import Escape, Simulation
from effectagent.kernel import Call, Effect, Interpreter, Layer, fail, intercept, provided, succeed
from effectagent.kernel.effects import T, U, X, Y


class Expected(NamedTuple, Generic[U, X]):
    """A call that a `Stepper` waits on. Type checkers hold its outcome to the method's own."""

    call: Call
    answer: Callable[[U], None]
    fail: Callable[[X], None]


class Stepper(Generic[T, Y]):
    """Runs an effect up to a service call, and waits for your test to say what that call does.

    ```python
    from effectagent.kernel import service
    from effectagent.services import Tokens
    from effectagent.testing import Stepper

    stepper = Stepper(service(Tokens).estimate("rye").map(str))
    stepper.expect(Tokens.estimate).answer(1)
    assert stepper.result.unwrap() == "1"
    ```

    It stops at calls to the services in `at`. Without `at`, it stops at each call that nothing in
    `interpreter` provides for. It needs no event loop.
    """

    def __init__(
        self,
        effect: Effect[T, Y],
        interpreter: Interpreter | None = None,
        *,
        at: Callable[..., object] | tuple[Callable[..., object], ...] = (),
    ) -> None:
        services = at if isinstance(at, tuple) else (at,)

        def stopping(call: Call, proceed: Effect[Any, Any]) -> Any:
            unprovided = (yield from provided(call.service)) is None
            if call.service in services if services else unprovided:
                proceed = yield Escape((call, proceed))
            return (yield from proceed)

        self._result: Result[T, Y] | None = None
        stopped = (interpreter or Interpreter()).add(intercept(stopping))
        self._steps = Simulation(None).drive(effect, stopped)
        self._resume(None)

    @property
    def done(self) -> bool:
        """Whether the program has ended."""
        return self._result is not None

    @property
    def call(self) -> Call:
        """The call that the program is waiting on."""
        if self._result is not None:
            raise AssertionError(f"the program has ended, with {self._result!r}")
        return self._call

    @property
    def result(self) -> Result[T, Y]:
        """The program's outcome. Reading it before the end raises `AssertionError`."""
        if self._result is None:
            raise AssertionError(f"the program has not ended: it waits on {self._call!r}")
        return self._result

    def expect(self, method: Callable[..., Effect[U, X]]) -> Expected[U, X]:
        """Assert that the program waits on `method`.

        Call `answer(value)` or `fail(error)` on what it gives. Type checkers hold both to the
        method's own types.
        """
        if not self.call.matches(method):
            raise AssertionError(f"expected {method.__qualname__}, but it waits on {self.call!r}")
        return Expected(self.call, self.answer, self.fail)

    def answer(self, value: object = None) -> None:
        """Let the call give `value`, and run to the next stop."""
        self._resume(succeed(value))

    def fail(self, error: Exception) -> None:
        """Let the call fail with `error`, and run to the next stop."""
        self._resume(fail(error))

    def proceed(self) -> None:
        """Let the interpreter answer the call, and run to the next stop."""
        self._resume(self._proceed)

    def _resume(self, outcome: Effect[Any, Any] | None) -> None:
        if self.done:
            _ = self.call  # It raises.
        try:
            self._call: Call
            self._call, self._proceed = self._steps.send(outcome)
        except StopIteration as stop:
            self._result = stop.value


class Trace(list[Call]):
    """The calls of a run, in order. Add `trace.layer(...)` to an interpreter to fill it."""

    def layer(self, *services: Callable[..., object]) -> Layer:
        """Record calls to `services`, or to all of them."""

        def recording(call: Call, proceed: Effect[Any, Any]) -> Effect[Any, Any]:
            self.append(call)
            return proceed

        return intercept(recording, *services)

    @property
    def names(self) -> list[str]:
        """Each call as `Service.method`."""
        return [f"{call.service.__name__}.{call.method}" for call in self]

    def __str__(self) -> str:
        return "\n".join(f"{number:>4} {call!r:.200}" for number, call in enumerate(self, 1))
