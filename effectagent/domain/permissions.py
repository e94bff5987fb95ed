"""Who may do what, as data."""

from __future__ import annotations

from typing import Literal, TypeAlias

from attrs import field, frozen
from attrs.validators import in_, min_len

from effectagent.domain.messages import ToolCall, clean

Action: TypeAlias = Literal["allow", "ask", "deny"]
Decision: TypeAlias = Literal["once", "always", "no"]
_is_action = in_(("allow", "ask", "deny"))


def _text(value: object) -> str:
    return clean(str(value))


@frozen
class Rule:
    """`*` in the tool or the pattern matches any text, and `?` any one character."""

    tool: str = field(validator=min_len(1))
    pattern: str
    action: Action = field(validator=_is_action)

    @classmethod
    def parse(cls, text: str, action: Action) -> Rule:
        """From `bash` or `bash:git *`."""
        tool, _, pattern = text.partition(":")
        if not tool.strip() or any(mark in tool.strip() for mark in " (),"):
            raise ValueError(f"{text!r} is not a rule: write TOOL or TOOL:PATTERN, as 'bash:git *'")
        return cls(tool.strip(), pattern.strip() or "*", action)


def allow(rule: str) -> Rule:
    """A rule such as `allow("bash:git *")`."""
    return Rule.parse(rule, "allow")


def ask(rule: str) -> Rule:
    """A rule such as `ask("deploy")`."""
    return Rule.parse(rule, "ask")


def deny(rule: str) -> Rule:
    """A rule such as `deny("read:secrets/*")`."""
    return Rule.parse(rule, "deny")


@frozen
class Access:
    """One thing that a tool call would do. A call runs only if all of them are allowed."""

    tool: str
    target: str = field(default="", converter=_text)  # A path, a command, or a subagent.
    default: Action = field(default="allow", validator=_is_action)  # If no rule of the caller's.
    family: str = ""  # Another name that rules know it by: `edit` covers `write`.
    guard: Literal["", "outside", "secret", "unparsed"] = ""  # A blanket allow does not lift it.
    alias: str = field(default="", converter=clean)  # Another spelling of the target.

    def __str__(self) -> str:
        return f"{self.tool} {self.target}".strip()


@frozen
class Question:
    """A call that waits for a person's approval."""

    session: str
    key: str  # The call's place in its session.
    agent: str
    call: ToolCall
    accesses: tuple[Access, ...]

    def __str__(self) -> str:
        return "; ".join(dict.fromkeys(map(str, self.accesses)))
