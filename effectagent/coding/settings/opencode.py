"""opencode's opencode.json."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from effectagent.backends.agent_files import restrictions
from effectagent.backends.local.findings import Findings
from effectagent.backends.rules.builtin import PLAN
from effectagent.coding.settings.source import SettingsFile, by_key, listed
from effectagent.domain import Rule

_AGENTS = ("agent", "agents", "mode")
_RULES = ("tools", "permission", "permissions")
_NAMES = {"general": "general-purpose"}
MAIN = "build"  # opencode's name for the main agent.
_SCRIPT = "effectagent cannot run it, and it may hold a guard"


def read_opencode(source: SettingsFile, table: dict[str, Any]) -> None:
    found = by_key(source, table, (*_RULES, *_AGENTS, "default_agent", "plugin", "mcp"))
    _rules(source, found, source.add)
    if found.get("default_agent") == "plan":
        source.add("default_agent plan", PLAN)
    for plugin in listed(found.get("plugin")):
        source.refuse(f"the plugin {plugin!s:.80} is JavaScript: {_SCRIPT}")
    for agents in (found[key] for key in _AGENTS if isinstance(found.get(key), dict)):
        for name, agent in agents.items():
            if isinstance(agent, dict):
                _agent(source, name, agent, is_main=name == found.get("default_agent"))


def refuse_plugins(top: Path, findings: Findings) -> None:
    for path in sorted(path for name in ("plugin", "plugins") for path in top.glob(f"{name}/*")):
        if path.suffix.lower() in (".js", ".mjs", ".cjs", ".ts", ".mts"):
            findings.refuse(path, f"this plugin is JavaScript: {_SCRIPT}")


def _agent(source: SettingsFile, name: str, table: dict[str, Any], *, is_main: bool) -> None:
    """Only its limits are taken. The agent itself is built in, or declared in a file."""
    found = by_key(source, table, (*_RULES, "disable", "disabled"))
    name = MAIN if is_main else _NAMES.get(name, name)
    own = source.guards.by_agent.setdefault(name, [])

    def add(shown: str, rules: Iterable[Rule]) -> None:
        own.extend(rules)
        source.findings.applies(source.path, f"for the agent {name:.60}: {shown}")

    _rules(source, found, add)
    if found.get("disable") or found.get("disabled"):
        source.add(f"the agent {name:.60} is disabled", [Rule("task", name, "deny")])


def _rules(
    source: SettingsFile, found: dict[str, Any], add: Callable[[str, Iterable[Rule]], None]
) -> None:
    if found.get("tools") is not None:  # The older form. A tool that is on needs no rule.
        try:
            part = restrictions.tools(found["tools"])
        except ValueError as error:
            source.refuse(f"its tools are not obeyed: {error}")
        else:
            rules = [] if part.tools is None else [Rule("*", "*", "deny")]
            rules += [Rule(tool, "*", "allow") for tool in part.tools or ()]
            rules += [Rule(tool, "*", "deny") for tool in part.disallowed]
            if rules:
                add(f"tools {json.dumps(found['tools']):.300}", rules)
    for key in ("permission", "permissions"):
        for shown, entry in _entries(found.get(key)):
            try:
                add(shown, restrictions.permission(entry).rules)
            except ValueError as error:
                source.refuse(f"{shown} is not obeyed: {error}")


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
