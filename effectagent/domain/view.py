"""The state of a session: a fold of its log. It is derived, so it is no part of the format."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from attrs import Factory, field, frozen

from effectagent.domain.agents import Profile
from effectagent.domain.errors import RunError
from effectagent.domain.history import History, Item
from effectagent.domain.log import Briefing, Marked, SessionInfo
from effectagent.domain.messages import NO_USAGE, Source, ToolCall, Usage
from effectagent.domain.permissions import Access, Decision, Question

DEFAULT_WINDOW = 128_000


@frozen(slots=False)
class OpenCall:
    """A call of the latest reply, until all of its siblings have returned too."""

    key: str
    call: ToolCall
    started: bool = False
    question: Question | None = None
    decision: Decision | None = None
    result: Item | None = None


@frozen(slots=False)
class View:
    """A session as it is now. Get one from `Sessions`; never build one.

    Public: `info`, `length`, `source`, `profile`, `history`, `summary`, `pins`, `pending`,
    `answer`, `failure`, `status`, `steps`, `compactions`, `usage`, `spent`, `tokens`, `window`.
    """

    info: SessionInfo
    length: int = 0  # Entries folded so far.
    source: Source = Source()
    profile: Profile = Profile()
    briefing: Briefing = field(default=Briefing("", (), DEFAULT_WINDOW, 0), repr=False)
    briefed: bool = False  # The briefing is fresh for this run.
    learned_window: int | None = None
    guessed_window: int | None = None  # For this run only.
    refusal: str = ""  # The provider's words, when it last found a request too long.

    # The history is always valid to send. A reply with calls waits outside it for their results,
    # and so do messages that arrive meanwhile.
    history: History = field(default=Factory(History), repr=False)
    reply: Item | None = field(default=None, repr=False)
    calls: tuple[OpenCall, ...] = ()
    waiting: tuple[Item, ...] = ()
    drift: int = 0  # What the provider last counted, less what we had estimated.

    # What a compaction carries over.
    requests: tuple[str, ...] = ()  # Ids of the user's messages since the last answer.
    summary: str = field(default="", repr=False)
    pins: Mapping[str, str] = field(factory=dict, hash=False, repr=False)
    pending: Marked | None = None
    attempts: int = 0  # Automatic compactions since the last reply.
    floor: int = 0  # `recall` reaches no entry up to here.

    grants: tuple[Access, ...] = ()
    replies: int = 0
    spent: Usage = NO_USAGE  # By this session alone, over all its runs.
    unreported: int = 0  # An estimate of the tokens of replies that came with no usage.

    # The current run.
    answer: str | None = None
    failure: RunError | None = None
    reopened: bool = False  # A message has come since this run gave its answer.
    steps: int = 0
    compactions: int = 0
    usage: Usage = NO_USAGE  # With its subagents'.
    silences: int = 0  # Empty replies in a row.
    recent: tuple[int, ...] = field(default=(), repr=False)  # A digest of each recent step.
    nudge: str = ""  # What the runtime has told the model since its last reply.

    @property
    def tokens(self) -> int:
        """The size of the next request: the last reported usage, and estimates for the rest."""
        return self.briefing.tokens + self.history.tokens + self.drift

    @property
    def window(self) -> int:
        return self.guessed_window or self.learned_window or self.briefing.window

    @property
    def status(self) -> Literal["done", "failed", "paused", "open"]:
        if self.failure is not None:
            return "failed"
        if any(c.question and not (c.decision or c.result) for c in self.calls):
            return "paused"
        return "open" if self.answer is None else "done"

    def but(self, changes: dict[str, Any]) -> View:
        """`evolve` at a tenth of the cost, since every entry makes a new view."""
        changed = object.__new__(View)
        object.__setattr__(changed, "__dict__", self.__dict__ | changes)
        return changed
