"""The fiber: runs one effect with no I/O, clock or event loop of its own.

Frames live on a list, so depth costs no Python stack. Whatever a frame yields that is not an
effect belongs to the runtime (a future, a trap, a simulated wait) and passes through untouched.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import CoroutineType, GeneratorType, TracebackType, coroutine
from typing import Any, TypeAlias

from attrs import frozen

from effectagent.kernel.calls import Fiber, Scheduler, service
from effectagent.kernel.effects import (
    Call,
    Do,
    Effect,
    Fail,
    Failed,
    Program,
    Succeed,
    Wrapper,
    undecorated,
)

Handler: TypeAlias = Callable[..., Any]

Interceptor: TypeAlias = Callable[[Call, Effect[Any, Any]], Any]
"""Takes a call and the effect that would answer it. Any kind of function that `effect` takes."""


class MissingService(LookupError):
    """The interpreter lacks a service that something needs."""


@frozen
class Intercept:
    """A layer that wraps calls to `services`, or to all of them if none is named."""

    interceptor: Interceptor
    services: tuple[Any, ...] = ()


class Handlers(dict[Any, Handler]):
    """An open interpreter: the handler of each service method, linked at its first call."""

    __slots__ = ("fuel", "intercepts", "outer", "provided")

    def __init__(
        self,
        provided: Mapping[Any, Any],
        intercepts: Sequence[Intercept] = (),
        outer: Handlers | None = None,
        *,
        fuel: int,
    ) -> None:
        self.provided, self.intercepts, self.outer = provided, intercepts, outer
        self.fuel = fuel  # Calls between checkpoints.

    def provider(self, protocol: object) -> Any:
        """The implementation in force, or None."""
        if protocol in self.provided or self.outer is None:
            return self.provided.get(protocol)
        return self.outer.provider(protocol)

    def __missing__(self, method: Any) -> Handler:
        protocol, name = method.service, method.__name__
        intercepts, outer = list(self.intercepts), self.outer
        if protocol in self.provided:
            handler: Handler = undecorated(getattr(self.provided[protocol], name))
            while outer is not None:  # The outer interceptors wrap this provider too.
                intercepts[:0], outer = outer.intercepts, outer.outer
        else:
            handler = partial(_unprovided, protocol, name) if outer is None else outer[method]
        for layer in intercepts:
            if protocol in layer.services or not (layer.services or protocol is Scheduler):
                handler = _wrap(undecorated(layer.interceptor), method, handler)
        self[method] = handler
        return handler


def _unprovided(protocol: type, name: str, /, *_: object, **__: object) -> None:
    raise MissingService(
        f"nothing provides {protocol.__name__}, for its {name}(): pass an interpreter that does"
    )


def _wrap(interceptor: Interceptor, method: Any, inner: Handler) -> Handler:
    def handler(*args: Any, **kwargs: Any) -> Any:
        return interceptor(Call(method, args, kwargs), Program(inner, args, kwargs))

    return handler


HANDLERS: Effect[Handlers] = Effect()
"""Gives the handlers in force, with which to start other fibers."""

_FRAMES = frozenset({GeneratorType, CoroutineType})
_EFFECTS = frozenset({Call, Program, Wrapper, Succeed, Fail, Effect})
_WORK = _FRAMES | _EFFECTS  # Anything else that a function returns is its value.


def fiber(root: Effect[Any, Any], handlers: Handlers, *, branch: bool = False) -> Fiber:
    """A `branch` yields None before its first coroutine, since only then does it need a task."""
    stack: list[Any] = []
    top: Any = iter(root)
    value: Any = None
    error: BaseException | None = None
    fuel = handlers.fuel
    while True:
        try:
            if error is None:
                value = top.send(value)
            else:
                try:
                    value = top.throw(error)
                finally:
                    error = None  # Its traceback holds this frame, which would make a cycle.
        except StopIteration as stop:
            if not stack:
                return stop.value
            top, value = stack.pop(), stop.value
            continue
        except BaseException as raised:
            if not stack:
                raise
            top, error = stack.pop(), raised
            continue
        try:
            if type(value) is Call and fuel > 1 and not value._kwargs:  # By far the commonest.
                fuel -= 1
                value = handlers[value._function](*value._args)
            elif type(value) not in _EFFECTS:
                value = yield value
                continue
            while (kind := type(value)) in _WORK:
                if kind in _FRAMES:
                    stack.append(top)
                    top, value = value, None
                    if branch and kind is CoroutineType:
                        branch = False
                        yield None
                    break
                if kind is Succeed:
                    value = value.value
                    break
                if kind is Program or kind is Wrapper:
                    value = value._function(*value._args, **value._kwargs)
                elif kind is Call:
                    handler = handlers[value._function]
                    if (fuel := fuel - 1) <= 0 and value._function.service is not Scheduler:
                        fuel, handler = handlers.fuel, partial(_after_checkpoint, handler)
                    value = handler(*value._args, **value._kwargs)
                elif kind is Fail:
                    raise Failed(value.error)
                else:
                    value = handlers
        except GeneratorExit:
            for frame in (top, *reversed(stack)):
                with suppress(RuntimeError):  # It yielded again, with nobody left to answer.
                    frame.close()
            raise
        except BaseException as raised:
            error = raised


def _after_checkpoint(handler: Handler, /, *args: Any, **kwargs: Any) -> Do[Any, Any]:
    yield service(Scheduler).checkpoint()
    return (yield Program(handler, args, kwargs))


@coroutine
def relayed(running: Fiber, through: Callable[[Callable[[Any], Any], Any], Any]) -> Fiber:
    """Await a fiber, resuming it each time by `through(resume, value)`."""
    resume: Callable[[Any], Any] = running.send
    value = None
    while True:
        try:
            wait = through(resume, value)
        except StopIteration as stop:
            return stop.value
        try:
            resume, value = running.send, (yield wait)
        except BaseException as error:
            resume, value = running.throw, error


def worst(errors: Sequence[BaseException]) -> BaseException:
    """What a join raises: the first error, unless a later one is a bug, which must not vanish."""
    return next((error for error in errors if not isinstance(error, Failed)), errors[0])


def trim(traceback: TracebackType | None) -> TracebackType | None:
    """Drop the kernel's frames, which leaves the logical chain of the user's programs."""
    kept: list[TracebackType] = []
    while traceback is not None:
        if traceback.tb_frame.f_globals.get("__package__") != __package__:
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
