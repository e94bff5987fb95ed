"""`workflow`: a function whose runs are sessions."""

import json
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property, partial, update_wrapper
from inspect import BoundArguments
from types import SimpleNamespace
from typing import Any, Generic, ParamSpec, overload

from attrs import evolve
from typing_extensions import TypeVar

from effectagent import Agent, Operation, RunError, Supply, ToolContext, domain, kernel
from effectagent.domain import InvalidAnswer, Profile, Question, Ruling, StoreError, View, log
from effectagent.features.callbacks import Patient
from effectagent.features.function_tools import function as functions
from effectagent.features.function_tools import reading
from effectagent.features.function_tools.values import rebuilt
from effectagent.features.workflows.journal import KINDS, Kind, described, load_error
from effectagent.features.workflows.running import Run
from effectagent.features.workflows.steps import Scope
from effectagent.kernel import Do, Effect, Place, effect, fail, mistake, placed, provide, service
from effectagent.rules import in_session
from effectagent.services import OPERATOR, Loop, Programs, Sessions, Steps, Store, owned, owner_of

P = ParamSpec("P")
T = TypeVar("T")
X = TypeVar("X", bound=Exception, default=RunError)


class Workflow(Generic[P, T, X]):
    """A function whose runs survive crashes and pauses. Make one with `workflow`.

    Calling it gives an effect. In another workflow it runs in place, and in a tool as a child
    session. An `Agent` takes it among its tools. Its sessions, events and workers know it by its
    `name`.
    """

    def __init__(self, function: Callable[P, Any], name: str = "") -> None:
        update_wrapper(self, function)
        self.name = name or reading.name_of(function)
        self._function, self._signature = function, reading.signature_of(function)
        self._described: Callable[..., Effect[Any, Any]] = effect(function)
        self._agent = Agent(name=self.name)  # It has the operations on any session.
        if "self" in self._signature.parameters:
            raise TypeError(f"{self.name} is a method: write workflow(obj.{self.name})")
        for each in self._signature.parameters.values():
            if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                raise TypeError(f"the workflow {self.name} cannot take {each}: name each argument")

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Operation[T, X | RunError]:
        def at(place: Place | None) -> Any:
            if place and isinstance(place.scope, Scope):
                return self._described(*args, **kwargs)
            return self._start(None, None, self._arguments(args, kwargs), place)

        self._signature.bind(*args, **kwargs)
        return self._operation(placed(at))

    @overload
    def start(
        self, id: str, /, *args: P.args, **kwargs: P.kwargs
    ) -> Operation[T, X | RunError]: ...
    @overload
    def start(
        self, id: str, /, *args: Any, owner: str, **kwargs: Any
    ) -> Operation[T, X | RunError]: ...
    def start(self, id: str, /, *args: Any, **kwargs: Any) -> Operation[T, X | RunError]:
        """Run it as the session `id`, until it ends or has to wait for a person.

        It is safe to repeat. With the same arguments the run goes on, or gives its stored result.
        Other arguments fail. `owner=` is the session's owner, unless the function takes one too.
        """
        if not isinstance(id, str):
            raise TypeError(f"start takes the run's id first, and that is a str, not {id!r:.60}")
        is_ours = "owner" not in self._signature.parameters
        owner = owner_of(kwargs.pop("owner", OPERATOR)) if is_ours else None
        starting = partial(self._start, id, owner, self._arguments(args, kwargs))
        return self._operation(placed(starting))

    def resume(self, id: str, *, owner: str = OPERATOR) -> Operation[T, X | RunError]:
        """Go on after a pause, a crash or a failure. A finished run just gives its result."""
        return self._operation(owned(id, owner_of(owner)).bind(lambda _: self._go_on(id)))

    def questions(self, id: str, *, owner: str = OPERATOR) -> Operation[list[Question], StoreError]:
        """List the open questions of a run, with those of its agents."""
        return self._agent.questions(id, owner=owner)

    def decide(
        self, question: Question | str, decision: Ruling, *, owner: str = OPERATOR
    ) -> Operation[None, StoreError]:
        """Store an answer to a question or its `id`, as `Agent.decide` does."""
        kind = KINDS.get(json.dumps(getattr(question, "schema", None), sort_keys=True))
        if kind and isinstance(decision, Supply) and (why := kind.shape.problem(decision.value)):
            return Operation.of(fail(InvalidAnswer(why)), lambda: self._agent.interpreter)
        return self._agent.decide(question, decision, owner=owner)

    def _operation(self, work: Effect[Any, Any]) -> Operation[Any, Any]:
        return Operation.of(work, lambda: self._agent.interpreter, is_run=True)

    @cached_property
    def _kinds(self) -> Mapping[str, Kind]:
        hints = {n: reading.hint_of(self._function, n) for n in self._signature.parameters}
        if any(map(functions.context_in, hints.values())):
            raise mistake(TypeError(f"the workflow {self.name} cannot take a context: a step can"))
        hints["return"] = reading.result_hint(self._function)
        return {name: Kind(hint) for name, hint in hints.items()}

    def _arguments(self, args: Any, kwargs: Any) -> str:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        parts = (
            f'"{name}":{self._kinds[name].dump(value, f"the argument {name} of {self.name}")}'
            for name, value in bound.arguments.items()
        )
        return f"{{{','.join(parts)}}}"

    def _values(self, arguments: str) -> BoundArguments:
        """A parameter that is newer than the run gets its default."""
        data, values = json.loads(arguments), {}
        for name, each in self._signature.parameters.items():
            if name in data or each.default is each.empty:
                values[name] = self._kinds[name].load(json.dumps(data.get(name)), name)
        (bound := BoundArguments(self._signature, values)).apply_defaults()
        return bound

    def _start(self, id: str | None, owner: str | None, arguments: str, place: Place | None) -> Any:
        if isinstance(caller := place and place.scope, Scope):
            raise TypeError(f"inside a workflow, call {self.name}(...) in place of starting it")
        # It keeps the rules of the agent that calls it, for the agents that it asks in turn.
        above = caller.view.profile if isinstance(caller, ToolContext) else Profile(depth=-1)
        profile = Profile(name=self.name, rules=above.rules, labels=above.labels, program=True)
        start: dict[str, Any] = {"profile": log.Configured(evolve(profile, depth=above.depth + 1))}

        def work(session: str, prompt: str | None) -> Effect[Any, Any]:
            said = log.Prompted(domain.UserMessage(arguments))
            return self._go_on(session, {**start, prompt or "u0": said}, arguments)

        return in_session(id, owner, f"{self.name} {arguments}", work)

    @effect
    def _go_on(self, id: str, start: Any = None, arguments: str = "") -> Do[Any, Any]:
        def opening(view: View) -> Mapping[str, log.Entry]:
            if start and not view.length:
                return {**start, "began": log.Began()}
            if not (view.profile.program and view.profile.name == self.name and view.history):
                raise RunError(f"{id} is no run of the workflow {self.name}", session=id)
            given = {arguments, view.history[0].message.text} - {""}
            if len({described(rebuilt(self._values(t).arguments, lambda v: v)) for t in given}) > 1:
                advice = "resume it, or give this run another id"
                raise RunError(f"{id} was started with other arguments: {advice}", session=id)
            return {f"began{view.length}": log.Began()} if view.failure else {}

        try:
            answer = yield from kernel.locally(service(Loop).run(id, opening), *serving(self))
        except RunError as error:
            return (yield fail((yield from _real(error, id)) if type(error) is RunError else error))
        return self._kinds["return"].load(answer.text, f"the result of {self.name}")

    @effect
    def _program(self, view: View) -> Do[str, Any]:
        bound = self._values(view.history[0].message.text)
        result = yield from self._described(*bound.args, **bound.kwargs)
        return self._kinds["return"].dump(result, f"the result of {self.name}")

    def _as_tool(self, **options: Any) -> Any:
        # Repeatable, because a second call finds the session of the first and goes on with it.
        return functions.tool(self._called, **{"name": self.name, **options, "repeatable": True})

    @cached_property
    def _called(self) -> Callable[..., Any]:
        called = update_wrapper(effect(self.__call__), self._function)
        vars(called)["is_workflow"] = True  # So that a replay runs it again, from its own tape.
        return called


def _real(error: RunError, session: str) -> Do[Exception, StoreError]:
    """A run on another machine reports only the core's own errors, but its log has the real one."""
    if (view := (yield from service(Sessions).view(session))).failure == error:
        match (yield from service(Store).read(session, view.length - 2, 1))[0].entry:
            case log.Unknown("workflow", {"failure": text}):
                real = load_error(text)
                return evolve(real, session=session) if isinstance(real, RunError) else real
    return error


def serving(*workflows: Workflow[..., Any, Any]) -> tuple[Any, ...]:
    """The layers that take the steps of these workflows' sessions."""

    def step(view: View) -> Effect[Any, Any]:
        for each in workflows:
            if each.name == view.profile.name:
                return Run(view).carry_out(each._program(view))
        return fail(RunError(f"this worker serves no workflow named {view.profile.name!r}"))

    served: Any = SimpleNamespace(step=step)  # The others' Protocols have their own methods.
    return tuple(provide(each).value(served) for each in (Programs, Steps, Patient))


@overload
def workflow(function: Callable[P, Do[T, X]], /, *, name: str = "") -> Workflow[P, T, X]: ...
@overload
def workflow(
    function: Callable[P, Awaitable[T]], /, *, name: str = ""
) -> Workflow[P, T, RunError]: ...
@overload
def workflow(
    *, name: str
) -> Callable[[Callable[P, Do[T, X] | Awaitable[T]]], Workflow[P, T, X]]: ...
def workflow(function: Callable[..., Any] | None = None, /, *, name: str = "") -> Any:
    """Make a program, or an `async def`, a `Workflow`. `name` replaces the function's own.

    Each run is a session. It goes on by running again from the top, with every finished step
    answered from its log. So the function itself only decides: all else belongs in a `step`.
    """
    return Workflow(function, name) if function else partial(Workflow, name=name)
