"""The operations that call the model: asking, resuming and compacting."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Generic, TypedDict, Unpack, cast, overload

from attrs import evolve
from returns.result import Result
from typing_extensions import TypeVar

from effectagent.backends.local.attachments import File, attached
from effectagent.core.run import runs
from effectagent.domain import Answer, Profile, RunError, View
from effectagent.domain.agents import External
from effectagent.facade.operation import Operation, Operations
from effectagent.facade.sessions import as_owner
from effectagent.features.agent_code import Functions, depending_on
from effectagent.features.function_tools.external import ExternalTool
from effectagent.features.history import Earlier, messages_of, starting_with
from effectagent.features.subagents import handing_over
from effectagent.kernel import (
    Do,
    Effect,
    Interpreter,
    Place,
    effect,
    fail,
    locally,
    placed,
    provide,
    service,
)
from effectagent.services import OPERATOR, Durable, Sessions, Tool, owner_of
from effectagent.tool_names import BUILTIN

if TYPE_CHECKING:
    from typing_extensions import TypeForm

    from effectagent.backends.runtimes.stream import Stream

D = TypeVar("D", default=Any)
O = TypeVar("O", default=str)  # noqa: E741
T = TypeVar("T", default=str)
_OWN = cast("type[str]", None)  # Stands for the agent's own `output`.


class Options(TypedDict, Generic[D], total=False):
    """The other arguments of `ask`, which its shortcuts pass on."""

    deps: D | None
    files: Sequence[File]
    tools: Sequence[Tool]
    aside: bool
    subagent: str | None
    key: str | None
    model: str | None
    history: Sequence[Earlier]
    owner: str


class Running(Operations, Generic[D, O]):
    __slots__ = ()

    if TYPE_CHECKING:
        name: str
        output: Any

        @property
        def _functions(self) -> Functions: ...
        @property
        def _own(self) -> dict[str, Tool]: ...
        @property
        def aliases(self) -> Mapping[str, str]: ...

    @overload
    def ask(
        self, prompt: str, *, session: str | None = None, **options: Unpack[Options[D]]
    ) -> Operation[Answer[O], RunError]: ...
    @overload
    def ask(
        self,
        prompt: str,
        *,
        session: str | None = None,
        output: TypeForm[T] | None,
        **options: Unpack[Options[D]],
    ) -> Operation[Answer[T], RunError]: ...
    def ask(
        self,
        prompt: str,
        *,
        session: str | None = None,
        output: Any = _OWN,
        deps: D | None = None,
        files: Sequence[File] = (),
        tools: Sequence[Tool] = (),
        aside: bool = False,
        subagent: str | None = None,
        key: str | None = None,
        model: str | None = None,
        history: Sequence[Earlier] = (),
        owner: str = OPERATOR,
    ) -> Operation[Answer[Any], RunError]:
        """Give the agent a prompt, and run until it answers.

        Args:
            prompt: What the user says.
            session: The id of the conversation. One that does not exist yet is made. Without an id,
                a new session gets a random one.
            output: A class or a union that the answer must parse as. It becomes `Answer.value`.
                The default is the agent's own.
            deps: What this run's tools, prompts and validators get as `context.deps`. It is never
                stored.
            files: Pictures, PDFs and text files, each a `Path` or an `Image`.
            tools: Tools made with `external`, for this run only.
            aside: Leave the session's open questions waiting. Without it, they are closed, and
                only the calls that were approved already still run.
            subagent: Hand the prompt straight to this subagent, and let the agent report on it. The
                agent must have the `task` tool.
            key: Makes it safe to ask again. The same key and prompt go on with the run, or give
                its answer, and another prompt is an error. With no `session`, the key names one.
            model: The model for this run, in place of the agent's.
            history: Earlier messages for a new session to start from. Each is a `Message`, an item
                of `Agent.history`, or a dict with a `role` and a `content`.
            owner: Whose session it is. A new session keeps it, and a session that is not this
                owner's fails with `SessionNotFound`. Every operation takes it, and one that leaves
                it out may name any session. None is an error.
        """
        for name, value in {
            "prompt": prompt,
            "key": "" if key is None else key,
            "session": "" if session is None else session,
        }.items():
            if not isinstance(value, str):
                raise TypeError(f"{name} must be a str, not {value!r:.60}")
        output = output or self.output
        whose, message, earlier = owner_of(owner), attached(prompt, files), messages_of(history)

        @effect
        def starting(profile: Profile) -> Do[Answer, RunError]:
            said = yield from message
            call = (
                None
                if subagent is None
                else (yield from handing_over(profile, subagent, said.text))
            )
            run = runs.start(profile, said, session, call, aside, whose, key)
            return (yield from locally(run, starting_with(earlier, profile)) if earlier else run)

        run = self._running(starting, output, deps, tools, model)

        def at(place: Place | None) -> Effect[Answer[Any], RunError]:
            if place and isinstance(place.scope, Durable):
                asked = {"prompt": prompt} | ({"files": files} if files else {})
                return place.scope.keep(place, self.name, asked, output or str, run)
            return run

        return self._operation(placed(at), is_run=True)

    def resume(
        self,
        session: str,
        *,
        output: TypeForm[T] = _OWN,  # type: ignore[assignment]
        deps: D | None = None,
        tools: Sequence[Tool] = (),
        model: str | None = None,
        owner: str = OPERATOR,
    ) -> Operation[Answer[T], RunError]:
        """Go on after a pause, a failure or a crash. A finished session just gives its answer.

        No log holds a class or the dependencies, so pass `output` and `deps` again. Without them
        it fails, and changes nothing. The run keeps its external tools, and `tools` adds to them.
        It also keeps a `model` that it was asked with, unless you give another.
        """

        def going_on(profile: Profile) -> Effect[Answer, RunError]:
            return _as_asked(profile, session).bind(lambda it: runs.resume(it, session))

        resuming = self._running(going_on, output or self.output, deps, tools, model)
        return self._operation(as_owner(owner, session, resuming), is_run=True)

    def compact(
        self, session: str, focus: str = "", *, deps: D | None = None, owner: str = OPERATOR
    ) -> Operation[View, RunError]:
        """Summarise the session now. `focus` tells the summariser what matters most."""

        def compacting(profile: Profile) -> Effect[View, RunError]:
            return _as_asked(profile, session).bind(lambda it: runs.compact(session, focus, it))

        work = self._running(compacting, deps=deps)
        return self._operation(as_owner(owner, session, work))

    async def run(
        self,
        prompt: str,
        *,
        session: str | None = None,
        output: TypeForm[T] = _OWN,  # type: ignore[assignment]
        interpreter: Interpreter | None = None,
        **options: Unpack[Options[D]],
    ) -> Result[Answer[T], RunError]:
        """Short for `ask(...).run(interpreter)`."""
        work = self.ask(prompt, session=session, output=output, **options)
        return await work.run(interpreter)

    def run_sync(
        self,
        prompt: str,
        *,
        session: str | None = None,
        output: TypeForm[T] = _OWN,  # type: ignore[assignment]
        interpreter: Interpreter | None = None,
        **options: Unpack[Options[D]],
    ) -> Result[Answer[T], RunError]:
        """Short for `ask(...).run_sync(interpreter)`."""
        work = self.ask(prompt, session=session, output=output, **options)
        return work.run_sync(interpreter)

    def stream(
        self,
        prompt: str,
        *,
        session: str | None = None,
        output: TypeForm[T] = _OWN,  # type: ignore[assignment]
        interpreter: Interpreter | None = None,
        **options: Unpack[Options[D]],
    ) -> AbstractAsyncContextManager[Stream[Answer[T]]]:
        """Run as `ask` does, and give the run's events as they happen.

        ```py
        async with agent.stream("Write a poem.") as stream:
            async for event in stream:
                print(event)
        answer = stream.result.unwrap()
        ```

        `stream.values()` gives the answer's value as it grows, in place of the events.
        Leaving the block early cancels the run. For a run that outlives its reader, use
        `Runtime.start` and `Runtime.events`.
        """
        from effectagent.backends.runtimes.stream import streaming

        work = self.ask(prompt, session=session, output=output, **options)
        return streaming(work, interpreter, lambda: self.interpreter, output or self.output)

    def _running(
        self,
        work: Callable[[Profile], Effect[Any, RunError]],
        output: object = None,
        deps: object = None,
        tools: Sequence[Tool] = (),
        model: str | None = None,
    ) -> Effect[Any, RunError]:
        """Do `work` with the agent's profile and code, and with what this one run was given."""
        layers, functions, shape = [self.layer], self._functions, shape_of(output)
        if model is not None and not (isinstance(model, str) and model):
            raise TypeError(f"model takes PROVIDER/NAME, not {model!r:.60}")
        if deps is not None and not functions.has_deps:
            raise TypeError(f"declare the agent with deps={type(deps).__name__} to pass it deps")
        if deps is None and functions.has_deps:
            return fail(RunError("this agent has dependencies: pass it deps="))
        if deps is not None:
            layers.append(depending_on(deps))
        root = functions.root
        if shape or root.parse:
            root = evolve(root, schema=shape and shape.schema, parse=shape and shape.find)
            layers.append(provide(Functions).value(evolve(functions, root=root)))
        check, external = root.check(), self._external(tools)

        def running(profile: Profile) -> Effect[Any, RunError]:
            if (check, external) != (profile.check, profile.external):
                profile = evolve(profile, check=check, external=external)
            if model:
                named = (v for k, v in self.aliases.items() if k.lower() == model.lower())
                profile = _with_model(profile, next(named, model))
            if not shape:
                return work(profile)
            shaped = work(profile).bind(lambda answer: runs.shaped(answer, profile, shape.find))
            return shaped.map(lambda answer: evolve(answer, text=shape.unwrapped(answer.text)))

        return locally(self.profile.bind(runs.under_caller).bind(running), *layers)

    def _external(self, tools: Sequence[Tool]) -> tuple[External, ...]:
        found: dict[str, External] = {}
        for each in tools:
            if not isinstance(each, ExternalTool):
                raise TypeError(f"one run takes only tools made with `external`, not {each!r:.60}")
            name = each.spec.name
            if name in found or name in self._own or name in BUILTIN or name.startswith("mcp__"):
                raise ValueError(f"two different tools are named {name}")
            found[name] = each.described()
        return tuple(found.values())


def _with_model(profile: Profile, model: str) -> Profile:
    window = profile.context_window if profile.model in ("", model) else None  # It suits only one.
    return evolve(profile, model=model, context_window=window, model_chosen=True)


@effect
def _as_asked(profile: Profile, session: str) -> Do[Profile, RunError]:
    """An unfinished run keeps the model that was chosen for it."""
    view = yield from service(Sessions).view(session)
    kept = view.profile.model_chosen and view.answer is None and not profile.model_chosen
    return _with_model(profile, view.profile.model) if kept else profile


def shape_of(output: Any) -> Any:
    if output is None or output is str:
        return None
    from effectagent.features.function_tools.output import Output

    return Output(output)
