"""Typed hooks, the main way to wrap a service."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Generic, TypeVar

import typing_extensions

from effectagent.kernel.calls import Scheduler
from effectagent.kernel.effects import Do, Effect, P, T, X
from effectagent.kernel.handlers import Hook
from effectagent.kernel.interpreter import Layer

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
