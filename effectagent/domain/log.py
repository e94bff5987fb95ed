"""A session is an append-only log of these entries. Their fields are the stored format."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, TypeAlias, get_args

from attrs import field, frozen

from effectagent.domain.agents import Profile
from effectagent.domain.carried import Notes as Notes
from effectagent.domain.carried import Term as Term
from effectagent.domain.errors import RunError
from effectagent.domain.events import JobStatus
from effectagent.domain.messages import (
    NO_USAGE,
    AssistantMessage,
    Reply,
    ToolCall,
    ToolResult,
    ToolSpec,
    Usage,
    UserMessage,
    clean,
)
from effectagent.domain.permissions import Access, Rule
from effectagent.domain.questions import Question, Ruling

_FROM_CALL = re.compile(r"u(\d+)\.\d+").fullmatch


@frozen
class SessionInfo:
    """What a store knows of a session, apart from its log.

    Attributes:
        id: The session's id.
        root: The session that the user started. For that session, it is the same as `id`.
        parent: The session that started this one, if it is a subagent's.
        title: A short name, taken from the first prompt.
        workspace: The folder that the session works in.
        created: When it was made, in seconds since the epoch.
        updated: When its last entry was stored. The store fills this in.
        owner: Whose it is. A subagent's session has its root's owner.
    """

    id: str
    root: str
    parent: str | None = None
    title: str = field(default="", converter=clean)
    workspace: str = field(default="", converter=clean)
    created: float = 0.0
    updated: float = field(default=0.0, eq=False)
    owner: str | None = None

    @property
    def is_subagents(self) -> bool:
        """Whether another session has started this one."""
        return self.parent is not None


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
    """The session's settings are those of `profile` from here on."""

    profile: Profile


@frozen
class Began:
    """A run starts. Its counts go back to zero, and an earlier failure no longer counts."""


@frozen
class Briefed:
    """The `briefing` was made: the system prompt, the tools, their size and the window.

    None means that nothing has changed.
    """

    briefing: Briefing | None = None


@frozen
class Changed:
    """A `State` has changed. `State.update` writes this entry.

    Attributes:
        name: The name of the state.
        patch: The change, as the operations "add", "replace" and "remove" of JSON Patch.
        after: The position of the change that this one builds on, or 0. If another has come in
            between, this entry does nothing. With None, it always counts.
        seen: How many entries the log had when the change was worked out.
        note: What every summary is to repeat of this state. None leaves that as it is.
        rebrief: The system prompt and the list of tools must be made again.
        by: The key of this session's call that made it, and the position that it saw states at.
    """

    name: str
    patch: tuple[Mapping[str, Any], ...] = field(default=(), hash=False)
    after: int | None = None
    seen: int = 0
    note: str | None = None
    rebrief: bool = False
    by: tuple[str, int] | None = None


@frozen
class Prompted:
    """The user has sent a `message`, with any attachments."""

    message: UserMessage


@frozen
class Nudged:
    """The runtime has told the model this `text`, which is no part of the chat history."""

    text: str


@frozen
class Replied:
    """The model has replied.

    Attributes:
        reply: The whole reply.
        seen: How many entries the log had when the request was built.
        wrap_up: The reply is the model's last word at the step limit, and so is no answer.
        starts: The entry also stands for a `Started` of its only call, which saves a write.
    """

    reply: Reply
    seen: int
    wrap_up: bool = False
    starts: bool = False


@frozen
class Called:
    """A program has made a call, where a model would have replied with one.

    It is open until its `Returned`, and may ask questions meanwhile. No model sees it.

    Attributes:
        key: The call's place in the program.
        call: Its name and its arguments.
        started: The entry also stands for a `Started`.
        by: The key of the call that made it, if the program is a tool's.
    """

    key: str
    call: ToolCall
    started: bool = False
    by: str = ""


@frozen
class Delegated:
    """A call has begun a run in another session, whose questions and usage are then its own.

    Attributes:
        key: The call's place in its session.
        path: The run's place in that call.
        child: The other session.
        after: How many entries that had before.
        parent: This session's id at the time, so that a fork can tell its own copy of the child.
        usage: What the run has taken so far. It counts when the call returns.
    """

    key: str
    path: str
    child: str
    after: int
    parent: str
    usage: Usage = NO_USAGE


@frozen
class Started:
    """A tool call is about to run. After a crash, this shows that it may have run.

    `key` is the call's place in the session. "12.1" is the first call of the twelfth reply.
    """

    key: str


@frozen
class Returned:
    """A tool call has given its result.

    Attributes:
        key: The call's place in the session.
        result: The whole result, even if the model sees only a part.
        pins: The notes that the tool pinned, as in `ToolOutput`.
        protected: The result is never pruned.
        usage: What the tool spent on models.
        is_text: As in `ToolOutput`, if a program made the call.
    """

    key: str
    result: ToolResult
    pins: Mapping[str, str] = field(factory=dict, hash=False)
    protected: bool = False
    usage: Usage = NO_USAGE
    is_text: bool = False


@frozen
class Asked:
    """A tool call waits for a person to answer its `question`."""

    question: Question


@frozen
class Answered:
    """A person has given a `decision` for the call at `key`. It counts if the question is open."""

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
    """The last reply has passed its checks, or a program, which has none, gives its `answer`."""

    answer: str | None = None


@frozen
class Suspended:
    """The run has stopped until these questions, which may be its subagents', are answered."""

    session: str  # Its id at the time, so that a fork can tell the questions as its own.
    questions: tuple[Question, ...]


@frozen
class Granted:
    """A person has allowed these `accesses` "always". The root keeps this for its whole tree."""

    accesses: tuple[Access, ...]
    rules: tuple[Rule, ...] = ()  # From `Approve.allow`.


@frozen
class Refused:
    """The provider refused a request as too long, which shows the real window.

    Attributes:
        window: The window to use from here on, in tokens.
        guessed: The provider gave no number, so the window holds for this run only.
        message: What the provider said.
        silent: It gave no error, but cut the request to that size.
    """

    window: int
    guessed: bool = False
    message: str = ""
    borrowed: bool = False  # The window is a fallback model's, so this holds until the next reply.
    silent: bool = False


@frozen
class Shed:
    """The provider refused the pictures with this `message`, so the oldest `count` are hidden."""

    count: int
    message: str = ""


@frozen
class Marked:
    """A compaction is due. `Compaction.create` stores this, and `process` acts on it.

    `auto`, `overflow` and `focus` are the arguments of `create`.
    """

    auto: bool
    overflow: bool = False
    focus: str = field(default="", converter=clean)


@frozen
class Unmarked:
    """The compaction that was due will not happen."""


@frozen
class Hidden:
    """A prune: the model now sees placeholders for the entries with these `ids`.

    Those are results, replies with long arguments, and prompts that the provider rejected.
    """

    ids: tuple[str, ...]
    notes: Notes | None = field(default=None, repr=False)


@frozen
class Summarized:
    """A compaction: the model now sees a summary in place of older messages.

    Attributes:
        summary: The text that stands for what was dropped.
        keep: The ids of the older entries that the model still sees as they are.
        seen: How many entries the log had when the summary was begun. All later ones stay too.
    """

    summary: str = field(converter=clean)
    keep: tuple[str, ...]
    seen: int
    notes: Notes | None = field(default=None, repr=False)


@frozen
class Spent:
    """A model call outside the conversation, such as for a summary, has taken this `usage`.

    With `below`, a child session made the call, so that one's log counts it as spent.
    """

    usage: Usage
    below: bool = False


@frozen
class Ended:
    """The run has failed with this `error`."""

    error: RunError


@frozen
class Spawned:
    """A call has started a job, which goes on beside the steps. `Background` looks after it.

    Attributes:
        key: The place of the call.
        description: What the job does.
        agent: The name of the subagent that does it, if one does.
        task: That subagent's session, below this one. The run has no answer until such a job ends.
    """

    key: str
    description: str = field(converter=clean)
    agent: str = ""
    task: str = ""

    @property
    def id(self) -> str:
        """What the model calls the job. It is also the id of that call's result."""
        return f"t{self.key}"

    def __str__(self) -> str:
        doer = f"the subagent {self.agent}" if self.task else "command"
        return f"{self.id} ({doer}: {self.description})"

    def notice(self, detail: str, text: str = "") -> str:
        """The words that tell the model of the job's end, with what the job has to say."""
        said = f"[Not from the user: the background job {self} {detail}.]"
        return said + (text and f"\n{text}") + (self.task and f"\n\n[task_id: {self.task}]")


@frozen
class Reaped:
    """A job has ended.

    Attributes:
        key: The place of the call that started it.
        status: "done", "failed", "stopped" or "lost".
        detail: How it ended, in words.
        notice: What the model is told, if anything.
        usage: What its subagent has taken.
    """

    key: str
    status: JobStatus
    detail: str = field(converter=clean)
    notice: str = field(default="", converter=clean)
    usage: Usage = NO_USAGE


@frozen
class Rewound:
    """The session is back `to` where it was after so many entries. What it spent stays spent.

    With `redo`, this entry takes an earlier rewind back.
    """

    to: int
    redo: bool = False


class Own:
    """The base for entries of your own, which are attrs classes or dataclasses.

    Every store and export keeps them, and the model never sees them. One is stored under the name
    of its module and class. A program that has not imported that class reads it as `Unknown`.
    """

    __slots__ = ()


@frozen
class Unknown(Own):
    """An `Own` entry of a `kind` that this program has no class for. Its `data` stays JSON."""

    kind: str
    data: Mapping[str, Any] = field(hash=False)


Entry: TypeAlias = (
    Configured
    | Began
    | Briefed
    | Changed
    | Prompted
    | Nudged
    | Replied
    | Called
    | Delegated
    | Started
    | Returned
    | Asked
    | Answered
    | Granted
    | Refused
    | Shed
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
    | Rewound
    | Own
)
"""Anything that a log can hold. Some kinds are private, so skip those that you do not know."""


class Sound(dict[str, Entry]):
    """Entries that their writer has made valid, so that no guard need fold them on trial."""

    __slots__ = ()


@frozen
class Record:
    """A log entry as a store keeps it.

    Attributes:
        id: Unique in the session. A second record with the same id is ignored, so a write can be
            repeated safely.
        entry: What happened.
        time: When it was stored, in seconds since the epoch.
        tokens: The estimated size of the message that the entry adds.
    """

    id: str
    entry: Entry
    time: float = 0.0
    tokens: int = 0

    @property
    def prompted_by(self) -> int:
        """For a subagent's prompt, the number of its parent's reply that gave it. Otherwise 0."""
        return int(found[1]) if (found := _FROM_CALL(self.id)) else 0


# A user's store may pickle entries. A field that these have gained since gets its default.
_PARTS = (Access, AssistantMessage, Profile, Question, Reply, Rule, ToolSpec)
for _kind in list[Any]((*_PARTS, Accepted, Refused, Returned, Spent)):
    _kind.__setstate__ = lambda self, state, make=_kind.__init__: make(self, **state)

# Type checkers cannot follow this, and go by what is defined here and by the `as` above.
_KINDS = {*get_args(Entry), Notes, Sound, Term, Unknown} - {SetAside, Suspended, TakenUp}
vars()["__all__"] = ["Entry", *sorted(kind.__name__ for kind in _KINDS)]
