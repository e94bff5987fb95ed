"""The operations that call the model: asking, resuming and compacting."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, TypedDict, Unpack

from returns.result import Result
from typing_extensions import TypeVar

from effectagent.agent import runs
from effectagent.domain import Answer, Image, Profile, RunError, UserMessage, View
from effectagent.facade.operation import Operation, Operations
from effectagent.facade.stream import Stream, streaming
from effectagent.kernel import Effect, Interpreter, locally

T = TypeVar("T", default=str)


class Options(TypedDict, total=False):
    """The other arguments of `ask`, which its shortcuts pass on."""

    subagent: str | None


class Running(Operations):
    __slots__ = ()

    def ask(
        self,
        prompt: str,
        *,
        session: str | None = None,
        output: type[T] | None = None,
        images: Sequence[Image] = (),
        subagent: str | None = None,
    ) -> Operation[Answer[T], RunError]:
        """Run on `prompt`, in a new session or in `session`.

        Args:
            output: A class that the answer must parse as. It becomes `Answer.value`.
            subagent: Hand the prompt straight to this subagent; the agent then reports. It must
                have `task`.
        """
        for name, value in {
            "prompt": prompt,
            "session": "" if session is None else session,
        }.items():
            if not isinstance(value, str):
                raise TypeError(f"{name} must be a str, not {value!r:.60}")
        shape = _shape(output)
        if shape:
            schema = json.dumps(shape.schema, ensure_ascii=False)
            prompt += f"\n\nGive your final answer as JSON alone, in this schema:\n{schema}"
        message = UserMessage(prompt, tuple(images))
        return self._running(lambda p: runs.start(p, message, session, subagent), shape)

    def resume(
        self, session: str, *, output: type[T] | None = None
    ) -> Operation[Answer[T], RunError]:
        """Go on after a pause, a failure or a crash. A finished session just gives its answer.

        No log can hold a class, so pass `output` again if the run had one.
        """
        return self._running(lambda profile: runs.resume(profile, session), _shape(output))

    def compact(self, session: str, focus: str = "") -> Operation[View, RunError]:
        """Compact now, telling the summariser what matters most."""
        return self._running(lambda profile: runs.compact(session, focus, profile))

    async def run(
        self,
        prompt: str,
        *,
        session: str | None = None,
        output: type[T] | None = None,
        images: Sequence[Image] = (),
        interpreter: Interpreter | None = None,
        **options: Unpack[Options],
    ) -> Result[Answer[T], RunError]:
        """Short for `ask(...).run(interpreter)`."""
        work = self.ask(prompt, session=session, output=output, images=images, **options)
        return await work.run(interpreter)

    def run_sync(
        self,
        prompt: str,
        *,
        session: str | None = None,
        output: type[T] | None = None,
        images: Sequence[Image] = (),
        interpreter: Interpreter | None = None,
        **options: Unpack[Options],
    ) -> Result[Answer[T], RunError]:
        """Short for `ask(...).run_sync(interpreter)`."""
        work = self.ask(prompt, session=session, output=output, images=images, **options)
        return work.run_sync(interpreter)

    def stream(
        self,
        prompt: str,
        *,
        session: str | None = None,
        output: type[T] | None = None,
        images: Sequence[Image] = (),
        interpreter: Interpreter | None = None,
        **options: Unpack[Options],
    ) -> AbstractAsyncContextManager[Stream[Answer[T]]]:
        """`async with` gives the events to iterate, then `result`. Leaving early cancels."""
        work = self.ask(prompt, session=session, output=output, images=images, **options)
        return streaming(work, interpreter or self.interpreter)

    def _running(
        self, work: Callable[[Profile], Effect[Any, RunError]], shape: Any = None
    ) -> Operation[Any, RunError]:
        running = self._profile.bind(work)
        if shape:
            running = running.bind(lambda answer: runs.shaped(answer, shape.find))
        return self._operation(locally(running, self.layer))


def _shape(output: Any) -> Any:
    if output is None or output is str:
        return None
    from effectagent.tools.schema import Shape

    return Shape(output)
