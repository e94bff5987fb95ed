"""What rules must know of the built-in tools before any call, and which can never match."""

from __future__ import annotations

import re
from collections.abc import Collection
from difflib import get_close_matches

from attrs import evolve

from effectagent.core.run.permissions import choices, matches, verdict
from effectagent.domain import Access, Rule

FAMILIES = {"read": "read", "grep": "read", "glob": "read", "edit": "edit", "write": "edit"}
PATH_GUARDS = ("outside", "secret", "protected")
PATH_TOOLS = (*FAMILIES, *PATH_GUARDS)
GUARDS = (*PATH_GUARDS, "unparsed", "destructive")
MUTATING = "mcp_mutating"  # The family of each MCP tool that its server does not mark read-only.
PLAN = (Rule("edit", "*", "deny"), Rule(MUTATING, "*", "deny"))  # An agent may look, but not edit.
_QUOTED = re.compile(r"""\\.|'[^']*'|"[^"]*"|\$\([^)]*\)|\[\[.*\]\]|\(\(.*\)\)""")
_JOINED = re.compile(r"&&|[|;]|\S\s+[<>]")


def access_to(tool: str, target: str) -> Access:
    """How the built-in tool of that name would say that it acts on `target`."""
    if tool == "bash":
        return Access(tool, target, kind="command")
    return Access(tool, target, family=FAMILIES.get(tool, ""))


def is_narrower(rule: Rule, other: Rule) -> bool:
    """Whether `other` covers all that `rule` does, and more."""

    def covers(wide: Rule, narrow: Rule) -> bool:
        target = narrow.pattern.removeprefix("./").replace("//", "/")
        access = access_to(narrow.tool.lower(), target)
        return verdict([[evolve(wide, action="deny")]], access) == "deny"

    return covers(other, rule) and not covers(rule, other)


def unknown_tool(rule: Rule, tools: Collection[str]) -> str | None:
    """A warning, if the rule names none of `tools`. MCP tools are not known this early."""
    name, known = rule.tool.lower().partition(".")[0], [*tools, *GUARDS, "env", "find_tools"]
    if name.startswith("mcp_") or any(matches(name, each.lower()) for each in known):
        return None
    hint = "".join(f": did you mean {each}?" for each in get_close_matches(name, known, 1))
    return f"a rule names {rule.tool!r}, which is no tool{hint}"


def idle_pattern(rule: Rule) -> str | None:
    """A warning, if no call of the rule's tool could have such a target."""
    reason = _reason(rule.tool.lower(), rule.pattern, rule.action == "allow")
    return reason and f"the rule {f'{rule.tool}:{rule.pattern}'!r:.120} can never match: {reason}"


def _reason(tool: str, pattern: str, allows: bool) -> str | None:
    if re.fullmatch(r"""(["'`]).*\1""", pattern) and pattern.count(pattern[0]) == 2:
        return "leave out the quotes"
    second = rf"(?i)(?:,\s*(?:bash|read|edit|write|task)|\s{re.escape(tool)})[:(]"
    if re.search(second, _QUOTED.sub("x", pattern)):
        return "it holds a second rule, so give each on its own"
    if tool == "bash" and allows and _JOINED.search(_QUOTED.sub("x", pattern)):
        return "each command and redirection of a line is judged alone, so give each its own rule"
    if tool == "bash" and not "".join(pattern.split()).isprintable():
        return "it holds an invisible character, so type it again"
    if tool == "bash" and re.match(r"\^|\.\*", pattern):
        return "a pattern is not a regex; * is any text"
    if tool in PATH_TOOLS:
        if re.search(r"\\[\w*.]", pattern):
            return "write a path with /, not \\"
        if re.match(r"\$\{?[A-Z_]+\}?/|!", pattern):
            return "variables and ! have no meaning in a path"
        if allows and ".." in pattern.split("/"):
            return "write a path outside the workspace as an absolute one"
        if allows and not choices(pattern):
            return "its braces stand for too many paths"
    if allows and pattern != "*" and (tool.startswith("mcp__") or tool in ("todo", "recall")):
        return "that tool does not say what it acts on, so leave out the pattern"
    return None
