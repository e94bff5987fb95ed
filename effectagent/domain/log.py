"""A session is an append-only log of these entries. Their fields are the stored format."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any, TypeAlias

from attrs import field, frozen

from effectagent.domain.agents import Profile
from effectagent.domain.carried import Notes
from effectagent.domain.checkpoints import Snapshot
from effectagent.domain.errors import RunError
from effectagent.domain.events import JobStatus
from effectagent.domain.messages import (
    NO_USAGE,
    Reply,
    ToolResult,
    ToolSpec,
    Usage,
    UserMessage,
    clean,
)
from effectagent.domain.permissions import Access, Rule
from effectagent.domain.questions import Question, Ruling


@frozen
class SessionInfo:
    id: str
    root: str
    parent: str | None = None
    title: str = field(default="", converter=clean)
    workspace: str = field(default="", converter=clean)
    created: float = 0.0
    updated: float = field(default=0.0, eq=False)  # Of the last entry. The store fills it in.
    owner: str | None = None  # Whose it is. A subagent's session has its root's owner.


@frozen
class Briefing:
    """What every request starts with."""

    system: str = field(converter=clean)
    tools: tuple[ToolSpec, ...]
    window: int
    tokens: int

    @cached_property
    def by_name(self) -> Mapping[str, ToolSpec]:
        return {tool.name: tool for tool in self.tools}


@frozen
class Configured:
    profile: Profile


@frozen
class Began:
    """A run starts: its counts are zero, and an earlier failure is past."""


@frozen
class Briefed:
    briefing: Briefing | None = None  # None: as before.


@frozen
class Found:
    """A search found these tools. With none, it says only that the tools on offer have changed."""

    names: tuple[str, ...] = ()


@frozen
class Prompted:
    message: UserMessage


@frozen
class Nudged:
    """The runtime speaks to the model."""

    text: str


@frozen
class Replied:
    reply: Reply
    seen: int  # How long the log was when the request was built.
    wrap_up: bool = False  # The last word at the step limit, which is no answer.
    starts: bool = False  # Stands for a `Started` of its only call, which saves a write.


@frozen
class Started:
    """A call is about to run."""

    key: str


@frozen
class Returned:
    """A tool's result, whole."""

    key: str
    result: ToolResult
    pins: Mapping[str, str] = field(factory=dict, hash=False)
    protected: bool = False
    usage: Usage = NO_USAGE


@frozen
class Asked:
    question: Question


@frozen
class Answered:
    """A person's answer. It counts only if its question is still open."""

    key: str
    decision: Ruling
    number: int = 0  # The question's.
    question: Question | None = None  # For one that was answered at once, and so has no `Asked`.


@frozen
class SetAside:
    """The open calls wait out of the model's sight, so that it can answer a new message."""


@frozen
class TakenUp:
    """The calls that were set aside with this one are open again."""

    key: str


@frozen
class Accepted:
    """The last reply has passed its checks, so it is the run's answer."""


@frozen
class Suspended:
    """The run has stopped until these questions, which may be its subagents', are answered."""

    session: str  # Its id at the time, so that a fork can tell the questions as its own.
    questions: tuple[Question, ...]


@frozen
class Granted:
    """Someone said "always". Kept in the root session, for its whole tree."""

    accesses: tuple[Access, ...]
    rules: tuple[Rule, ...] = ()  # From `Approve.allow`.


@frozen
class Refused:
    """The provider refused a request as too long, which shows the real window."""

    window: int
    guessed: bool = False  # It gave no number, so this holds for one run only.
    message: str = ""
    borrowed: bool = False  # The window is a fallback model's, so this holds until the next reply.


@frozen
class Marked:
    """A compaction is due."""

    auto: bool
    overflow: bool = False
    focus: str = field(default="", converter=clean)


@frozen
class Unmarked:
    """The compaction that was due will not happen."""


@frozen
class Hidden:
    """The model now sees placeholders for these results, long arguments or rejected prompts."""

    ids: tuple[str, ...]
    notes: Notes | None = field(default=None, repr=False)


@frozen
class Summarized:
    """A compaction: the model now sees `summary`, the entries in `keep`, and all after `seen`."""

    summary: str = field(converter=clean)
    keep: tuple[str, ...]
    seen: int
    notes: Notes | None = field(default=None, repr=False)


@frozen
class Spent:
    """A model call that is no part of the conversation, such as a summary."""

    usage: Usage


@frozen
class Ended:
    """The run failed."""

    error: RunError


@frozen
class Spawned:
    """A call has started a background job: a command or, with a `task`, a subagent."""

    key: str
    description: str = field(converter=clean)
    agent: str = ""
    task: str = ""

    @property
    def id(self) -> str:
        """What the model calls the job. It is also the id of that call's result."""
        return f"t{self.key}"


@frozen
class Reaped:
    """A job has ended. The model is told the `notice`, unless there is none."""

    key: str
    status: JobStatus
    detail: str = field(converter=clean)
    notice: str = field(default="", converter=clean)
    usage: Usage = NO_USAGE  # A subagent's.


@frozen
class Checkpointed:
    """The workspace just before a call that may write, or, if `done`, just after it."""

    call: str  # The same in both of its marks.
    snapshot: Snapshot
    done: bool


@frozen
class Restoring:
    """A rewind is about to take the workspace from `snapshot` to these states of its paths."""

    snapshot: Snapshot
    planned: Mapping[str, str] = field(hash=False)
    redo: bool = False


@frozen
class Rewound:
    """The session is again as it was after `to` entries. What it has spent stays spent."""

    to: int
    redo: bool = False  # It takes an earlier rewind back.


class Own:
    """The base for entries of your own, which are attrs classes or dataclasses.

    Every store and export keeps them, and the model never sees them. One is stored under the name
    of its module and class. A program that has not imported that class reads it as `Unknown`.
    """

    __slots__ = ()


@frozen
class Unknown(Own):
    """An entry of someone's own that this program has no class for. It is kept as it is."""

    kind: str
    data: Mapping[str, Any] = field(hash=False)


Entry: TypeAlias = (
    Configured
    | Began
    | Briefed
    | Found
    | Prompted
    | Nudged
    | Replied
    | Started
    | Returned
    | Asked
    | Answered
    | Granted
    | Refused
    | Marked
    | Unmarked
    | Hidden
    | Summarized
    | Spent
    | Ended
    | Suspended
    | SetAside
    | TakenUp
    | Accepted
    | Spawned
    | Reaped
    | Checkpointed
    | Restoring
    | Rewound
    | Own
)


class Sound(dict[str, Entry]):
    """Entries that the loop has made valid, so that no guard need fold them on trial."""


@frozen
class Record:
    """An entry as stored. A second record with the same id is ignored, so writes can be retried."""

    id: str
    entry: Entry
    time: float = 0.0
    tokens: int = 0  # The estimate for the message that the entry adds, made once.


__all__ = [
    "Answered",
    "Asked",
    "Began",
    "Briefed",
    "Configured",
    "Ended",
    "Entry",
    "Granted",
    "Hidden",
    "Marked",
    "Nudged",
    "Own",
    "Prompted",
    "Refused",
    "Replied",
    "Returned",
    "Rewound",
    "Spent",
    "Started",
    "Summarized",
    "Unknown",
    "Unmarked",
]
