"""Small services through which features and layers take part in a run."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from attrs import field, frozen

from effectagent.domain import (
    AgentSpec,
    Answer,
    Continue,
    ModelError,
    Paused,
    Profile,
    Record,
    Reply,
    Rewind,
    RunError,
    StoreError,
    ToolCall,
    ToolSpec,
    View,
)
from effectagent.domain.log import Shed
from effectagent.kernel import Effect, Place, succeed


class Profiles(Protocol):
    """Works out the settings that an agent runs with. Wrap it to change them for every agent.

    Laws:

    - A child's permission rules can only narrow its parent's.
    """

    def resolve(self, spec: AgentSpec, above: Profile, *, child: bool) -> Effect[Profile]:
        """Give the profile of `spec` under `above`, which is its parent's or the caller's."""


class Shortlist(Protocol):
    """Chooses which of the tools on offer are sent to the model. Tool search wraps it.

    Laws:

    - It is asked whenever the briefing is made: when a run starts, after a summary, after a change
      to a `State` that has `briefing=True`, and when the model calls a tool that it was not sent.
    """

    def choose(
        self, view: View, offered: Sequence[ToolSpec], window: int
    ) -> Effect[Sequence[ToolSpec], StoreError]:
        """Give the tools to send. The default sends them all."""
        return succeed(offered)


class Mending(Protocol):
    """Forgives a model's slips in a call, such as a misspelt name.

    Laws:

    - A call is mended before it is stored, so the rules, the user and the tool see the same one.
    """

    def read(self, reply: Reply, tools: Mapping[str, ToolSpec]) -> Effect[Reply]:
        """Give a reply that has no calls, as "malformed" if its text was meant as one."""
        return succeed(reply)

    def mend(self, call: ToolCall, tools: Mapping[str, ToolSpec]) -> Effect[ToolCall]:
        """Give the call that the model meant. The default gives it back as it is."""
        return succeed(call)


class Refusals(Protocol):
    """Guesses at the limits that a provider shows only by what it refuses and what it counts.

    Laws:

    - It changes nothing. The loop stores what was learnt, and fails if that makes no room.
    """

    def read(self, view: View, error: ModelError) -> Effect[ModelError | Shed]:
        """Give what a failed request means. Any error but a `ContextOverflow` ends the run."""
        return succeed(error)

    def was_cut(self, view: View, counted: int) -> Effect[bool]:
        """Say whether a server that counted far fewer tokens than we did has dropped the rest."""
        return succeed(False)


class Review(Protocol):
    """Has the last word on a draft, after the agent's own validators.

    Laws:

    - It is asked only where the profile has a check, or has `reviewed` set.
    - After a crash it may be asked about the same draft again.
    """

    def objection(self, view: View, draft: str) -> Effect[str | None, RunError]:
        """Give what to tell the model in place of accepting the draft, or None to accept it."""
        return succeed(None)


class Background(Protocol):
    """Looks after the jobs in `View.jobs`. The loop calls it only while there are some.

    Laws:

    - Only the session's writer stores that a job has ended, with a `Reaped` entry.
    """

    def tend(self, view: View) -> Effect[Continue | Paused | None, RunError]:
        """Before a step, store which jobs have ended, or wait for them. None lets the step go on.

        `Paused` says that nothing can move until a person has answered.
        """

    def rest(self, view: View, pauses: Sequence[Paused]) -> Effect[Sequence[Paused], RunError]:
        """Before a pause, let the jobs go as far as they can. Give all that then waits."""

    def sweep(self, root: str) -> Effect[None, StoreError]:
        """After a rewind, stop the jobs that no log of this tree lists any more."""


class Programs(Protocol):
    """Takes the steps of sessions whose profile has `program` set. A workflow provides it.

    Laws:

    - It stores its calls as `Called` and `Returned` entries, and its answer as `Accepted`.
    """

    def step(self, view: View) -> Effect[Paused | None, Any]:
        """Go on with the program. Give what it waits for, if it can only wait."""


class Durable(ABC):
    """A scope, for `within`, that stores the answers of the agents that are asked in it."""

    @abstractmethod
    def keep(
        self, place: Place, agent: str, arguments: object, output: Any, run: Effect[Answer, Any]
    ) -> Effect[Answer[Any], Any]:
        """Give the answer that is stored at `place`, or else that of `run`, of type `output`."""


class Secrets(Protocol):
    """Knows the keys and tokens that no tool's result may show. Wrap it to add your own.

    Laws:

    - It is asked after each call, so it should be quick.
    """

    def known(self) -> Effect[Sequence[str]]:
        """Give the texts to mask."""


class Bugs(Protocol):
    """Hears of the exceptions that tools and steps raise. The default logs them.

    Laws:

    - `report` has no expected failure.
    """

    def report(self, message: str, error: BaseException) -> Effect[None]:
        """Tell the programmer of an exception that the run has survived."""


@frozen
class Move:
    """A rewind or a redo that has yet to be made.

    Attributes:
        view: The session as it is.
        records: Its whole log.
        to: It is to be as it was after this many entries. None if there is nowhere to go.
        prompt: The first prompt that is taken back.
        redo: It takes an earlier rewind back.
        keep_files: Only the conversation is to move.
        force: Overwrite what has changed since.
    """

    view: View = field(repr=False)
    records: Sequence[Record] = field(repr=False, hash=False)
    to: int | None
    prompt: str = ""
    redo: bool = False
    keep_files: bool = False
    force: bool = False


class Rewinds(Protocol):
    """Moves the conversation. Wrap `move` to take back what its calls did, as `checkpoints` does.

    Laws:

    - The caller of `move` is the session's one writer.
    - A layer does its own work first. Then a move that was cut short can be made again.
    """

    def plan(self, session: str, turn: int | None) -> Effect[Move, RunError]:
        """Give the move to just before a prompt, which is by default the last. Change nothing."""

    def move(self, move: Move) -> Effect[Rewind, RunError]:
        """Make a move."""
