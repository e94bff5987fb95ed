"""Expected failures. They are values: comparable, storable, and returned rather than raised."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

from attrs import field, frozen

from effectagent.domain.messages import clean
from effectagent.domain.questions import Question

Guarantee: TypeAlias = Literal["valid request", "active request", "sound summary", "progress"]


class _Value(Exception):
    def __reduce__(self) -> tuple[Any, ...]:
        """An exception would copy and pickle only its positional arguments."""
        return _blank, (type(self),), self.__getstate__()


def _blank(kind: type[Exception]) -> Exception:
    return kind.__new__(kind)


@frozen(auto_exc=False)
class RunError(_Value):
    """Why a run gave no answer. Its session is whole, and can be resumed."""

    message: str = field(converter=clean)
    session: str = field(default="", kw_only=True, eq=False)

    def __str__(self) -> str:
        return self.message


@frozen(auto_exc=False)
class ModelError(RunError):
    kind: Literal[
        "invalid", "auth", "quota", "rate_limit", "server", "connection", "unreachable", "timeout"
    ] = "invalid"
    retry_after: float | None = None
    final: bool = field(default=False, kw_only=True)  # Trying again is no use, whatever the kind.

    @property
    def transient(self) -> bool:
        """Whether the same request may succeed later."""
        return not self.final and self.kind not in ("invalid", "auth", "quota")


@frozen(auto_exc=False)
class ContextOverflow(ModelError):
    """The provider refused the request as too long."""

    limit: int | None = field(default=None, kw_only=True)
    model: str = field(default="", kw_only=True, eq=False)  # Set if a fallback model refused.


@frozen(auto_exc=False)
class ModelRefused(ModelError):
    """The model declined, or the provider's filter stopped it. None of its calls was run."""

    text: str = field(default="", kw_only=True)  # What it had written by then.


@frozen(auto_exc=False)
class BudgetExceeded(ModelError):
    """The session and its subagents have spent what they may."""


@frozen(auto_exc=False)
class StoreError(RunError):
    """The store cannot be read or written."""


@frozen(auto_exc=False)
class SessionNotFound(StoreError):
    """No session has that id."""


@frozen(auto_exc=False)
class InvalidCursor(StoreError):
    """The cursor does not come from an event of this session."""


@frozen(auto_exc=False)
class SessionBusy(StoreError):
    """Another writer holds the session."""


@frozen(auto_exc=False)
class QuestionClosed(StoreError):
    """The answer does not count: the question has another, or its run has moved on."""


@frozen(auto_exc=False)
class InvalidAnswer(StoreError):
    """The answer does not fit its question. Nothing is stored, and the question stays open."""


@frozen(auto_exc=False)
class CompactionError(RunError):
    """The context could not be made smaller. The history is as it was."""


@frozen(auto_exc=False)
class TooLarge(CompactionError):
    """Something that no compaction can shrink does not fit the window."""

    part: Literal["system prompt", "request"] = "request"


@frozen(auto_exc=False)
class GuaranteeBroken(RunError):
    """A service or a layer did something that the loop does not allow. `guarantee` says what."""

    guarantee: Guarantee = "valid request"


@frozen(auto_exc=False)
class BadCompaction(GuaranteeBroken, CompactionError):
    """A compaction would have broken a guarantee. Callers may catch it as either kind."""


@frozen(auto_exc=False)
class StepLimit(RunError):
    text: str = ""  # What the model said when told to wrap up.


@frozen(auto_exc=False)
class Stuck(RunError):
    """The model repeats itself, or keeps saying nothing."""


@frozen(auto_exc=False)
class InvalidOutput(RunError):
    """The answer never took the shape that was asked for."""

    text: str = ""


@frozen(auto_exc=False)
class Paused(RunError):
    """The run waits for answers, or for subagents that run elsewhere."""

    questions: tuple[Question, ...] = ()
    children: tuple[str, ...] = ()


@frozen(auto_exc=False)
class Waiting(Paused):
    """A running tool has a question of its own, and stops until it is answered."""


@frozen(auto_exc=False)
class ToolError(_Value):
    """Goes to the model as an error result, so say what to do differently."""

    message: str

    def __str__(self) -> str:
        return self.message


@frozen(auto_exc=False)
class Retry(ToolError):
    """Raise it in a validator to send the answer back. The model is told the message."""
