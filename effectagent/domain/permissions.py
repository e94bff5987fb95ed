"""Who may do what, as data."""

from __future__ import annotations

import re
from typing import Literal, TypeAlias

from attrs import field, frozen
from attrs.validators import in_, min_len

from effectagent.domain.messages import clean

Action: TypeAlias = Literal["allow", "ask", "deny"]
Decision: TypeAlias = Literal["once", "always", "no"]
"""A short answer to a question. "always" also allows the same for the rest of the session."""
_is_action = in_(("allow", "ask", "deny"))
_RULE = re.compile(r"(?P<tool>[^\s:(),]+)(?:\((?P<scope>.*)\)|\s*:(?P<pattern>.*))?", re.DOTALL)
_ITEM = r"[\w*-]++(?:\((?:[^()]|\([^()]*+\))*+\))?"
_LIST = re.compile(rf"{_ITEM}(?:[\s,]++{_ITEM})++,?")
_ON_PATHS = re.compile("read|write|edit|multiedit|glob|grep|outside", re.IGNORECASE).fullmatch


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
    """

    tool: str = field(validator=min_len(1))
    pattern: str
    action: Action = field(validator=_is_action)

    @classmethod
    def parse(cls, text: str, action: Action) -> Rule:
        """Read a rule that is written as `bash`, `bash:git *`, or Claude Code's `Bash(git:*)`."""
        if not isinstance(text, str):
            raise TypeError(f"a rule names its tool in text, as {action}('bash'), not {text!r:.60}")
        tool, pattern, bracketed = split_rule(text)
        patterns = scope_patterns(tool, pattern) if bracketed else [pattern]
        if len(patterns) == 1:
            return cls(tool, patterns[0], action)
        if not _ON_PATHS(tool):
            raise ValueError(f"{text!r} names several things: write one rule for each")
        return cls(tool, "{" + ",".join(patterns) + "}", action)


def listed_rules(text: str) -> list[str]:
    """The rules in a list such as `Bash(rm:*), Edit`. Any other text is one rule."""
    # `bash rm` is a slip for `bash:rm`. Read as a list, it would cover every command.
    is_list = _LIST.fullmatch(text.strip()) and (
        "(" in text or not re.search(r"[^\s,]\s+[^\s,]", text)
    )
    return re.findall(_ITEM, text) if is_list else [text]


def split_rule(text: str) -> tuple[str, str, bool]:
    """A rule's tool, its pattern, and whether the pattern stood in brackets."""
    if len(listed_rules(text)) > 1:
        raise ValueError(f"{text!r:.200} is a list: write one rule for each")
    found = _RULE.fullmatch(text.strip())
    if found is None or (found["scope"] is not None and not found["scope"].strip()):
        problem = "write TOOL, TOOL:PATTERN or Tool(PATTERN), as 'bash:git *'"
        raise ValueError(f"{text!r:.200} is not a rule: {problem}")
    pattern = (found["scope"] or found["pattern"] or "").strip() or "*"
    return found["tool"], pattern, found["scope"] is not None


def scope_patterns(tool: str, scope: str) -> list[str]:
    """The patterns that the brackets of Claude Code's `Tool(scope)` stand for."""
    patterns = []
    comma = "," if tool.lower() in ("task", "agent") else r"(?<=\*),(?![^{}]*\})"
    for part in re.split(comma, scope):
        pattern = re.sub(r":\*$", " *", part.strip())
        if pattern.startswith("/") and _ON_PATHS(tool):
            # There `//` starts an absolute path, and `/` one in the project. People mix them up.
            patterns += [pattern[1:]] if pattern.startswith("//") else ["." + pattern, pattern]
        else:
            patterns.append(pattern)
    return patterns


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
        guard: Why it needs special care, if it does. A rule that allows everything does not lift a
            guard.
        alias: Another spelling of the target, which rules also match.
    """

    tool: str
    target: str = field(default="", converter=_text)
    default: Action = field(default="allow", validator=_is_action)
    family: str = ""
    guard: Literal["", "outside", "secret", "unparsed"] = ""
    alias: str = field(default="", converter=clean)

    def __str__(self) -> str:
        return f"{self.tool} {self.target}".strip()
