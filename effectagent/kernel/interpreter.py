"""Layers, and the interpreter that composes them.

A later provider replaces an earlier one. A later hook or interceptor wraps the earlier ones, and
all of them wrap the provider, wherever it stands. Services bind late, so they may need each other.
"""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
)
from typing import Any, Concatenate, Generic, TypeAlias, TypeVar, get_type_hints

import typing_extensions
from attrs import frozen

from effectagent.kernel.calls import Clock, Entropy, Scheduler, has_default, methods, service
from effectagent.kernel.effects import Do, Effect, MissingService, P, T, X, Y, effect
from effectagent.kernel.fiber import HANDLERS
from effectagent.kernel.handlers import Handlers, Hook, Intercept, Interceptor
from effectagent.kernel.places import COUNTER, Under

_MAKE_ONE = "make one with provide(Service).value(...), provide(Service).using(...) or around"


@frozen
class Provide:
    """A layer that answers calls to one service."""

    service: Any
    source: Any  # The implementation, or a factory if there are `needs`.
    needs: Mapping[str, Any] | None = None
    owned: bool = False


@frozen
class provide(Generic[T]):
    """Start a layer that implements a `service`, as in `provide(Model).value(my_model)`.

    It takes two calls so that type checkers can hold the implementation to the Protocol.
    """

    service: Callable[..., T]

    def value(self, implementation: T) -> Layer:
        """Use this very object, in every run."""
        if isinstance(implementation, type) and _needs_an_instance(self.service, implementation):
            name = implementation.__name__
            raise TypeError(f"value takes an object, and {name} is a class: write using({name})")
        return Provide(self.service, _checked(self.service, implementation))

    def using(self, factory: Callable[..., T]) -> Layer:
        """Build an implementation each time the interpreter opens.

        Each required parameter of `factory` must be annotated with a service, and gets its client.
        """
        if not callable(factory):
            raise TypeError("using takes a class or a function: give an object to value instead")
        return Provide(self.service, factory, _needs(factory))

    def owning(
        self, factory: Callable[..., AbstractContextManager[T] | AbstractAsyncContextManager[T]]
    ) -> Layer:
        """Like `using`, for a factory that gives a context manager.

        Such resources are opened in the order of the layers, and closed in reverse.
        """
        return Provide(self.service, factory, _needs(factory), owned=True)


def intercept(interceptor: Interceptor, *services: Callable[..., object]) -> Layer:
    """A layer that wraps every call to `services`, or to every service if none is named.

    `interceptor` takes the `Call` and an effect that proceeds with it. Use this for work that is
    the same for all calls, such as logging. To wrap one method, use `around`, which type checkers
    can follow.
    """
    return Intercept(interceptor, services)


@frozen(init=False)
class Interpreter:
    """A stack of layers, which together answer a program's calls to services.

    A later provider of a service replaces an earlier one. A later hook wraps the earlier ones. An
    interpreter never changes, and is itself a layer.

    ```python
    from effectagent import defaults
    from effectagent.layers import budget, on_event

    interpreter = defaults().add(budget(tokens=100_000), on_event(print))
    ```
    """

    _layers: tuple[Provide | Intercept | Hook, ...]

    def __init__(self, *layers: Layer) -> None:
        flat: list[Provide | Intercept | Hook] = []
        for layer in layers:
            if not isinstance(layer, Interpreter | Provide | Intercept | Hook):
                raise TypeError(f"{layer!r:.80} is not a layer: {_MAKE_ONE}")
            flat += layer._layers if isinstance(layer, Interpreter) else [layer]
        object.__setattr__(self, "_layers", tuple(flat))

    def add(self, *layers: Layer) -> Interpreter:
        """A new interpreter with these layers on top of this one's."""
        return Interpreter(self, *layers)

    def provide(self, service: Callable[..., object], implementation: object) -> Interpreter:
        """Short for adding `provide(service).value(...)`, or `.using(...)` for a class."""
        if isinstance(implementation, type):
            return self.add(provide(service).using(implementation))
        return self.add(provide(service).value(implementation))

    def intercept(self, service: Callable[..., object], interceptor: Interceptor) -> Interpreter:
        """Short for adding `intercept(interceptor, service)`."""
        return self.add(intercept(interceptor, service))

    def missing(self) -> list[str]:
        """Give one line for each service that a layer needs and no layer provides."""
        return _missing(_providers(self), (Clock, Entropy).__contains__)


Layer: TypeAlias = Provide | Intercept | Hook | Interpreter
"""A part of an interpreter. `provide`, `around` and `intercept` each make one."""


def _providers(interpreter: Interpreter) -> dict[Any, Provide]:
    winners: dict[Any, Provide] = {}
    for layer in interpreter._layers:
        if isinstance(layer, Provide):
            winners.pop(layer.service, None)  # So that it opens in the winner's place.
            winners[layer.service] = layer
    return winners


def _missing(providers: Mapping[Any, Provide], around: Callable[[Any], bool]) -> list[str]:
    return [
        f"{layer.service.__name__} needs {getattr(need, '__name__', need)}"
        for layer in providers.values()
        for need in (layer.needs or {}).values()
        if need not in providers and not around(need)
    ]


@functools.lru_cache(maxsize=256)
def _needs(factory: Callable[..., Any]) -> dict[str, Any]:
    required = [
        p.name
        for p in inspect.signature(factory).parameters.values()
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    if not required:
        return {}
    target: Any = factory.func if isinstance(factory, functools.partial) else factory
    hints = get_type_hints(target.__init__ if isinstance(target, type) else target)  # type: ignore[misc]
    if bare := [name for name in required if name not in hints]:
        raise TypeError(f"annotate {', '.join(bare)} of {target.__qualname__} with its service")
    return {name: hints[name] for name in required}


def _needs_an_instance(protocol: Any, kind: type) -> bool:
    """A class whose methods take no `self` can answer as it is."""
    found = (getattr(kind, name, None) for name in methods(protocol))
    return any("self" in inspect.signature(m).parameters for m in found if inspect.isfunction(m))


def _checked(protocol: Any, implementation: T) -> T:
    def is_absent(name: str) -> bool:  # A class that inherits the Protocol has every name.
        found = getattr(implementation, name, declared := getattr(protocol, name))
        return getattr(found, "__func__", found) is declared

    absent = filter(is_absent, methods(protocol))
    if lacking := [name for name in absent if not has_default(getattr(protocol, name))]:
        kind = type(implementation).__name__
        raise TypeError(f"{kind} is no {protocol.__name__}: it lacks {', '.join(lacking)}")
    return implementation


@asynccontextmanager
async def opened(interpreter: Interpreter, outer: Handlers) -> AsyncIterator[Handlers]:
    """Build the services of `interpreter` on top of `outer`."""
    if not isinstance(interpreter, Interpreter):
        raise TypeError(f"{interpreter!r:.60} is not an Interpreter: add layers to one")
    providers = _providers(interpreter)
    if missing := _missing(providers, lambda need: outer.provider(need) is not None):
        raise MissingService("; ".join(missing))
    built = {}
    async with AsyncExitStack() as stack:
        for protocol, layer in providers.items():
            made = layer.source
            if layer.needs is not None:
                made = made(**{name: service(need) for name, need in layer.needs.items()})
                if layer.owned and isinstance(made, AbstractAsyncContextManager):
                    made = await stack.enter_async_context(made)
                elif layer.owned:
                    made = stack.enter_context(made)
                _checked(protocol, made)
            built[protocol] = made
        wrappers = [layer for layer in interpreter._layers if not isinstance(layer, Provide)]
        yield outer.under(built, wrappers)


def provided(kind: Callable[..., T]) -> Effect[T | None]:
    """The very object that is provided for `kind`, or None. No layer wraps the calls to it."""
    return HANDLERS.map(lambda handlers: handlers.provider(kind))


def locally(inner: Effect[T, Y], *layers: Layer) -> Effect[T, Y]:
    """Run `inner`, and all that it calls, with more layers."""
    return _locally(inner, Interpreter(*layers))


@effect
async def _locally(inner: Effect[Any, Any], interpreter: Interpreter) -> Any:
    async with opened(interpreter, await HANDLERS) as handlers:
        return await Under(await COUNTER, inner, handlers)


S = TypeVar("S")


class around(Generic[S, P, T, X]):
    """Make a layer from a function that wraps one method of one service.

    ```python
    from effectagent import ToolContext, around, defaults
    from effectagent.domain import ToolCall
    from effectagent.services import ToolOutput, Tools


    @around(Tools.run)
    def dry_run(inner: Tools, call: ToolCall, context: ToolContext) -> ToolOutput:
        return ToolOutput(f"Would have run {call.name}.")


    interpreter = defaults().add(dry_run)
    ```

    The hook has the method's own signature, with `inner` in the place of `self`. `inner` is the
    service as the earlier layers make it, so calling it never comes back to this hook. The hook may
    be a plain function, an `async def` or a generator program.
    """

    def __init__(self, method: Callable[Concatenate[S, P], Effect[T, X]]) -> None:
        bases: tuple[Any, ...] = (typing.Protocol, typing_extensions.Protocol)
        protocols = [each for base in bases for each in base.__subclasses__()]
        name = getattr(method, "__name__", "")
        if not any(vars(each).get(name) is method for each in protocols if each is not Scheduler):
            shown = getattr(method, "__qualname__", method)
            raise TypeError(f"around takes a Protocol's method, such as Tools.run, not {shown!r}")
        self._method = method

    def __call__(
        self,
        hook: Callable[Concatenate[S, P], T | Effect[T, X] | Do[T, X] | Coroutine[Any, Any, T]],
    ) -> Layer:
        signature = inspect.signature(self._method)
        declared = list(signature.parameters.values())
        if problem := _refusal(hook, declared):
            names = ", ".join(["inner", *(p.name for p in declared[1:])])
            raise TypeError(f"a hook around {self._method.__qualname__} takes ({names}): {problem}")
        if not _refusal(hook, [p for p in declared if p.default is p.empty]):
            return Hook(self._method, hook)

        def with_defaults(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return hook(*bound.args, **bound.kwargs)

        return Hook(self._method, with_defaults)


def _refusal(hook: Callable[..., Any], given: list[inspect.Parameter]) -> str:
    """Why the hook cannot be called with these arguments, if it cannot."""
    named = {p.name: p for p in given if p.kind is p.KEYWORD_ONLY}
    try:
        inspect.signature(hook).bind(
            *(p for p in given if p.kind <= p.POSITIONAL_OR_KEYWORD), **named
        )
    except TypeError as error:
        return str(error)
    return ""


def guard(method: Callable[..., Effect[Any, Any]], hook: Callable[..., Any]) -> Layer:
    """A hook that stands next to the provider, so that it sees what every other layer has done."""
    return Hook(method, hook, guard=True)


def screen(method: Callable[..., Effect[Any, Any]], hook: Callable[..., Any]) -> Layer:
    """A guard that keeps something from the layers around `method`. It runs if there are any."""
    return Hook(method, hook, guard=True, screens=True)
