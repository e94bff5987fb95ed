"""Plan mode, in which an agent may look but not edit."""

from __future__ import annotations

from collections.abc import Sequence

from effectagent.domain import Rule

# Rules know by this name every MCP tool that its server does not mark read-only.
MUTATING = "mcp_mutating"
PLAN = (Rule("edit", "*", "deny"), Rule(MUTATING, "*", "deny"))


def is_planning(rules: Sequence[Sequence[Rule]]) -> bool:
    return any(PLAN[-1] in own for own in rules)
