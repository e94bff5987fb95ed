"""The state of a session: a fold of its log. It is derived, so it is no part of the format.

The history is always valid to send. A reply with calls waits outside it, in the open turn, until
all its calls have results, and so do messages that arrive meanwhile.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from attrs import Factory, define, field, frozen

from effectagent.domain.agents import Check, Profile
from effectagent.domain.carried import Carried
from effectagent.domain.errors import RunError
from effectagent.domain.history import History, Item
from effectagent.domain.log import Briefing, Delegated, Granted, Marked, SessionInfo, Spawned
from effectagent.domain.messages import NO_USAGE, Source, ToolCall, ToolSpec, Usage
from effectagent.domain.permissions import Access
from effectagent.domain.questions import Question, Ruling

if TYPE_CHECKING:
    from attrs import frozen as _private
else:  # Only the type checker keeps these frozen: at run time, that triples the cost of making one.
    _private = define(unsafe_hash=True)

DEFAULT_WINDOW = 128_000
Changes: TypeAlias = dict[str, Any]  # New values for some fields of a `View`.


@frozen
class Given:
    """A question and its answer."""

    question: Question
    ruling: Ruling


@_private
class OpenCall:
    """A call of the latest reply, until all of its siblings have returned too."""

    key: str
    call: ToolCall
    spec: ToolSpec | None = field(default=None, repr=False)  # None if no such tool was offered.
    started: bool = False
    question: Question | None = None  # The one that waits for an answer.
    asked: int = 0  # How many questions it has had.
    answers: tuple[Given, ...] = ()
    result: Item | None = None
    by: str = ""  # The call that made it, if the reply did not. Such calls come first in the turn.


@_private
class Turn:
    """A reply whose calls do not all have results yet."""

    reply: Item | None = field(default=None, repr=False)
    calls: tuple[OpenCall, ...] = ()
    waiting: tuple[Item, ...] = ()  # Messages that have arrived since.
    paused: tuple[Question, ...] = ()  # What the run has stopped for, its subagents' included.
    check: Check | None = None  # Of its run, while it is set aside.
    requests: tuple[str, ...] = ()  # Those that it serves, while it is set aside.

    def index(self, key: str) -> int | None:
        """Where the call with this key stands. A model's calls are numbered in their order."""
        if (calls := self.calls) and calls[0].key == key:
            return 0
        at = int(number) - 1 if (number := key.rpartition(".")[2]).isdecimal() else -1
        if 0 <= at < len(calls) and calls[at].key == key:
            return at
        return next((at for at, each in enumerate(calls) if each.key == key), None)

    def call(self, key: str) -> OpenCall | None:
        if (calls := self.calls) and calls[0].key == key:  # Nearly always.
            return calls[0]
        return None if (at := self.index(key)) is None else calls[at]


@_private
class Sizing:
    """What the provider has taught us about the window, and about our estimates."""

    drift: int = 0  # What it last counted, less what we had estimated.
    learned: int | None = None  # The window that a refusal named.
    guessed: int | None = None  # The window after a refusal with no number, for this run only.
    refusal: str = ""  # Its words, when it last found a request too long.
    borrowed: int | None = None  # The window of a fallback model, until the next reply.
    compacted: int = 0  # The size of the context just after the last summary.


@_private
class Progress:
    """Whether the current run is getting anywhere."""

    attempts: int = 0  # Automatic compactions since the last reply.
    silences: int = 0  # Empty replies in a row.
    nudge: str = ""  # What the runtime has told the model since its last reply.
    repairs: int = 0  # Drafts that were sent back.


@frozen(slots=False)
class View:
    """A session as it is now, worked out from its log. It never changes once you have it.

    A tool gets one as `context.view`, and a program from `Sessions.view`. Never build one yourself.
    Members that the API reference leaves out are private.

    Attributes:
        info: The session's id, owner and title.
        length: How many entries the log has.
        source: Which agent the session belongs to.
        profile: The settings that it runs with, your `labels` among them.
        history: What the model sees, as a sequence of `Item`. After a compaction it is shorter than
            the conversation. A reply joins it once all of its calls have results.
        summary: The latest summary. It is empty before the first compaction.
        pins: The notes that tools have pinned, by name.
        state: Each `State` that was ever changed, by name, as JSON data. `State.of` gives a copy
            of one, with its type.
        pending: The mark of a compaction that is due, if there is one.
        answer: The text of the current run's answer, once it has one.
        failure: Why the current run failed, if it did.
        steps: How many replies the model has given in the current run.
        compactions: How many summaries the current run has made.
        usage: What the current run has taken, with its subagents.
        spent: What this session alone has taken, over all of its runs.
    """

    info: SessionInfo
    length: int = 0
    source: Source = Source()
    profile: Profile = Profile()
    briefing: Briefing = field(default=Briefing("", (), DEFAULT_WINDOW, 0), repr=False)
    briefed: bool = False  # The briefing is fresh for this run.
    history: History = field(default=Factory(History), repr=False)
    turn: Turn = Turn()
    parked: tuple[Turn, ...] = ()  # Turns that are set aside, the oldest first.
    sizing: Sizing = Sizing()
    progress: Progress = Progress()

    # What a compaction carries over.
    requests: tuple[str, ...] = ()  # Ids of the user's messages since the last answer.
    summary: str = field(default="", repr=False)
    pins: Mapping[str, str] = field(factory=dict, hash=False, repr=False)
    carried: Carried = field(default=Carried(), repr=False)
    pending: Marked | None = None
    floor: int = 0  # `recall` reaches no entry up to here.

    # The whole session.
    grants: tuple[Granted, ...] = ()
    rewound: frozenset[str] = frozenset()  # Ids of the messages that rewinds have taken back.
    state: Mapping[str, Any] = field(factory=dict, hash=False, repr=False)
    changed: Mapping[str, int] = field(factory=dict, hash=False, repr=False)  # Their positions.
    saw: Mapping[str, int] = field(factory=dict, hash=False, repr=False)  # See `Changed.by`.
    delegated: tuple[Delegated, ...] = ()  # By the calls that have no result yet.
    jobs: tuple[Spawned, ...] = ()  # Those whose end is not in the log.
    unsure: frozenset[Access] = frozenset()  # Calls that may or may not have taken effect.
    spawned: int = 0  # How many jobs it has had.
    replies: int = 0
    spent: Usage = NO_USAGE
    unreported: int = 0  # An estimate of the tokens of replies that came with no usage.

    # The current run.
    draft: str | None = None  # A reply that is the answer once it has passed `profile.check`.
    answer: str | None = None
    failure: RunError | None = None
    reopened: bool = False  # A message has come since this run gave its answer, or before any run.
    recent: tuple[int, ...] = field(default=(), repr=False)  # A digest of each recent step.
    repeats: int = 1  # How many times in a row the latest step, or cycle of steps, has happened.
    steps: int = 0
    compactions: int = 0
    usage: Usage = NO_USAGE

    @property
    def calls(self) -> tuple[OpenCall, ...]:
        return self.turn.calls

    @property
    def is_emptied(self) -> bool:
        """Whether every turn was rewound, so that the session has nothing left to finish."""
        return bool(self.rewound) and not self.history

    @property
    def awaits_jobs(self) -> bool:
        """Whether the model has had its say, and only its subagents keep the run from ending."""
        return self.history.ends_in_reply and not self.calls and any(job.task for job in self.jobs)

    @property
    def tokens(self) -> int:
        """The size of the next request: what the provider last counted, plus estimates."""
        return self.briefing.tokens + self.history.tokens + self.sizing.drift

    @property
    def window(self) -> int:
        """The most tokens that a request may take, as far as is known."""
        sizing = self.sizing
        return sizing.borrowed or sizing.guessed or sizing.learned or self.briefing.window

    @property
    def status(self) -> Literal["done", "failed", "paused", "open"]:
        """Whether the latest run has answered, has failed, waits for a person, or can go on."""
        if self.failure is not None:
            return "failed"
        waits = any(c.question for c in self.calls) or (self.delegated and self.turn.paused)
        if waits or (self.parked and self.answer is not None):
            return "paused"
        return "open" if self.answer is None else "done"

    def but(self, changes: Changes) -> View:
        """`evolve` at a tenth of the cost, since every entry makes a new view."""
        changed = object.__new__(View)
        object.__setattr__(changed, "__dict__", self.__dict__ | changes)
        return changed
