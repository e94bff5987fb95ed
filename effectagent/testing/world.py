"""Doubles for the rest of the world, and an interpreter made of them."""

from collections.abc import Mapping
from typing import Literal

from attrs import define

from effectagent.backends.runtimes.simulation import EPOCH, is_assertion
from effectagent.backends.stores.memory import MemoryStore
from effectagent.domain import Question, Ruling
from effectagent.kernel import Effect, Interpreter, around, effect, mistake, provide
from effectagent.layers import retry
from effectagent.presets import core
from effectagent.services import Files, Model, Shell, Store
from effectagent.services.seams import Bugs
from effectagent.testing.system import MemoryFiles, ScriptedShell


@define
class ManualClock:
    """A `Clock` on which sleeping takes no time, under any runtime.

    Attributes:
        time: The time now, in seconds since the epoch. Set it to move the clock.
    """

    time: float = EPOCH

    @effect
    def now(self) -> float:
        return self.time

    @effect
    def sleep(self, seconds: float) -> None:
        self.time += seconds


class ScriptedApproval:
    """An `Approval` that gives these decisions in turn, and "no" once they have run out.

    Attributes:
        questions: Every `Question` that it was asked, in order.
    """

    def __init__(self, *decisions: Ruling | Literal["pause"]) -> None:
        self.questions: list[Question] = []
        self._decisions = iter(decisions)

    @effect
    def ask(self, question: Question) -> Ruling | Literal["pause"]:
        self.questions.append(question)
        return next(self._decisions, "no")


@around(Bugs.report)
def _asserting(inner: Bugs, message: str, error: BaseException) -> Effect[None]:
    """A test's `assert` in a tool must fail the test, and not become a result for the model."""
    if is_assertion(error):
        raise mistake(error)
    return inner.report(message, error)


def doubles(
    model: Model,
    *,
    files: MemoryFiles | Mapping[str, str | bytes] | None = None,
    shell: ScriptedShell | None = None,
    store: Store | None = None,
) -> Interpreter:
    """An interpreter for tests: the real agent loop, with retries, in a world that is in memory.

    It does no I/O, so `run_pure` can run it.

    Args:
        model: The model, usually a `ScriptedModel`.
        files: The workspace's files, by path.
        shell: Answers the `bash` tool. By default, every command fails.
        store: Keeps the sessions. The default is a new `MemoryStore`.
    """
    return core().add(
        provide(Model).value(model),
        provide(Store).value(store or MemoryStore()),
        provide(Files).value(files if isinstance(files, MemoryFiles) else MemoryFiles(files or {})),
        provide(Shell).value(shell or ScriptedShell({})),
        retry(),
        _asserting,
    )
