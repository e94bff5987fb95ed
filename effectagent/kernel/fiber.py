"""The fiber: runs one effect with no I/O, clock or event loop of its own.

Frames live on a list, so depth costs no Python stack. Whatever a frame yields that is not an
effect belongs to the runtime (a future, a trap, a simulated wait) and passes through untouched.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import CoroutineType, GeneratorType, TracebackType
from typing import Any, TypeAlias

from attrs import frozen

from effectagent.kernel.calls import Fiber, Scheduler, service
from effectagent.kernel.effects import Call, Do, Effect, Fail, Failed, Program, Succeed

Handler: TypeAlias = Callable[[Call], Any]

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

    def __init__(
        self, provided: Mapping[Any, Any], intercepts: Sequence[Intercept] = (), *, fuel: int
    ) -> None:
        self.provided, self.intercepts = provided, intercepts
        self.fuel = fuel  # Calls between checkpoints.

    def __missing__(self, method: Any) -> Handler:
        protocol = method.service
        handler: Handler = _unprovided
        if protocol in self.provided:
            handler = _dispatch(getattr(self.provided[protocol], method.__name__))
        for layer in self.intercepts:
            if protocol in layer.services or not (layer.services or protocol is Scheduler):
                handler = _wrap(layer.interceptor, handler)
        self[method] = handler
        return handler


def _unprovided(call: Call) -> None:
    raise MissingService(f"nothing provides {call.service.__name__}, for its {call.method}()")


def _dispatch(function: Callable[..., Any]) -> Handler:
    return lambda call: function(*call.args, **call.kwargs)


def _wrap(interceptor: Interceptor, inner: Handler) -> Handler:
    return lambda call: interceptor(call, Program(inner, (call,), {}))


_EFFECT: Any = Effect  # So that checkers do not narrow the one variable that holds every kind.

HANDLERS: Effect[Handlers] = Effect()
"""Gives the handlers in force, with which to start other fibers."""


def fiber(root: Effect[Any, Any], handlers: Handlers) -> Fiber:
    stack: list[Any] = []
    top: Any = iter(root)
    value: Any = None
    error: BaseException | None = None
    fuel = handlers.fuel
    while True:
        try:
            op = top.send(value) if error is None else top.throw(error)
        except StopIteration as stop:
            if not stack:
                return stop.value
            top, value, error = stack.pop(), stop.value, None
            continue
        except BaseException as raised:
            if not stack:
                raise
            top, error = stack.pop(), raised
            continue
        value = error = None
        try:
            if not isinstance(op, _EFFECT):
                value = yield op
                continue
            while True:
                kind = type(op)
                if kind is Call:
                    fuel -= 1
                    if fuel > 0 or op.function.service is Scheduler:
                        op = handlers[op.function](op)
                    else:
                        fuel, op = handlers.fuel, _after_checkpoint(op, handlers)
                elif kind is Program:
                    op = op.function(*op.args, **op.kwargs)
                else:
                    break
            if kind is GeneratorType or kind is CoroutineType:
                stack.append(top)
                top = op
            elif kind is Succeed:
                value = op.value
            elif kind is Fail:
                error = Failed(op.error)
            else:
                value = handlers if op is HANDLERS else op
        except GeneratorExit:
            for frame in (top, *reversed(stack)):
                with suppress(RuntimeError):  # It yielded again, with nobody left to answer.
                    frame.close()
            raise
        except BaseException as raised:
            error = raised


def _after_checkpoint(call: Call, handlers: Handlers) -> Do[Any, Any]:
    yield service(Scheduler).checkpoint()
    return (yield Program(handlers[call.function], (call,), {}))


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
