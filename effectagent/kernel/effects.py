"""Effects: inert descriptions of work.

Building an effect does nothing, running one twice does the work twice, and two effects built
from equal parts are equal. There are four kinds: a value, a failure, a program and a call.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Coroutine, Generator
from contextvars import ContextVar
from typing import Any, Generic, Never, ParamSpec, cast, overload

from msgspec import Struct
from typing_extensions import TypeAliasType, TypeVar

A = TypeVar("A", covariant=True)
E = TypeVar("E", covariant=True, bound=Exception, default=Never)
T = TypeVar("T")
U = TypeVar("U")
X = TypeVar("X", bound=Exception)
Y = TypeVar("Y", bound=Exception, default=Never)
P = ParamSpec("P")


CALLER: ContextVar[Any] = ContextVar("caller", default=None)
"""The `Caller` of the code that is running, if a program has called it."""


class Effect(Generic[A, E]):
    """A description of work that gives an `A` or fails with an `E`.

    Making an effect does nothing. Run it with `yield from` inside a program, or hand it to `run`,
    `run_sync` or `run_pure`. Running it twice does the work twice.

    ```python
    from effectagent import run_pure
    from effectagent.kernel import Do, effect, sleep


    @effect
    def bake(minutes: int) -> Do[str]:
        yield from sleep(minutes * 60)
        return "baked"


    assert run_pure(bake(40).map(str.upper)).unwrap() == "BAKED"
    ```
    """

    __slots__ = ()

    # A bare `yield` does the same but for the value's type, at less cost. A step's path uses that.
    def __iter__(self) -> Generator[Effect[Any, E], Any, A]:
        return (yield self)  # type: ignore[no-any-return]

    def __await__(self) -> Generator[Effect[Any, E], Any, A]:
        """Let an `async def` program run effects. Checkers cannot follow `E` through `await`."""
        try:
            yield _PROBE  # A fiber answers an effect. asyncio and trio throw it back.
        except (RuntimeError, TypeError):
            pass
        else:
            return (yield self)  # type: ignore[no-any-return]
        caller = CALLER.get()
        return (yield from caller.in_task(self) if caller else self._alone())

    def _alone(self) -> Generator[Any, Any, A]:
        raise RuntimeError(f"{self!r:.80} needs an interpreter: give it to `run` or to a runtime")

    def __bool__(self) -> Never:
        raise TypeError(f"{self!r} has not run: did you forget `yield from`?")

    def map(self, function: Callable[[A], U]) -> Effect[U, E]:
        """An effect that gives what `function` makes of this one's value."""
        return Program(_map, (self, function), {})

    def bind(self, function: Callable[[A], Effect[U, Y]]) -> Effect[U, E | Y]:
        """An effect that goes on with the effect which `function` makes of this one's value."""
        return Program(_bind, (self, function), {})

    def alt(self, function: Callable[[E], X]) -> Effect[A, X]:
        """An effect that fails with what `function` makes of this one's error."""
        return Program(_alt, (self, function), {})

    def lash(self, function: Callable[[E], Effect[U, Y]]) -> Effect[A | U, Y]:
        """An effect that recovers from an error, with the effect which `function` makes of it."""
        return Program(_lash, (self, function), {})


Do = TypeAliasType("Do", Generator[Effect[Any, E], Any, A], type_params=(A, E))
"""The return type of a generator program that gives an `A` or fails with an `E`."""


def is_failure(error: BaseException) -> bool:
    """Whether an error is a typed failure, and not a bug.

    It is one if a program gave it to `fail`, or if it is a `RunError` or a `ToolError`.
    """
    return "_is_failure" in vars(error) or hasattr(type(error), "_is_failure")


# A step makes dozens of effects. msgspec builds a value in a fifth of the time that attrs takes.
class Succeed(Effect[A], Struct, frozen=True):
    value: A


_PROBE = Succeed(None)


class Fail(Effect[Never, E], Struct, frozen=True):
    error: E


class _Application(Effect[A, E], Struct, frozen=True, eq=False):
    """A function with arguments. They are matched to names only to compare or print them."""

    _function: Any
    _args: tuple[Any, ...]
    _kwargs: dict[str, Any]

    @property
    def arguments(self) -> dict[str, Any]:
        """Every argument by name, defaults included."""
        bound = _signature(self._function).bind(*self._args, **self._kwargs)
        bound.apply_defaults()
        return bound.arguments

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Application):
            return NotImplemented
        return self._function == other._function and self.arguments == other.arguments

    def __hash__(self) -> int:
        return hash(self._function)

    def __repr__(self) -> str:
        shown = ", ".join(f"{k}={v!r}" for k, v in self.arguments.items() if k != "self")
        return f"{getattr(self._function, '__qualname__', self._function)}({shown})"


def _signature(function: Any) -> inspect.Signature:
    return getattr(function, "__signature__", None) or inspect.signature(function)


class Program(_Application[A, E], frozen=True):
    """A function and its arguments. Each run calls it afresh."""


class Call(_Application[Any, Any], frozen=True):
    """One call of a service's method, as data. Interceptors, `Stepper` and `Trace` see these."""

    @property
    def service(self) -> type:
        """The Protocol that is called."""
        return cast("type", self._function.service)

    @property
    def method(self) -> str:
        """The name of the method."""
        return cast("str", self._function.__name__)

    def matches(self, method: Callable[..., Effect[Any, Any]]) -> bool:
        """Whether this is a call of `method`, as in `call.matches(Tools.run)`."""
        return self._function.declared is method

    def replace(self, **changes: Any) -> Call:
        """The same call with some arguments changed. Running it passes every layer again."""
        bound = _signature(self._function).bind(*self._args, **self._kwargs)
        if unknown := changes.keys() - bound.signature.parameters.keys():
            raise TypeError(f"{self._function.__qualname__} takes no {', '.join(sorted(unknown))}")
        bound.arguments.update(changes)
        return Call(self._function, bound.args, bound.kwargs)


@overload
def effect(function: Callable[P, Do[T, Y]]) -> Callable[P, Effect[T, Y]]: ...  # type: ignore[overload-overlap]
@overload
def effect(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Effect[T]]: ...
@overload
def effect(function: Callable[P, Effect[T, Y]]) -> Callable[P, Effect[T, Y]]: ...  # type: ignore[overload-overlap]
@overload
def effect(function: Callable[P, T]) -> Callable[P, Effect[T]]: ...
def effect(function: Callable[P, Any]) -> Callable[P, Effect[Any, Any]]:
    """Make a function describe its work as an `Effect`, and not do it.

    Use it as a decorator on a generator, an `async def` or a plain function. A function that is
    decorated so is called a program.
    """
    return functools.update_wrapper(described(function), function)


def described(function: Callable[..., Any]) -> Callable[..., Effect[Any, Any]]:
    """`effect`, for a function that nobody will look at, so that it need not keep its name."""

    def describe(*args: Any, **kwargs: Any) -> Effect[Any, Any]:
        return Program(function, args, kwargs)

    vars(describe)["__wrapped__"] = function
    return describe


def succeed(value: T) -> Effect[T]:
    """An effect that gives `value`."""
    return Succeed(value)


def fail(error: X) -> Effect[Never, X]:
    """An effect that fails with `error`."""
    return Fail(error)


def finish(returned: Any) -> Effect[Any, Any]:
    """Run what a function of any kind has returned: a generator, coroutine, effect or value."""
    return Program(_same, (returned,), {})


def _same(value: T) -> T:
    return value


def _map(inner: Effect[Any, Any], function: Callable[[Any], Any]) -> Do[Any, Any]:
    return function((yield inner))


def _bind(inner: Effect[Any, Any], function: Callable[[Any], Any]) -> Do[Any, Any]:
    return (yield function((yield inner)))


def _lash(inner: Effect[Any, Any], function: Callable[[Any], Any]) -> Do[Any, Any]:
    try:
        return (yield inner)
    except Exception as raised:
        if not is_failure(raised):
            raise
        error = raised.with_traceback(None)
    return (yield function(error))


def _alt(inner: Effect[Any, Any], function: Callable[[Any], Any]) -> Effect[Any, Any]:
    return inner.lash(lambda error: Fail(function(error)))


_DESCRIBE = effect(_map).__code__


def is_effect_function(function: object) -> bool:
    """Whether `effect` made this function or method."""
    return getattr(function, "__code__", None) is _DESCRIBE


Raised = TypeVar("Raised", bound=BaseException)


# Mistakes in how a program is put together must reach the programmer. What a tool raises becomes a
# result, but a model cannot mend a missing service, so such errors carry a mark that lets them by.


class MissingService(LookupError):
    """The interpreter lacks a service that something needs."""

    _is_mistake = True


def mistake(error: Raised) -> Raised:
    """Mark an error of any class as the programmer's to hear of."""
    vars(error)["_is_mistake"] = True
    return error


def is_mistake(error: BaseException) -> bool:
    """Whether an error must reach the programmer, and so never becomes a tool's result."""
    if isinstance(error, BaseExceptionGroup) and any(map(is_mistake, error.exceptions)):
        return True
    # Not `hasattr` of the error itself, whose `__getattr__` may give anything, or raise.
    return "_is_mistake" in vars(error) or hasattr(type(error), "_is_mistake")
