"""`step` and `ask_for`: what a workflow is made of."""
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

import functools
import json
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

from effectagent.domain import Paused, Question, Refuse, RunError, StoreError, Supply
from effectagent.domain.log import Started
from effectagent.features.function_tools.function import (
    called,
    context_in,
    hint_of,
    may_block,
    name_of,
    signature_of,
)
from effectagent.features.workflows.journal import Work
from effectagent.features.workflows.scope import Scope
from effectagent.features.workflows.values import Kind, StepFailed, copied, kind_of, result_kind
from effectagent.kernel import (
    Do,
    Effect,
    Place,
    TimedOut,
    effect,
    is_mistake,
    mistake,
    placed,
    service,
    sleep,
    within,
)
from effectagent.kernel import timeout as limited
from effectagent.services import Questions, Sessions, Steps, Store, ToolContext

if TYPE_CHECKING:
    from typing_extensions import TypeForm

P = ParamSpec("P")
T = TypeVar("T")
_LONGEST_BACKOFF = 60
_sessions, _called = service(Sessions), effect(called)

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

    def decorate(function: Callable[..., Any]) -> Any:
        made = _Step(function, name or name_of(function), repeatable, retries, timeout)
        return functools.wraps(function)(lambda *args, **kwargs: made.call(args, kwargs))

    return decorate(function) if function else decorate


step: Decorator = _step


class _Step:
    def __init__(
        self, function: Any, name: str, repeatable: bool, retries: int, timeout: float | None
    ) -> None:
        self.name, self.repeatable, self.retries, self.timeout = name, repeatable, retries, timeout
        self.function, self.blocks = function, may_block(function)
        self.signature = signature_of(function)
        self.context = ""  # The parameter that takes it.
        with suppress(NameError, StopIteration):  # No parameter's type has to be importable.
            first = next(iter(self.signature.parameters))
            self.context = first if context_in(hint_of(function, first)) else ""

    @functools.cached_property
    def kind(self) -> Kind:
        return result_kind(self.function)  # Not sooner, since its hint may name a later class.

    def call(self, args: Any, kwargs: Any) -> Effect[Any, Any]:
        arguments = self.signature.bind(*[None] * bool(self.context), *args, **kwargs).arguments
        arguments.pop(self.context, None)

        run = functools.partial(self._tries, args, kwargs)

        def at(place: Place | None) -> Effect[Any, Any]:
            if place and isinstance(place.scope, Scope):
                kind, body = self.kind, functools.partial(self._perform, run)
                traits = {
                    "repeatable": self.repeatable,
                    "brief": self.repeatable and not self.context,
                }
                asked = place.scope.request(
                    place.path, self.name, arguments, "step", body, **traits
                )
                return asked.map(lambda text: kind.load(text, self.name))
            if place and isinstance(outer := place.scope, ToolContext):
                return run(evolve(outer, key=f"{outer.key}.{place.path}"))
            if self.context:
                raise mistake(TypeError(f"{self.name} takes a context: call it in a workflow"))
            return run(None)

        return placed(at)

    @effect
    def _tries(self, args: Any, kwargs: Any, context: ToolContext | None) -> Do[Any, Any]:
        for attempt in range(self.retries + 1):
            given = (*[context] * bool(self.context), *map(copied, args))
            named = {name: copied(value) for name, value in kwargs.items()}
            once = within(context, _called(self.function, given, named, self.blocks))
            try:
                return (yield from once if self.timeout is None else limited(once, self.timeout))
            except Exception as error:
                may_run = isinstance(error, TimedOut) and not self.repeatable
                passes = is_mistake(error) or isinstance(error, Paused | StoreError)
                if attempt == self.retries or may_run or passes:
                    raise
            yield from sleep(min(2**attempt, _LONGEST_BACKOFF))

    @effect
    def _perform(self, run: Any, work: Work, context: ToolContext) -> Do[str, Any]:
        if not self.repeatable:
            if work.slot.time is not None and (text := (yield from self._settled(work, context))):
                return text
            yield from service(Store).sync()
        doing = run(context).map(lambda value: self.kind.dump(value, f"the result of {self.name}"))
        try:
            return (yield from service(Steps).run(work.call, context, doing))
        except TimedOut:  # A thread cannot be stopped, nor can what a step has set off elsewhere.
            work.slot.unsure = not self.repeatable
            raise
        except Paused as paused:
            own = (context.view.info.id, context.key)
            if self.repeatable or any((each.session, each.key) == own for each in paused.questions):
                raise
            advice = "ask the agent in the workflow itself, or mark the step repeatable"
            raise mistake(TypeError(f"the step {self.name} cannot pause: {advice}")) from paused

    def _settled(self, work: Work, context: ToolContext) -> Do[str | None, RunError]:
        """What a person says of a step that an earlier run began. None lets it run."""
        view = context.view
        (call,) = [each for each in view.calls if each.key == work.key]
        asked = call.question or (call.answers[-1].question if call.answers else None)
        if call.started or (asked and asked.approvable):
            message = f"The step {self.name} was cut off, and may have taken effect."
            advice = "Approve it to run it again, or supply its result."
            if text := (yield from _supplied(f"{message} {advice}", self.kind, work, context)):
                return text
        view = yield from _sessions.view(view.info.id)
        yield from _sessions.append(view.info.id, {f"s{work.key}-{view.length}": Started(work.key)})
        return None


def ask_for(message: str, kind: TypeForm[T], *, timeout: float | None = None) -> Effect[T, Any]:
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
        body = functools.partial(_supplied, message, shape)
        asked = place.scope.request(place.path, "ask_for", {"message": message}, "question", body)
        return asked.map(lambda text: shape.load(text, "ask_for"))

    return placed(at) if timeout is None else limited(placed(at), timeout)


@effect
def _supplied(message: str, kind: Kind, work: Work, context: ToolContext) -> Do[str, RunError]:
    """The value that a person gives, as JSON. It is empty if they approved of a step."""
    view = yield from _sessions.view(context.view.info.id)
    (call,) = [each for each in view.calls if each.key == work.key]
    is_step, schema = work.sort == "step", kind.shape.schema
    ruling = (
        call.answers[-1].ruling if call.answers and not (call.question or call.started) else None
    )
    while ruling is None or (problem := kind.problem(ruling)):
        said = message if ruling is None else f"{message} (The last answer was invalid: {problem})"
        draft = Question(view.info.id, work.key, view.profile.name, work.call, (), said, schema)
        draft = (ruling is None and call.question) or evolve(draft, approvable=is_step)
        # A callback that gives one wrong answer would give it for ever.
        ruling = yield from service(Questions).put(draft, consulting=ruling is None)
    if isinstance(ruling, Supply):
        return json.dumps(ruling.value, ensure_ascii=False)
    if ruling != "no" and not isinstance(ruling, Refuse):
        return ""
    if not is_step and schema.get("type") == "boolean":
        return "false"
    work.slot.unsure = is_step
    reason = f": {ruling.reason}" if isinstance(ruling, Refuse) else ""
    raise StepFailed(f"`{message}` was refused{reason}", work.call.name)
