"""Services: Protocols whose calls are data, and the three that every runtime provides."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator, Sequence
from types import SimpleNamespace
from typing import Any, Protocol, TypeAlias, cast

from effectagent.kernel.effects import Call, Effect, T

Fiber: TypeAlias = Generator[Any, Any, Any]
"""A running effect. It yields only what its runtime's own waits yield."""


_new = object.__new__


def service(protocol: Callable[..., T]) -> T:
    """A client for `protocol`: each method returns a `Call` for an interpreter to answer."""
    return cast("T", _client(protocol))


@functools.cache
def methods(protocol: Any) -> tuple[str, ...]:
    return tuple(n for n, _ in inspect.getmembers(protocol, inspect.isfunction) if n[0] != "_")


@functools.cache
def _client(protocol: Any) -> SimpleNamespace:
    return SimpleNamespace(**{name: _method(protocol, name) for name in methods(protocol)})


def _method(protocol: type, name: str) -> Callable[..., Call]:
    def method(*args: Any, **kwargs: Any) -> Call:
        call = _new(Call)  # The hottest line of the runtime, so it skips `__init__`.
        call._function, call._args, call._kwargs = method, args, kwargs
        return call

    method.__name__, method.__qualname__ = name, f"{protocol.__name__}.{name}"
    signature = inspect.signature(getattr(protocol, name).__get__(protocol))  # With no `self`.
    vars(method).update(service=protocol, __signature__=signature)
    return method


class Clock(Protocol):
    def now(self) -> Effect[float]:
        """Seconds since the epoch."""

    def sleep(self, seconds: float) -> Effect[None]:
        """Wait."""


class Entropy(Protocol):
    def random(self) -> Effect[float]:
        """A number in [0, 1)."""

    def token(self) -> Effect[str]:
        """Twelve random hex digits, for an id."""


class Scheduler(Protocol):
    """All that makes one runtime differ from another. Layers never wrap it."""

    def join(self, fibers: Sequence[Fiber]) -> Effect[None, Any]:
        """Run the fibers together. When one raises, cancel the rest, wait, and raise `worst`."""

    def shield(self, fiber: Fiber) -> Effect[Any, Any]:
        """Run the fiber to its end, even when cancelled."""

    def blocking(self, function: Callable[[], Any]) -> Effect[Any]:
        """Call a function that may block."""

    def sleep(self, seconds: float) -> Effect[None]:
        """Wait in the runtime's own time. Deadlines use it, so no `Clock` double can rush them."""

    def is_stray(self, error: BaseException) -> Effect[bool]:
        """Whether this is the cancellation of some other task, which merely passes through."""

    def checkpoint(self) -> Effect[None]:
        """Let siblings and cancellation in."""
