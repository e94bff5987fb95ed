"""Expected failures. They are values: comparable, storable, and returned rather than raised."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from attrs import field, frozen

from effectagent.domain.messages import clean
from effectagent.domain.questions import Question

Guarantee: TypeAlias = Literal["valid request", "active request", "sound summary", "progress"]


class _Value(Exception):
    _is_failure = True  # Raising one is the same as failing with it.

    def __reduce__(self) -> tuple[Any, ...]:
        """An exception would copy and pickle only its positional arguments."""
        return _blank, (type(self),), self.__getstate__()


def _blank(kind: type[Exception]) -> Exception:
    return kind.__new__(kind)


@frozen(auto_exc=False)
class RunError(_Value):
    """The base of every reason why a run gave no answer.

    A run returns it as a `Failure`, and awaiting an operation raises it. The session is whole, so
    `Agent.resume` can go on with it.

    Attributes:
        message: What went wrong, in words for a person.
        session: The id of the session, if the run got as far as having one.
    """

    message: str = field(converter=clean)
    session: str = field(default="", kw_only=True, eq=False)

    def __str__(self) -> str:
        return self.message


@frozen(auto_exc=False)
class ModelError(RunError):
    """A call to the model failed.

    Attributes:
        kind: The cause. "invalid", "auth" and "quota" are permanent, and the others may pass.
        retry_after: The seconds that the provider asked us to wait, if it said.
        final: Trying again is no use, whatever the kind.
    """

    kind: Literal[
        "invalid", "auth", "quota", "rate_limit", "server", "connection", "unreachable", "timeout"
    ] = "invalid"
    retry_after: float | None = None
    final: bool = field(default=False, kw_only=True)

    @property
    def transient(self) -> bool:
        """Whether the same request may succeed later."""
        return not self.final and self.kind not in ("invalid", "auth", "quota")


@frozen(auto_exc=False)
class ContextOverflow(ModelError):
    """The provider refused the request as too long. The loop then compacts, and tries again.

    `limit` is the real window in tokens, if the provider named it.
    """

    limit: int | None = field(default=None, kw_only=True)
    model: str = field(default="", kw_only=True, eq=False)  # Set if a fallback model refused.


@frozen(auto_exc=False)
class ModelRefused(ModelError):
    """The model declined, or the provider's filter stopped it, after it had written `text`.

    None of its calls was run.
    """

    text: str = field(default="", kw_only=True)


@frozen(auto_exc=False)
class BudgetExceeded(ModelError):
    """The session and its subagents have spent what they may."""


@frozen(auto_exc=False)
class StoreError(RunError):
    """The store cannot be read or written."""


@frozen(auto_exc=False)
class SessionNotFound(StoreError):
    """No session has that id, or it belongs to another owner."""

    @classmethod
    def of(cls, session: str) -> SessionNotFound:
        """The error, in the same words for a missing session and for somebody else's."""
        return cls(f"there is no session {session!r}")


@frozen(auto_exc=False)
class InvalidCursor(StoreError):
    """The cursor does not come from an event of this session, or from a page of sessions."""


@frozen(auto_exc=False)
class SessionBusy(StoreError):
    """Another run holds the session. A session has one writer at a time."""


@frozen(auto_exc=False)
class QuestionClosed(StoreError):
    """The answer was not stored: the question has a different one, or its run has moved on."""


@frozen(auto_exc=False)
class InvalidAnswer(StoreError):
    """The answer does not fit its question. Nothing is stored, and the question stays open."""


@frozen(auto_exc=False)
class CompactionError(RunError):
    """The context could not be made smaller. The history is as it was."""


@frozen(auto_exc=False)
class TooLarge(CompactionError):
    """A `part` that no compaction can shrink does not fit the window."""

    part: Literal["system prompt", "request"] = "request"


@frozen(auto_exc=False)
class GuaranteeBroken(RunError):
    """A service or a layer would have broken this `guarantee` of the loop. The log is whole."""

    guarantee: Guarantee = "valid request"


@frozen(auto_exc=False)
class BadCompaction(GuaranteeBroken, CompactionError):
    """A compaction would have broken a guarantee. Callers may catch it as either kind."""


@frozen(auto_exc=False)
class StepLimit(RunError):
    """The run has made `max_steps` model calls. `text` is what it said when told to wrap up."""

    text: str = ""


@frozen(auto_exc=False)
class Stuck(RunError):
    """The model repeats itself, or keeps saying nothing."""


@frozen(auto_exc=False)
class InvalidOutput(RunError):
    """The model's last attempt, `text`, was still invalid after all of the `output_retries`."""

    text: str = ""


@frozen(auto_exc=False)
class Paused(RunError):
    """The run has stopped to wait. Answer with `Agent.decide`, and then call `Agent.resume`.

    It waits for these `questions`, its subagents' among them, or for `children`, which are the
    sessions of subagents that run elsewhere.
    """

    questions: tuple[Question, ...] = ()
    children: tuple[str, ...] = ()

    def _joined(self, others: Sequence[Paused]) -> Paused:
        """What `gather` fails with, when these branches of it have paused too."""
        if not others or isinstance(self, Waiting):  # A tool asks one question at a time.
            return self
        pauses = (self, *others)
        questions = tuple(question for each in pauses for question in each.questions)
        children = tuple(child for each in pauses for child in each.children)
        return Paused("; ".join(map(str, pauses)), questions, children, session=self.session)


@frozen(auto_exc=False)
class Waiting(Paused):
    """A running tool has a question of its own, and stops until it is answered."""


@frozen(auto_exc=False)
class ToolError(_Value):
    """Raise it in a tool to give the model an error result. The run goes on.

    The model is told the `message`, so say there what it should do differently.
    """

    message: str

    def __str__(self) -> str:
        return self.message


@frozen(auto_exc=False)
class Retry(ToolError):
    """Raise it in a validator to send the answer back. The model is told the message."""
