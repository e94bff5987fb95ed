"""Sessions as an application shows them to a person: a list, their messages, and a rewind."""

from typing import Literal

from attrs import frozen

from effectagent.domain.errors import RunError
from effectagent.domain.log import SessionInfo
from effectagent.domain.messages import AssistantMessage, Message, UserMessage


@frozen
class ChatMessage:
    """One message of a conversation, as `Agent.history` gives it.

    Attributes:
        id: Unique within its session, and the same at every reading.
        time: When it was stored, in seconds since the epoch.
        message: The message in full, with its attachments or tool calls.
        agent: The name of the agent that had the conversation then. A handoff changes it.
    """

    id: str
    time: float
    message: Message
    agent: str = ""

    @property
    def role(self) -> Literal["user", "assistant", "tool"]:
        """Whether it is from the user, the model or a tool."""
        if isinstance(self.message, UserMessage):
            return "user"
        return "assistant" if isinstance(self.message, AssistantMessage) else "tool"

    @property
    def text(self) -> str:
        """The text of the message."""
        return self.message.text


@frozen
class SessionPage:
    """A page of `sessions`, the newest first, as `Agent.sessions` gives it.

    Pass `next` as `after` for the next page. It is None on the last one.
    """

    sessions: tuple[SessionInfo, ...]
    next: str | None = None


@frozen
class Rewind:
    """What `Agent.rewind` or `Agent.redo` did. Paths are relative to the workspace.

    Attributes:
        session: The id of the session, which a rewind does not change.
        turns: How many prompts the conversation holds now.
        prompt: The first prompt that was taken back, for the user to edit and send again.
        restored: The paths that were changed, made or removed. What they held is kept.
        left_out: What no checkpoint holds, since it is ignored, very large or unreadable.
        warnings: Why some other changes could not be taken back.
    """

    session: str
    turns: int
    prompt: str = ""
    restored: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@frozen(auto_exc=False)
class RewindError(RunError):
    """A session or its files cannot be taken back.

    `conflicts` lists the files that have changed since the run touched them. If there are any,
    nothing was changed, and `force` would overwrite them.
    """

    conflicts: tuple[str, ...] = ()
