"""Services: Protocols whose calls are data, and the three that every runtime provides."""

import dis
import functools
import inspect
from collections.abc import Callable, Generator, Sequence
from types import SimpleNamespace
from typing import Any, Protocol, TypeAlias

from effectagent.kernel.effects import Call, Effect, T, succeed

Fiber: TypeAlias = Generator[Any, Any, Any]
"""A running effect. It yields only what its runtime's own waits yield."""


def service(protocol: Callable[..., T]) -> T:
    """A client for a service. Each of its methods gives an effect for an interpreter to answer.

    Inside a program, `now = yield from service(Clock).now()` asks whichever `Clock` is provided.
    """
    return _client(protocol)  # type: ignore[return-value]


@functools.cache
def methods(protocol: Any) -> tuple[str, ...]:
    return tuple(n for n, _ in inspect.getmembers(protocol, inspect.isfunction) if n[0] != "_")


@functools.cache
def has_default(method: Any) -> bool:
    """Whether a Protocol's method has a body: more than a docstring, `...` or a refusal to run."""
    steps = dis.get_instructions(inspect.unwrap(method))
    used = (step.argval for step in steps if step.opname.startswith(("LOAD_", "RETURN_CONST")))
    first = next((value for value in used if value is not None), None)
    abstract = first == "NotImplementedError" or hasattr(method, "__isabstractmethod__")
    return first is not None and not abstract


@functools.cache
def _client(protocol: Any) -> SimpleNamespace:
    return SimpleNamespace(**{name: _method(protocol, name) for name in methods(protocol)})


def _method(protocol: type, name: str) -> Callable[..., Call]:
    def method(*args: Any, **kwargs: Any) -> Call:
        return Call(method, args, kwargs)

    declared = getattr(protocol, name)
    method.__name__, method.__qualname__ = name, f"{protocol.__name__}.{name}"
    signature = inspect.signature(declared.__get__(protocol))  # With no `self`.
    vars(method).update(service=protocol, declared=declared, __signature__=signature)
    return method


class Clock(Protocol):
    """The time. Every runtime provides one, and `ManualClock` is a double for it.

    Laws:

    - Once `sleep(seconds)` has ended, `now` is at least that much later.
    - Under `run_pure` the time is virtual, so sleeping takes none.
    """

    def now(self) -> Effect[float]:
        """Give the seconds since the epoch."""

    def sleep(self, seconds: float) -> Effect[None]:
        """Wait for this many seconds."""


class Entropy(Protocol):
    """Randomness. Every runtime provides it.

    Laws:

    - Under `run_pure`, the same seed gives the same values.
    """

    def random(self) -> Effect[float]:
        """Give a number that is at least 0 and less than 1."""

    def token(self) -> Effect[str]:
        """Give twelve random hex digits, for an id."""


class Handle(Protocol):
    """A runtime's hold on a fiber that `Scheduler.spawn` has started."""

    def cancel(self) -> None:
        """Ask it to stop."""

    def wait(self) -> Effect[None]:
        """Wait until it has ended."""


class Scheduler(Protocol):
    """All that makes one runtime differ from another.

    Laws:

    - Only an `intercept` that names it wraps it. That is how a workflow orders its own branches.
    """

    def join(self, fibers: Sequence[Fiber]) -> Effect[None, Any]:
        """Run the fibers together. When one raises, cancel the rest, wait, and raise `worst`."""

    def gather(self, effects: Sequence[Effect[Any, Any]], limit: int) -> Effect[list[Any], Any]:
        """Run effects that have places, `limit` at a time. The default shares out a `join`."""
        from effectagent.kernel.combinators import pooled

        return pooled(effects, limit)

    def spawn(self, fiber: Fiber) -> Effect[Handle | None]:
        """Run the fiber beside all else, and cancel it and wait for it when the runtime closes.

        The fiber raises nothing but its cancellation. None says that this runtime cannot do so.
        """
        return succeed(None)

    def shield(self, fiber: Fiber) -> Effect[Any, Any]:
        """Run the fiber, which is a branch as in `join`, to its end, even when cancelled."""

    def blocking(self, function: Callable[[], Any]) -> Effect[Any]:
        """Call a function that may block."""

    def from_thread(self, fiber: Fiber) -> None:
        """Run the fiber to its end. A function under `blocking` calls this on the provider."""

    def sleep(self, seconds: float) -> Effect[None]:
        """Wait in the runtime's own time. Deadlines use it, so no `Clock` double can rush them."""

    def is_cancellation(self, error: BaseException) -> Effect[bool]:
        """Whether this cancels the running task. Another task's cancellation does not."""

    def lacks(self, error: BaseException) -> Effect[bool]:
        """Whether this error says that the work needs an event loop, which this runtime lacks."""
        return succeed(False)

    def checkpoint(self) -> Effect[None]:
        """Let siblings and cancellation in."""
