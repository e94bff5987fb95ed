"""A call in flight, during which the server may report progress and ask the user things.

The SDK calls back in tasks of its own, where no effect can run. So a call runs in a task too, and
leaves what happens here for the tool's program to pick up.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Collection
from contextvars import ContextVar

import anyio
from attrs import define, field
from mcp import types

from effectagent.domain import ToolError
from effectagent.services import ToolContext, ToolOutput

HELD_SECONDS = 300  # How long a call stays open at the server while its run is paused.

_current: ContextVar[Exchange | None] = ContextVar("exchange", default=None)


@define(eq=False)
class Elicitation:
    """One question from the server."""

    params: types.ElicitRequestParams
    result: types.ElicitResult = field(factory=lambda: types.ElicitResult(action="cancel"))
    settled: anyio.Event = field(factory=anyio.Event)


@define(eq=False)
class Exchange:
    context: ToolContext
    questions: list[Elicitation] = field(factory=list)  # Those that have no answer yet.
    progress: tuple[float, float | None, str | None] | None = None  # Only the latest is kept.
    outcome: ToolOutput | ToolError | None = None
    asked: int = 0
    news: anyio.Semaphore = field(factory=lambda: anyio.Semaphore(0))  # Released at each event.
    _scope: anyio.CancelScope = field(factory=anyio.CancelScope)

    async def run(self, send: Callable[[], Awaitable[ToolOutput]], others: list[Exchange]) -> None:
        """Make the call, and stay among `others` until closed."""
        _current.set(self)
        others.append(self)
        try:
            with self._scope:
                try:
                    self.outcome = await send()
                except ToolError as error:
                    self.outcome = error
                self.news.release()
                await anyio.sleep_forever()
        finally:
            others.remove(self)
            for question in self.questions:
                question.settled.set()

    def close(self) -> None:
        self._scope.cancel()

    def hold(self) -> None:
        """Keep the call open for a while, in case its run is resumed in this process."""
        self._scope.deadline = anyio.current_time() + HELD_SECONDS

    def resume(self, context: ToolContext) -> bool:
        """Take the call up again, if it is this one and the server has not given up on it."""
        if self._scope.cancel_called or self._scope.deadline == math.inf:
            return False
        if (context.view.info.id, context.key) != (self.context.view.info.id, self.context.key):
            return False
        if isinstance(self.outcome, ToolError) or (self.outcome and self.outcome.is_error):
            self.close()
            return False
        self._scope.deadline = math.inf
        return True

    async def report(self, progress: float, total: float | None, message: str | None) -> None:
        self.progress = progress, total, message
        self.news.release()

    async def ask(self, params: types.ElicitRequestParams) -> types.ElicitResult:
        self.questions.append(question := Elicitation(params))
        self.asked += 1
        self.news.release()
        await question.settled.wait()
        return question.result


def asker(open_ones: Collection[Exchange], *, may_guess: bool) -> Exchange | None:
    """The call that the question now being asked belongs to.

    Older protocols do not say which that is. A guess must never show it to another user.
    """
    if (current := _current.get()) in open_ones:
        return current
    running = [each for each in open_ones if each.outcome is None]
    candidates = [each for each in running if not each.questions] or running
    if may_guess and len({each.context.view.info.root for each in candidates}) == 1:
        return candidates[0]
    return None
