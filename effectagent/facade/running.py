"""The operations that call the model: asking, resuming and compacting."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypedDict, Unpack, overload

from returns.result import Result
from typing_extensions import TypeVar

from effectagent.backends.local.attachments import File, attached
from effectagent.core.run import runs
from effectagent.domain import Answer, Profile, RunError, View
from effectagent.facade.operation import Operation, Operations
from effectagent.facade.sessions import as_owner
from effectagent.features import asking
from effectagent.features.history import Earlier, messages_of
from effectagent.kernel import Effect, Interpreter, placed
from effectagent.presets.family import as_asked
from effectagent.services import OPERATOR, Tool, owner_of

if TYPE_CHECKING:
    from typing_extensions import TypeForm

    from effectagent.backends.runtimes.stream import Stream

D = TypeVar("D", default=Any)
O = TypeVar("O", default=str)  # noqa: E741
T = TypeVar("T", default=str)
Streaming: TypeAlias = "AbstractAsyncContextManager[Stream[Answer[T]]]"


class ResumeArgs(TypedDict, Generic[D], total=False):
    """The arguments of `resume`. Those of `ask`, and then of its shortcuts, add to them."""

    deps: D | None
    tools: Sequence[Tool]
    model: str | None
    owner: str


class AskArgs(ResumeArgs[D], total=False):
    session: str | None
    files: Sequence[File]
    aside: bool
    subagent: str | None
    key: str | None
    history: Sequence[Earlier]


class RunArgs(AskArgs[D], total=False):
    interpreter: Interpreter | None


class Running(Operations, Generic[D, O]):
    __slots__ = ()

    if TYPE_CHECKING:
        name: str
        output: Any

    @overload
    def ask(self, prompt: str, **given: Unpack[AskArgs[D]]) -> Operation[Answer[O], RunError]: ...
    @overload
    def ask(
        self, prompt: str, *, output: TypeForm[T], **given: Unpack[AskArgs[D]]
    ) -> Operation[Answer[T], RunError]: ...
    def ask(
        self,
        prompt: str,
        *,
        session: str | None = None,
        output: Any = None,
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
        for name, value in ("prompt", prompt), ("key", key), ("session", session):
            if not isinstance(value, str) and (value is not None or name == "prompt"):
                raise TypeError(f"{name} must be a str, not {value!r:.60}")
        output = output or self.output
        whose, message, earlier = owner_of(owner), attached(prompt, files), messages_of(history)

        starting = partial(asking.start, message, session, whose, key, aside, subagent, earlier)
        run = self._family.running(starting, output, deps, tools, model, bool(key))
        keeping = partial(asking.kept, run, self.name, prompt, files, output or str)
        return self._operation(placed(keeping), is_run=True)

    @overload
    def resume(
        self, session: str, **given: Unpack[ResumeArgs[D]]
    ) -> Operation[Answer[O], RunError]: ...
    @overload
    def resume(
        self, session: str, *, output: TypeForm[T], **given: Unpack[ResumeArgs[D]]
    ) -> Operation[Answer[T], RunError]: ...
    def resume(
        self,
        session: str,
        *,
        output: Any = None,
        deps: D | None = None,
        tools: Sequence[Tool] = (),
        model: str | None = None,
        owner: str = OPERATOR,
    ) -> Operation[Answer[Any], RunError]:
        """Go on after a pause, a failure or a crash. A finished session just gives its answer.

        No log holds a class or the dependencies, so pass `output` and `deps` again. Without them
        it fails, and changes nothing. The run keeps its external tools, and `tools` adds to them.
        It also keeps a `model` that it was asked with, unless you give another.
        """

        def going_on(profile: Profile) -> Effect[Answer, RunError]:
            return as_asked(profile, session).bind(lambda it: asking.resume(it, session))

        resuming = self._family.running(going_on, output or self.output, deps, tools, model)
        return self._operation(as_owner(owner, session, resuming), is_run=True)

    def compact(
        self, session: str, focus: str = "", *, deps: D | None = None, owner: str = OPERATOR
    ) -> Operation[View, RunError]:
        """Summarise the session now. `focus` tells the summariser what matters most."""

        def compacting(profile: Profile) -> Effect[View, RunError]:
            return as_asked(profile, session).bind(lambda it: runs.compact(session, focus, it))

        work = self._family.running(compacting, deps=deps)
        return self._operation(as_owner(owner, session, work))

    @overload
    async def run(
        self, prompt: str, **given: Unpack[RunArgs[D]]
    ) -> Result[Answer[O], RunError]: ...
    @overload
    async def run(
        self, prompt: str, *, output: TypeForm[T], **given: Unpack[RunArgs[D]]
    ) -> Result[Answer[T], RunError]: ...
    async def run(self, prompt: str, *, interpreter: Any = None, **given: Any) -> Any:
        """Short for `ask(...).run(interpreter)`."""
        return await self.ask(prompt, **given).run(interpreter)

    @overload
    def run_sync(self, prompt: str, **given: Unpack[RunArgs[D]]) -> Result[Answer[O], RunError]: ...
    @overload
    def run_sync(
        self, prompt: str, *, output: TypeForm[T], **given: Unpack[RunArgs[D]]
    ) -> Result[Answer[T], RunError]: ...
    def run_sync(self, prompt: str, *, interpreter: Any = None, **given: Any) -> Any:
        """Short for `ask(...).run_sync(interpreter)`."""
        return self.ask(prompt, **given).run_sync(interpreter)

    @overload
    def stream(self, prompt: str, **given: Unpack[RunArgs[D]]) -> Streaming[O]: ...
    @overload
    def stream(
        self, prompt: str, *, output: TypeForm[T], **given: Unpack[RunArgs[D]]
    ) -> Streaming[T]: ...
    def stream(self, prompt: str, *, interpreter: Any = None, **given: Any) -> Any:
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

        work, output = self.ask(prompt, **given), given.get("output") or self.output
        return streaming(work, interpreter, lambda: self.interpreter, output)
