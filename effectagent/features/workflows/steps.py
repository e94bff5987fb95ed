"""`step` and `ask_for`: what a workflow is made of."""
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypeVar,
    overload,
)

from attrs import evolve

from effectagent.domain import Paused, RunError, StoreError
from effectagent.features.function_tools.function import called, context_in, may_block
from effectagent.features.function_tools.signatures import hint_of, name_of, signature_of
from effectagent.features.workflows.journal import Work
from effectagent.features.workflows.scope import Scope, call_at
from effectagent.features.workflows.values import kind_of, result_kind
from effectagent.kernel import (
    Do,
    Effect,
    Place,
    TimedOut,
    effect,
    is_mistake,
    mistake,
    placed,
    sleep,
    succeed,
    within,
)
from effectagent.kernel import timeout as limited
from effectagent.services import ToolContext

if TYPE_CHECKING:
    from typing_extensions import TypeForm

P = ParamSpec("P")
T = TypeVar("T")
_LONGEST_BACKOFF = 60


Context: TypeAlias = ToolContext[Any]
Step: TypeAlias = Callable[P, Effect[T, RunError]]
Gives: TypeAlias = Do[T, Any] | Awaitable[T]


class Decorator(Protocol):
    """What `step` does to a function's type. The result's type stays, and the context goes."""

    @overload
    def __call__(self, f: Callable[Concatenate[Context, P], Gives[T]], /) -> Step[P, T]: ...
    @overload
    def __call__(self, f: Callable[Concatenate[Context, P], T], /) -> Step[P, T]: ...
    @overload
    def __call__(self, f: Callable[P, Gives[T]], /) -> Step[P, T]: ...
    @overload
    def __call__(self, f: Callable[P, T], /) -> Step[P, T]: ...
    @overload
    def __call__(
        self, *, name: str = "", repeatable: bool = False, retries: int = 0, timeout: float = ...
    ) -> Decorator: ...


def _step(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    repeatable: bool = False,
    retries: int = 0,
    timeout: float | None = None,
) -> Any:
    """Make a plain function, an `async def` or a program a step, whose result a workflow stores.

    Calling a step gives an effect. Its result comes back with its declared type, which needs a
    JSON form. If its first parameter is a `ToolContext`, the caller leaves that out, and its `key`
    with the session's id is an idempotency key. Outside a workflow, a step just runs.

    Args:
        name: What the log calls it, in place of the function's name.
        repeatable: It may run again after a crash cut it off. If not, a person is asked.
        retries: How many more times to try after an exception, 1, 2, 4 and so on seconds later.
        timeout: The seconds after which one try fails with `TimedOut`. Only a repeatable step
            is then tried again.
    """
    if retries < 0 or not (timeout is None or timeout > 0):
        raise ValueError("a step's retries must be at least 0, and its timeout more than 0")
    if function is None:
        return lambda it: _step(
            it, name=name, repeatable=repeatable, retries=retries, timeout=timeout
        )
    title, signature = name or name_of(function), signature_of(function)
    wanted = next((key for key in signature.parameters if _is_context(function, key)), None)
    blocks, call = may_block(function), effect(called)
    given = signature.replace(
        parameters=[p for k, p in signature.parameters.items() if k != wanted]
    )
    kind = functools.cache(lambda: result_kind(function))  # Its hint may name a later class.

    @effect
    def run(arguments: dict[str, Any], context: ToolContext | None) -> Do[Any, Any]:
        bound = inspect.BoundArguments(signature, {**arguments, wanted or "": context})
        for attempt in range(retries + 1):
            once = call(function, bound.args, bound.kwargs, blocks)
            once = within(context, once) if attempt and context else once
            try:
                return (yield from once if timeout is None else limited(once, timeout))
            except Exception as error:
                may_run = isinstance(error, TimedOut) and not repeatable
                passes = is_mistake(error) or isinstance(error, Paused | StoreError)
                if attempt == retries or may_run or passes:
                    raise
            yield from sleep(min(2**attempt, _LONGEST_BACKOFF))

    def at(arguments: dict[str, Any], place: Place | None) -> Effect[Any, Any]:
        if place and isinstance(place.scope, Scope):
            body = functools.partial(run, arguments)
            made = call_at(place, title, arguments)
            work = Work(place.path, made, "step", kind(), body, repeatable)
            work.brief = repeatable and not wanted
            return place.scope.request(work)
        if place and isinstance(outer := place.scope, ToolContext):
            return run(arguments, evolve(outer, key=f"{outer.key}.{place.path}"))
        if wanted:
            raise mistake(TypeError(f"the step {title} takes a context: call it in a workflow"))
        return run(arguments, None)

    @functools.wraps(function)
    def described(*args: Any, **kwargs: Any) -> Effect[Any, Any]:
        bound = given.bind(*args, **kwargs)
        return placed(functools.partial(at, bound.arguments))

    return described


def _is_context(function: Callable[..., Any], parameter: str) -> bool:
    with suppress(NameError):  # Only a step's result needs a type that can be looked up.
        return bool(context_in(hint_of(function, parameter)))
    return False


step: Decorator = _step


def ask_for(
    message: str,
    kind: TypeForm[T],
    *,
    timeout: float | None = None,
) -> Effect[T, Any]:
    """Ask a person for a value, in a workflow. It pauses until someone gives one with `Supply`.

    `Refuse` gives False if `kind` is `bool`, and otherwise fails with `StepFailed`.

    Args:
        message: The question.
        kind: The type of the answer.
        timeout: The seconds after which it fails with `TimedOut`, if no answer has been stored.
    """
    shape = kind_of(kind)

    def at(place: Place | None) -> Effect[T, Any]:
        if not (place and isinstance(place.scope, Scope)):
            raise mistake(TypeError("ask_for works in a workflow's own code, and not in a step"))
        call = call_at(place, "ask_for", {"message": message})
        return place.scope.request(
            Work(place.path, call, "question", shape, lambda _: succeed(message))
        )

    return placed(at) if timeout is None else limited(placed(at), timeout)
