"""Who may do what, as data."""

from __future__ import annotations

import re
from typing import Literal, TypeAlias

from attrs import Factory, field, frozen
from attrs.validators import in_, min_len

from effectagent.domain.messages import clean

Action: TypeAlias = Literal["allow", "ask", "deny"]
Decision: TypeAlias = Literal["once", "always", "no"]
"""A short answer to a question. "always" also allows the same for the rest of the session."""
_is_action = in_(("allow", "ask", "deny"))
_RULE = re.compile(r"([^\s:(),]+)(?:\((?![^(]*\).)\s*(\S.*)\)|\s*:(.*))?", re.DOTALL)


def _text(value: object) -> str:
    return clean(str(value))


@frozen
class Rule:
    """One permission rule. Make it with `allow`, `ask` or `deny`.

    In the tool and the pattern, `*` matches any text and `?` any one character.

    Attributes:
        tool: The name of the tool that it covers.
        pattern: What the call must act on, such as a path or a command.
        action: "allow", "ask" or "deny".
        glob: Whether a path is read as in an ignore file, as it is in `Tool(PATTERN)`. Then `*`
            stays within one name, `/` starts at the workspace, and `//` at the root.
    """

    tool: str = field(validator=min_len(1))
    pattern: str
    action: Action = field(validator=_is_action)
    glob: bool = False

    @classmethod
    def parse(cls, text: str, action: Action) -> Rule:
        """Read a rule that is written as `bash`, `bash:git *`, or `Bash(git *)`."""
        if not isinstance(text, str):
            raise TypeError(f"a rule names its tool in text, as {action}('bash'), not {text!r:.60}")
        if not (found := _RULE.fullmatch(text.strip())):
            forms = "TOOL, TOOL:PATTERN or Tool(PATTERN), as 'bash:git *'"
            raise ValueError(f"{text!r:.200} is not a rule: write one rule for each, as {forms}")
        return cls(found[1], (found[2] or found[3] or "").strip() or "*", action, bool(found[2]))


def allow(rule: str) -> Rule:
    """A rule that lets calls run with no approval, such as `allow("bash:git *")`.

    A rule is written as TOOL or TOOL:PATTERN. Of the rules that match a call, the last one wins.
    """
    return Rule.parse(rule, "allow")


def ask(rule: str) -> Rule:
    """A rule that makes calls wait for a person's approval, such as `ask("deploy")`."""
    return Rule.parse(rule, "ask")


def deny(rule: str) -> Rule:
    """A rule that stops calls from running, such as `deny("read:secrets/*")`."""
    return Rule.parse(rule, "deny")


@frozen
class Access:
    """One thing that a tool call would do. The call runs only if the rules allow all of them.

    Attributes:
        tool: The name that rules know the tool by.
        target: What it acts on, such as a path, a command or a subagent. A rule's pattern is
            matched against this.
        default: What happens if none of the caller's rules matches.
        family: Another name that rules know it by. For example, `edit` covers `write`.
        guard: Why it needs special care, if it does, such as "secret". An `allow` must then name
            the guard in place of the tool, or fit `lifted_by`.
        alias: Another spelling of the target, which rules also match.
        kind: How a pattern is matched: as "text", as a "path" or as a "command". By default it is
            a path if there is a `family`.
        lifted_by: A regular expression. An `allow` whose pattern holds it lifts the guard.
        part_of: The argument that the target is only a part of. A person is shown that argument,
            and "always" covers it only as a whole.
        named_only: No wildcard covers it, but only a rule that spells out its name.
        version: What the target held when it was judged, for the tool to compare when it runs.
    """

    tool: str
    target: str = field(default="", converter=_text)
    default: Action = field(default="allow", validator=_is_action)
    family: str = ""
    guard: str = ""
    alias: str = field(default="", converter=clean)
    # An approval holds whatever they are.
    kind: Literal["text", "path", "command"] = field(
        default=Factory(lambda self: "path" if self.family else "text", takes_self=True), eq=False
    )
    lifted_by: str = field(default="", eq=False)
    part_of: str = field(default="", eq=False)
    named_only: bool = field(default=False, eq=False)
    version: str = field(default="", eq=False)

    def __str__(self) -> str:
        return f"{self.tool} {self.target}".strip()
