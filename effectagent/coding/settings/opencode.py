"""opencode's opencode.json."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from effectagent.backends.agent_files import restrictions
from effectagent.backends.local.text import Findings
from effectagent.backends.rules.builtin import PLAN
from effectagent.coding.settings.source import SettingsFile, by_key, listed
from effectagent.domain import Rule

MAIN = "build"  # opencode's name for the main agent.
_AGENTS = ("agent", "agents", "mode")
_RULES = ("tools", "permission", "permissions")
_SCRIPT = "effectagent cannot run it, and it may hold a guard"


def read_opencode(source: SettingsFile, table: dict[str, Any]) -> None:
    found = by_key(source, table, *_RULES, *_AGENTS, "default_agent", "plugin", "mcp")
    for shown, rules in _rules(source, found):
        source.add(shown, rules)
    if (main := found.get("default_agent")) == "plan":
        source.add("default_agent plan", PLAN)
    for plugin in listed(found.get("plugin")):
        source.refuse(f"the plugin {plugin!s:.80} is JavaScript: {_SCRIPT}")
    # Only an agent's limits are taken. The agent itself is built in, or declared in a file.
    for agents in (found[key] for key in _AGENTS if isinstance(found.get(key), dict)):
        for written in (name for name in agents if isinstance(agents[name], dict)):
            name = {"general": "general-purpose", str(main): MAIN}.get(written, written)
            own = by_key(source, agents[written], *_RULES, "disable", "disabled")
            for shown, rules in _rules(source, own):
                source.guards.by_agent.setdefault(name, []).extend(rules)
                source.applies(f"for the agent {name:.60}: {shown}")
            if own.get("disable") or own.get("disabled"):
                source.add(f"the agent {name:.60} is disabled", [Rule("task", name, "deny")])


def refuse_plugins(top: Path, findings: Findings) -> None:
    for path in sorted(path for name in ("plugin", "plugins") for path in top.glob(f"{name}/*")):
        if path.suffix.lower() in (".js", ".mjs", ".cjs", ".ts", ".mts"):
            findings.refuse(path, f"this plugin is JavaScript: {_SCRIPT}")


def _rules(source: SettingsFile, found: dict[str, Any]) -> list[tuple[str, Sequence[Rule]]]:
    entries: list[tuple[str, Sequence[Rule]]] = []
    if found.get("tools") is not None:  # The older form. A tool that is on needs no rule.
        with source.trying("its tools are not obeyed"):
            part = restrictions.tools(found["tools"])
            rules = [] if part.tools is None else [Rule("*", "*", "deny")]
            rules += [Rule(tool, "*", "allow") for tool in part.tools or ()]
            rules += [Rule(tool, "*", "deny") for tool in part.disallowed]
            entries += [(f"tools {json.dumps(found['tools']):.300}", rules)] * bool(rules)
    for shown, entry in (*_entries(found.get("permission")), *_entries(found.get("permissions"))):
        with source.trying(f"{shown} is not obeyed"):
            entries.append((shown, restrictions.permission(entry).rules))
    return entries


def _entries(value: object) -> Iterator[tuple[str, object]]:
    """Each rule alone, in order, so that a fault in one costs no other."""
    if isinstance(value, list):
        yield from ((json.dumps(item, ensure_ascii=False), [item]) for item in value)
    elif isinstance(value, dict):
        for tool, setting in value.items():
            patterns = setting if isinstance(setting, dict) else {"*": setting}
            for pattern, action in patterns.items():
                scope = "" if pattern == "*" else f":{pattern}"
                yield f"{action} {tool}{scope}", {tool: {pattern: action}}
    elif value is not None:
        yield f"{value} *", value
