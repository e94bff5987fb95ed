"""Sessions as an application shows them to a person: a list of them, and each one's messages."""

from __future__ import annotations

from typing import Literal

from attrs import frozen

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
    """A part of a list of sessions, as `Agent.sessions` gives it.

    Attributes:
        sessions: The newest come first.
        next: Pass it as `after` for the next page. It is None on the last one.
    """

    sessions: tuple[SessionInfo, ...]
    next: str | None = None
