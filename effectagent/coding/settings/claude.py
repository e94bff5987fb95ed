"""Claude Code's settings.json."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from effectagent.backends.agent_files.spelling import parse_rule
from effectagent.backends.rules.plan_mode import PLAN
from effectagent.coding.hooks.declaration import declared
from effectagent.coding.settings.source import Source, by_key
from effectagent.domain import Rule
from effectagent.domain.permissions import Action

_ACTIONS: tuple[Action, ...] = ("allow", "ask", "deny")  # The strictest is last, so it wins.


def read_claude(source: Source, table: dict[str, Any]) -> None:
    found = by_key(source, table, tuple(_READERS))
    for key, read in _READERS.items():
        if found.get(key) is not None:
            read(source, found[key])


def _rules(entry: object, action: Action = "deny") -> tuple[Rule, ...]:
    """Raises ValueError for an entry that is no rule."""
    if not isinstance(entry, str):
        raise ValueError('it must be text, such as "Bash(git *)"')
    return parse_rule(entry, action)


def _permissions(source: Source, table: object) -> None:
    if not isinstance(table, dict):
        source.warn('its permissions are not obeyed: write them as {"deny": ["Bash(rm *)"]}')
        return
    found = by_key(source, table, (*_ACTIONS, "defaultMode"))
    mode = str(found.get("defaultMode") or "default").lower()
    if mode == "acceptedits":
        source.add("defaultMode acceptEdits", [Rule("edit", "*", "allow")])
    for action in _ACTIONS:
        entries = found.get(action) or []
        for entry in entries if isinstance(entries, list) else [entries]:
            shown = f"{action} {entry!s:.300}"
            try:
                source.add(shown, _rules(entry, action))
            except ValueError as error:
                report = source.findings.left_out if action == "allow" else source.findings.warn
                report(source.path, f"{shown} is not obeyed: {error}")
    if mode == "plan":
        source.add("defaultMode plan", PLAN)
    elif mode not in ("default", "acceptedits"):
        advice = "--on-ask deny" if mode == "dontask" else "--allow"
        source.warn(f"defaultMode {found['defaultMode']!s:.40} is not supported: use {advice}")


def _hooks(source: Source, table: object) -> None:
    for hook in declared(table, source.project, _rules, source.warn):
        if source.may(str(hook), (hook.event, hook.matcher, hook.command)):
            source.guards.hooks.append(hook)


def _hooks_off(source: Source, value: object) -> None:
    # A hook may be a guard, so a repository needs trust to switch the user's off.
    source.guards.hooks_off = value is True and source.may("disableAllHooks", "disableAllHooks")


def _servers_off(source: Source, names: object) -> None:
    for name in map(str, names if isinstance(names, list) else [names]):
        source.guards.servers_off.add(name)
        source.findings.applies(source.path, f"the MCP server {name} is disabled")


def _sandbox(source: Source, table: object) -> None:
    if table is True or (isinstance(table, dict) and table.get("enabled")):
        source.guards.wants_sandbox.append(source.path)
    source.unused(["sandbox"])


def _misplaced(source: Source, _: object) -> None:
    source.warn('some rules are not obeyed: put them under "permissions", in allow, ask or deny')


_READERS: dict[str, Callable[[Source, Any], None]] = {
    "permissions": _permissions,
    "hooks": _hooks,
    "disableAllHooks": _hooks_off,
    "disabledMcpjsonServers": _servers_off,
    "sandbox": _sandbox,
    **dict.fromkeys((*_ACTIONS, "disallowedTools", "ignorePatterns"), _misplaced),
}
