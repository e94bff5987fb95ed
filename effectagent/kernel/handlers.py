"""An open interpreter: what answers each method of each service.

A method is linked once, at its first call. Its handler is the provider's method, or else the
Protocol's default, inside every layer that wraps that method. The service's other methods do not
pass through those layers at all.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from types import GeneratorType, MethodType
from typing import Any, TypeAlias

from attrs import frozen

from effectagent.kernel.calls import Scheduler, service
from effectagent.kernel.effects import (
    Call,
    Do,
    Effect,
    MissingService,
    Program,
    described,
    finish,
    is_effect_function,
    mistake,
)

MAX_NESTING = 10_000

Handler: TypeAlias = Callable[..., Any]

Interceptor: TypeAlias = Callable[[Call, Effect[Any, Any]], Any]
"""Takes a call and the effect that would answer it. Any kind of function that `effect` takes."""


@frozen
class Intercept:
    """A layer that wraps calls to `services`, or to all of them if none is named."""

    interceptor: Interceptor
    services: tuple[Any, ...] = ()

    def covers(self, protocol: type) -> bool:
        return protocol in self.services if self.services else protocol is not Scheduler


@frozen
class Hook:
    """A layer that wraps one method. A `guard` stands inside all others, next to the provider."""

    method: Any
    function: Callable[..., Any]
    guard: bool = False
    screens: bool = False  # It keeps something from other layers, so without them it is left out.


class Handlers:
    """Maps the methods of services' clients to their handlers."""

    def __init__(
        self,
        provided: Mapping[Any, Any],
        wrappers: Sequence[Intercept | Hook] = (),
        *,
        fuel: int,
        thread: Callable[[], int],
    ) -> None:
        self.provided = provided
        self.wrappers = wrappers  # The guards first, since they stand innermost.
        self.fuel = fuel  # Calls between checkpoints.
        self.thread = thread  # Tells which thread is running.
        self.linked: dict[Any, Handler] = {}
        self._outer: Handlers | None = None  # One with the same wrappers, whose links still hold.
        self._last: tuple[list[int], Handlers] | None = None  # The next run most likely repeats it.

    def under(self, provided: Mapping[Any, Any], wrappers: Sequence[Intercept | Hook]) -> Handlers:
        """These handlers with more providers, and with more wrappers around ours."""
        key = [*map(id, (*provided, *provided.values(), *wrappers))]
        if self._last and self._last[0] == key:
            return self._last[1]
        layers = sorted([*self.wrappers, *wrappers], key=_is_layer) if wrappers else self.wrappers
        merged = {**self.provided, **provided}
        handlers = Handlers(merged, layers, fuel=self.fuel, thread=self.thread)
        if not wrappers:  # As when a run starts, which only brings its agent's tools.
            handlers._outer, self._last = self, (key, handlers)
        return handlers

    def provider(self, protocol: object) -> Any:
        """The implementation in force, or None."""
        return self.provided.get(protocol)

    def of(self, method: Any) -> Handler:
        if (handler := self.linked.get(method)) is None:
            outer, protocol = self._outer, method.service
            is_same = outer and self.provided.get(protocol) is outer.provided.get(protocol)
            handler = (
                outer.of(method) if outer and is_same else self.link(method, len(self.wrappers))
            )
            self.linked[method] = handler
        return handler

    def link(self, method: Any, depth: int) -> Handler:
        """The handler of `method` inside the first `depth` wrappers."""
        protocol, declared, handler = method.service, method.declared, self._provided(method)
        wrapping = [
            (index, layer)
            for index, layer in enumerate(self.wrappers)
            if (layer.method is declared if isinstance(layer, Hook) else layer.covers(protocol))
        ]
        # `Store` is also the `Memory`. A hook on a method that they share must run only once.
        forwards = wrapping and getattr(handler, "declared", None) is declared
        for index, layer in wrapping:
            if index >= depth:
                break
            if isinstance(layer, Intercept):
                handler = _intercepted(layer.interceptor, method, handler)
            elif not (forwards or (layer.screens and not _is_layer(wrapping[-1][1]))):
                handler = partial(layer.function, _inner_of(protocol)(self, index))
                if not layer.guard:
                    handler = partial(_layered, method, handler)
        return handler

    def _provided(self, method: Any) -> Handler:
        protocol, name = method.service, method.__name__
        if protocol not in self.provided:
            return partial(_unprovided, protocol, name)
        own: Any = getattr(self.provided[protocol], name, None)
        own = MethodType(method.declared, service(protocol)) if own is None else own
        if not is_effect_function(own):
            return own  # type: ignore[no-any-return]
        inner: Handler = own.__wrapped__  # The fiber would only make the call that it describes.
        return MethodType(inner, own.__self__) if isinstance(own, MethodType) else inner


def _is_layer(wrapper: Intercept | Hook) -> bool:
    return not (isinstance(wrapper, Hook) and wrapper.guard)


class _Inner:
    """What a hook is given: the service as the layers inside that hook make it."""

    def __init__(self, handlers: Handlers, depth: int) -> None:
        self._handlers, self._depth = handlers, depth

    def _link(self, method: Any) -> Handler:
        return described(self._handlers.link(method, self._depth))


@cache
def _inner_of(protocol: type) -> type[_Inner]:
    """A class with the service's methods, each of which is linked at its first use."""
    members = {
        name: cached_property(partial(_Inner._link, method=method))
        for name, method in vars(service(protocol)).items()
    }
    return type(protocol.__name__, (_Inner,), members)


def _intercepted(interceptor: Interceptor, method: Any, inner: Handler) -> Handler:
    def handler(*args: Any, **kwargs: Any) -> Any:
        return _layered(
            method, interceptor, Call(method, args, kwargs), Program(inner, args, kwargs)
        )

    return handler


def _layered(method: Any, function: Handler, /, *args: Any, **kwargs: Any) -> Do[Any, Any]:
    """A layer's turn at a call. It always takes a frame, so that `check_depth` can count them."""
    outcome = function(*args, **kwargs)
    if type(outcome) is GeneratorType:
        return (yield from outcome)
    return (yield finish(outcome))


def frame_of(entry: Any) -> Any:
    return entry[0] if type(entry) is tuple else entry


def check_depth(stack: Sequence[Any]) -> None:
    """Stop a layer that keeps making the call that it wraps."""
    if len(stack) <= MAX_NESTING:
        return
    turns = [f for f in map(frame_of, stack) if getattr(f, "gi_code", None) is _layered.__code__]
    if len(turns) > MAX_NESTING:
        name = turns[-1].gi_frame.f_locals["method"].__qualname__
        problem = (
            f"layers have entered {name} {MAX_NESTING:,} times without returning. A call that a "
            "layer makes, such as `call.replace(...)`, passes that same layer again: wrap the "
            "method with `around`, and call `inner`"
        )
        raise mistake(RecursionError(problem))


def _unprovided(protocol: type, name: str, /, *_: object, **__: object) -> None:
    raise MissingService(
        f"nothing provides {protocol.__name__}, for its {name}(): pass an interpreter that does. "
        "A layer alone is not one, so add it to defaults() or to doubles()"
    )
