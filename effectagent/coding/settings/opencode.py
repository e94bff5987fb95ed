"""opencode's opencode.json."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from effectagent.backends.agent_files import restrictions
from effectagent.coding.settings.source import Source, by_key
from effectagent.domain import Rule

_AGENTS = ("agent", "agents", "mode")
_LIMITS = ("permission", "permissions", "tools", "disable", "disabled")


def read_opencode(source: Source, table: dict[str, Any]) -> None:
    found = by_key(source, table, ("tools", "permission", "permissions", *_AGENTS))
    if found.get("tools") is not None:
        _switches(source, found["tools"])
    for key in ("permission", "permissions"):
        for shown, entry in _entries(found.get(key)):
            try:
                source.add(shown, restrictions.permission(entry).rules)
            except ValueError as error:
                source.warn(f"{shown} is not obeyed: {error}")
    for agents in (found[key] for key in _AGENTS if isinstance(found.get(key), dict)):
        for name, agent in agents.items():
            limited = isinstance(agent, dict) and agent.keys() & set(_LIMITS)
            report = source.findings.warn if limited else source.findings.left_out
            report(source.path, f"the agent {name:.60} is not read: declare it in .opencode/agent/")


def _switches(source: Source, switches: object) -> None:
    """The older form. A tool that is on needs no rule."""
    try:
        part = restrictions.tools(switches)
    except ValueError as error:
        source.warn(f"its tools are not obeyed: {error}")
        return
    off = [Rule(tool, "*", "deny") for tool in part.disallowed]
    if part.tools is not None:
        source.limit([Rule("*", "*", "deny"), *(Rule(t, "*", "allow") for t in part.tools)])
    source.limit(off)
    source.findings.applies(source.path, f"tools {json.dumps(switches):.300}")


def _entries(value: object) -> Iterator[tuple[str, object]]:
    """Each rule alone, in order, so that a fault in one costs no other."""
    if isinstance(value, list):
        yield from ((json.dumps(item, ensure_ascii=False), [item]) for item in value)
    elif isinstance(value, dict):
        for tool, setting in value.items():
            for pattern, action in (
                setting if isinstance(setting, dict) else {"*": setting}
            ).items():
                scope = "" if pattern == "*" else f":{pattern}"
                yield f"{action} {tool}{scope}", {tool: {pattern: action}}
    elif value is not None:
        yield f"{value} *", value
