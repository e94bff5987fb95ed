"""What rules must know of the built-in tools before any call, and how two rules compare."""

from __future__ import annotations

from attrs import evolve

from effectagent.core.run.permissions import verdict
from effectagent.domain import Access, Rule

FAMILIES = {"read": "read", "grep": "read", "glob": "read", "edit": "edit", "write": "edit"}
PATH_GUARDS = ("outside", "secret", "protected")
PATH_TOOLS = (*FAMILIES, *PATH_GUARDS)
GUARDS = (*PATH_GUARDS, "unparsed", "destructive")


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
