"""What a workflow is made of. Each thing that its own code asks for becomes work at a place."""
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial, wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeAlias, TypeVar, overload

from attrs import evolve
from typing_extensions import TypeForm

from effectagent import RunError, kernel
from effectagent.domain import Answer, Paused, Question, Refuse, StoreError, Supply, ToolCall
from effectagent.domain.log import Started
from effectagent.features.function_tools import function as functions
from effectagent.features.function_tools import reading
from effectagent.features.workflows import journal
from effectagent.features.workflows.journal import Kind, Slot, StepFailed, Work, copied, kind_of
from effectagent.features.workflows.strands import Cancelled, Join, Strand, Strands, refuse
from effectagent.kernel import Call, Clock, Do, Effect, Place, effect, mistake, placed, service
from effectagent.services import Durable, Questions, Sessions, Steps, Store, ToolContext

P = ParamSpec("P")
T = TypeVar("T")
Context: TypeAlias = ToolContext[Any]
Step: TypeAlias = Callable[P, Effect[T, RunError]]
Gives: TypeAlias = Do[T, Any] | Awaitable[T]

RAISED_BY = "_raised_by_step"  # Marks an exception that is no typed failure with its step's name.
_LONGEST_BACKOFF = 60
_STARTER, _called = kernel.starter(), effect(functions.called)
_sessions, _steps = service(Sessions), service(Steps)


class Scope(Durable):
    """What a workflow's own code runs in."""

    def __init__(self, strands: Strands) -> None:
        self._strands = strands

    def around(self, program: Effect[str, Any]) -> Effect[str, Any]:
        layers = kernel.intercept(self._heard), kernel.intercept(self._heard, kernel.Scheduler)
        return kernel.locally(kernel.within(self, program), *layers)

    @effect
    def request(
        self, key: str, name: str, shown: object, kind: Kind, sort: Any, body: Any, **traits: Any
    ) -> Do[Any, Any]:
        """Wait for the result of some `Work`, which may be in the log already."""
        if self._strands.current is None:  # A task or a thread that the workflow started asks.
            refuse()
        call = ToolCall(f"w{key}", name, journal.described(shown))
        work = Work(key, call, sort, body, Slot(name), (yield _STARTER), **traits)
        yield work  # type: ignore[misc]
        if not work.slot.error:
            return kind.load(work.slot.text, name)
        error = work.raised or journal.load_error(work.slot.error)
        traceback = error.__traceback__
        if not kernel.is_failure(error):  # It becomes one, so that `attempt` and `catch` see it.
            vars(error)[RAISED_BY] = name
            yield from kernel.attempt(kernel.fail(error))
        raise error.with_traceback(traceback)

    def keep(
        self, place: Place, agent: str, arguments: object, output: Any, run: Effect[Answer, Any]
    ) -> Effect[Answer[Any], Any]:
        kind, key = kind_of(Answer[output]), place.path
        text = run.map(partial(kind.dump, name=f"the answer of {agent}"))
        return self.request(
            key, agent, arguments, kind, "run", lambda _, at: kernel.within(at, text)
        )

    def _heard(self, call: Call, proceed: Effect[Any, Any]) -> Any:
        if (strand := self._strands.current) is None:  # It comes from a step or an agent.
            return proceed
        is_ours = call.service in (Clock, kernel.Entropy, kernel.Scheduler)
        asked: list[Any] = [call.method if is_ours else "", *call.arguments.values()]
        match asked:
            case ["now" | "random" | "token" as name]:
                return placed(lambda place: self._value(place and place.path, name, proceed))
            case "sleep", seconds:
                return placed(partial(self._timer, call.service, seconds))
            case "join", fibers:
                return _waiting(Join(fibers, is_race=True))
            case "gather", branches, limit:
                return placed(partial(self._gather, branches, limit)) if branches else []
            case "shield", fiber:
                return _shielded(strand, fiber)
            case "is_cancellation", error:
                return isinstance(error, Cancelled)
            case ["lacks" | "checkpoint", *_]:
                return False
        what = f"{call.service.__name__}.{call.method}"
        raise mistake(TypeError(f"each run of a workflow would call {what}: put it in a step"))

    def _value(self, key: Any, name: str, source: Effect[Any]) -> Effect[Any, Any]:
        return self.request(key, name, {}, kind_of(Any), "value", lambda *_: source.map(json.dumps))

    def _timer(self, clock: Any, seconds: float, place: Any) -> Effect[None, Any]:
        @effect
        def body(work: Work, _: ToolContext) -> Do[str]:
            yield from service(clock).sleep(max(work.due - (yield from service(Clock).now()), 0))
            return "null"

        sort, given = "sleep" if clock is Clock else "deadline", {"seconds": seconds}
        return self.request(place.path, sort, given, kind_of(Any), sort, body, **given)

    @effect
    def _gather(self, branches: Sequence[Effect[Any, Any]], limit: int, place: Any) -> Any:
        results, start = [None] * len(branches), (yield _STARTER)

        @effect
        def branch(index: int) -> Do[None, Any]:
            if index >= limit:  # Its turn is an outcome like any other, so it comes in its order.
                yield from self._value(f"{place.path}.{index}", "turn", kernel.succeed(None))
            results[index] = yield branches[index]

        fibers = [start(branch(index)) for index in range(len(branches))]
        yield Join(fibers, limit=limit if limit < len(fibers) else None)
        return results


def _waiting(join: Join) -> Any:
    yield join


def _shielded(strand: Strand, fiber: Any) -> Any:
    strand.shields += 1
    try:
        return (yield from fiber)
    finally:
        strand.shields -= 1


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
        return partial(_step, name=name, repeatable=repeatable, retries=retries, timeout=timeout)
    made = _Step(function, name or reading.name_of(function), repeatable, retries, timeout)
    return wraps(function)(lambda *args, **kwargs: made.call(args, kwargs))


step: Decorator = _step


class _Step:
    def __init__(
        self, function: Any, name: str, repeatable: bool, retries: int, timeout: float | None
    ) -> None:
        self.name, self.repeatable, self.retries, self.timeout = name, repeatable, retries, timeout
        self.function, self.blocks = function, functions.may_block(function)
        self.signature = reading.signature_of(function)
        self.context = ""  # The parameter that takes it.
        with suppress(NameError, StopIteration):  # No parameter's type has to be importable.
            first = next(iter(self.signature.parameters))
            self.context = first if functions.context_in(reading.hint_of(function, first)) else ""
        self.traits = {"repeatable": repeatable, "brief": repeatable and not self.context}

    @cached_property
    def kind(self) -> Kind:  # Not sooner, since its hint may name a later class.
        return Kind(reading.result_hint(self.function))

    def call(self, args: Any, kwargs: Any) -> Effect[Any, Any]:
        shown = self.signature.bind(*[None] * bool(self.context), *args, **kwargs).arguments
        shown.pop(self.context, None)
        run = partial(self._tries, args, kwargs)

        def at(place: Place | None) -> Effect[Any, Any]:
            if place and type(scope := place.scope) is Scope:
                key, body = place.path, partial(self._perform, run)
                return scope.request(key, self.name, shown, self.kind, "step", body, **self.traits)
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
            once = kernel.within(context, _called(self.function, given, named, self.blocks))
            try:
                return (yield kernel.timeout(once, self.timeout) if self.timeout else once)
            except Exception as error:
                may_run = isinstance(error, kernel.TimedOut) and not self.repeatable
                passes = kernel.is_mistake(error) or isinstance(error, Paused | StoreError)
                if attempt == self.retries or may_run or passes:
                    raise
            yield from kernel.sleep(min(2**attempt, _LONGEST_BACKOFF))

    @effect
    def _perform(self, run: Any, work: Work, context: ToolContext) -> Do[str, Any]:
        if not self.repeatable:
            if work.slot.time is not None and (text := (yield from self._settled(work, context))):
                return text
            yield from service(Store).sync()
        doing = run(context).map(partial(self.kind.dump, name=f"the result of {self.name}"))
        try:
            return (yield from _steps.run(work.call, context, doing))
        except kernel.TimedOut:  # A thread cannot be stopped, nor can what it has set off.
            work.slot.unsure = not self.repeatable
            raise
        except Paused as paused:
            own = (context.view.info.id, context.key)
            if self.repeatable or any((each.session, each.key) == own for each in paused.questions):
                raise
            advice = "ask the agent in the workflow itself, or mark the step repeatable"
            raise mistake(TypeError(f"the step {self.name} cannot pause: {advice}")) from paused

    def _settled(self, work: Work, context: ToolContext) -> Do[str, RunError]:
        """What a person says of a step that an earlier run began. An empty text lets it run."""
        view = context.view
        (call,) = [each for each in view.calls if each.key == work.key]
        asked = call.question or (call.answers[-1].question if call.answers else None)
        if call.started or (asked and asked.approvable):
            message = f"The step {self.name} was cut off, and may have taken effect."
            advice = "Approve it to run it again, or supply its result."
            if text := (yield from _supplied(f"{message} {advice}", self.kind, work, context)):
                return text
        yield from _sessions.append(view.info.id, {f"s{work.key}-{view.length}": Started(work.key)})
        return ""


def ask_for(message: str, kind: TypeForm[T], *, timeout: float | None = None) -> Effect[T, Any]:
    """Ask a person for a value, in a workflow. It pauses until someone gives one with `Supply`.

    `Refuse` gives False if `kind` is `bool`, and otherwise fails with `StepFailed`.

    Args:
        message: The question.
        kind: The type of the answer.
        timeout: The seconds after which it fails with `TimedOut`, if no answer has been stored.
    """
    shown, body = {"message": message}, partial(_supplied, message, shape := kind_of(kind))

    def at(place: Place | None) -> Effect[T, Any]:
        if not (place and isinstance(place.scope, Scope)):
            raise mistake(TypeError("ask_for works in a workflow's own code, and not in a step"))
        return place.scope.request(place.path, "ask_for", shown, shape, "question", body)

    return placed(at) if timeout is None else kernel.timeout(placed(at), timeout)


@effect
def _supplied(message: str, kind: Kind, work: Work, context: ToolContext) -> Do[str, RunError]:
    """The value that a person gives, as JSON. It is empty if they approved of a step."""
    view = yield from _sessions.view(context.view.info.id)
    (call,) = [each for each in view.calls if each.key == work.key]
    is_step, schema, put = work.sort == "step", kind.shape.schema, service(Questions).put
    draft = Question(view.info.id, work.key, view.profile.name, work.call, (), message, schema)
    draft = evolve(draft, approvable=is_step)
    is_answered = call.answers and not (call.question or call.started)
    ruling = call.answers[-1].ruling if is_answered else (yield from put(call.question or draft))
    while isinstance(ruling, Supply):
        if not (problem := kind.shape.problem(ruling.value)):
            return json.dumps(ruling.value, ensure_ascii=False)
        again = evolve(draft, message=f"{message} (The last answer was invalid: {problem})")
        ruling = yield from put(again, consulting=False)  # A callback would repeat its mistake.
    if ruling != "no" and not isinstance(ruling, Refuse):
        return ""
    if not is_step and schema.get("type") == "boolean":
        return "false"
    work.slot.unsure = is_step
    reason = f": {ruling.reason}" if isinstance(ruling, Refuse) else ""
    raise StepFailed(f"`{message}` was refused{reason}", work.call.name)
