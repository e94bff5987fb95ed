"""Claude Code's settings.json, and the hooks of its plugins."""

import re
import shlex
from collections.abc import Callable
from difflib import get_close_matches
from functools import partial
from glob import escape
from pathlib import Path
from typing import Any

from attrs import evolve

from effectagent.backends.agent_files.spelling import Action, parse_rule
from effectagent.backends.local.config import claude_folder
from effectagent.backends.rules.builtin import PLAN, access_to
from effectagent.coding.hooks.layer import THEIR_TOOLS
from effectagent.coding.hooks.running import DEFAULT_TIMEOUT, CommandHook
from effectagent.coding.settings.source import ASKING, Guards, SettingsFile, by_key, listed
from effectagent.domain import Rule
from effectagent.rules import verdict

MAX_TIMEOUT = 86_400  # Seconds, for a hook.
_EVENTS = {name.lower(): name for name in ("PreToolUse", "PostToolUse", "UserPromptSubmit", "Stop")}
_OUTSIDE = {
    "blockReadsOutsideWorkingDirectories": "read",
    "blockWritesOutsideWorkingDirectories": "edit",
}
# With these, Claude Code asks less often than we do, or offers a mode that we do not have.
_NO_GUARDS = ("disableBypassPermissionsMode", "disableAutoMode", "denyInsteadOfPrompting")
_LENIENT_MODES = ("auto", "bypasspermissions", "delegate", "dontask")
_ITS_OWN = ("CLAUDE_", "OTEL_", "MCP_", "DISABLE_TELEMETRY", "MAX_THINKING_TOKENS")  # No guards.
_MISPLACED = 'some rules are not obeyed: put them under "permissions", in allow, ask or deny'
_UNSUPPORTED = ("allowManagedPermissionRulesOnly", "allowedMcpServers", "deniedMcpServers")


def read_claude(source: SettingsFile, table: dict[str, Any]) -> None:
    misplaced = ("ask", "deny", "disallowedTools", "ignorePatterns")
    found = by_key(source, table, *_READERS, *misplaced, *_UNSUPPORTED)
    for key in (*_READERS, *misplaced, *_UNSUPPORTED):
        if key in _READERS and found.get(key) is not None:
            with source.trying(f"{key} is not obeyed"):
                _READERS[key](source, found[key])
        elif found.get(key) not in (None, False):
            source.refuse(_MISPLACED if key in misplaced else f"{key} is not supported")


def _rules(entry: object, action: Action = "deny") -> tuple[Rule, ...]:
    """Raises ValueError for an entry that is no rule."""
    if not isinstance(entry, str):
        raise ValueError('it must be text, such as "Bash(git *)"')
    return parse_rule(entry, action)


def _permissions(source: SettingsFile, table: object) -> None:
    if not isinstance(table, dict):
        raise ValueError('write it as {"deny": ["Bash(rm *)"]}')
    keys = ("allow", "ask", "deny", "defaultMode", "additionalDirectories", *_OUTSIDE, *_NO_GUARDS)
    found = by_key(source, table, *keys, closed=True)
    mode = str(found.get("defaultMode") or "default").lower()
    if mode == "acceptedits":
        source.add("defaultMode acceptEdits", [Rule("edit", "*", "allow")])
    for folder in map(str, listed(found.get("additionalDirectories"))):
        path = folder if folder.startswith("~") else (source.project / folder).resolve()
        source.add(f"reading {folder}", [Rule("read", f"{path}/", "allow")])
    for action in ("allow", "ask", "deny"):
        for entry in listed(found.get(action)):
            shown, report = f"{action} {entry!s:.300}", source.left_out
            with source.trying(f"{shown} is not obeyed", report if action == "allow" else None):
                _entry(source, shown, str(entry), _rules(entry, action))
        source.end_set()  # Each list stands alone, so the strictest wins.
    for key, tool in _OUTSIDE.items():
        if found.get(key):
            source.add(key, [Rule(tool, "../*", "deny")])
    if mode == "plan":
        source.add("defaultMode plan", PLAN)
    elif mode in _LENIENT_MODES:
        advice = "--on-ask deny" if mode == "dontask" else "--allow"
        source.warn(f"defaultMode {found['defaultMode']!s:.40} is not supported: use {advice}")
    elif mode not in ("default", "manual", "acceptedits"):
        source.refuse(f"defaultMode {mode:.40} is not a mode: use default, acceptEdits or plan")


def _entry(source: SettingsFile, shown: str, entry: str, written: tuple[Rule, ...]) -> None:
    """`/x` starts at the project, but in the user's own file at that file's folder."""
    if not written:
        return
    first, rules = written[0], []
    if first.action == "allow" and re.match(r"(mcp__)?(?!mcp__)((?!__)[\w-])*[*?]", entry):
        raise ValueError("an allow must name its tool or server")
    slashed = re.search(r"\(\s*/(?!/)", entry) and first.glob
    for rule in written:
        if slashed and rule.glob and source.path.parent == claude_folder():
            rules.append(evolve(rule, pattern=f"/{escape(str(claude_folder()))}{rule.pattern[1:]}"))
            if rule.action == "allow":
                continue
        # A restriction also holds as an absolute path, unless that is `/app/**` in /app.
        any_file = access_to(rule.tool, f"{source.workspace}/\0")
        if not slashed or rule.glob or verdict([[rule]], any_file) == "allow":
            rules.append(rule)
    if first.action != "allow" and first.glob and first.pattern.startswith("!"):
        source.spare(shown, [evolve(rule, pattern=rule.pattern[1:]) for rule in rules])
    else:
        source.add(shown, rules)


def _hooks(source: SettingsFile, table: object, plugin: Path | None = None) -> None:
    """Take the hooks that can be run. Another is refused if it may be a guard."""
    if not isinstance(table, dict):
        report = source.refuse if table else source.warn
        report('its hooks are not run: write them as {"PreToolUse": [{"hooks": [...]}]}')
        return
    for name, groups in table.items():
        close = get_close_matches(re.sub(r"[\W_]", "", name[:60].lower()), _EVENTS, 1, 0.85)
        if groups and not close:
            supported = ", ".join(_EVENTS.values())
            source.warn(f"its {name:.60} hooks are not run: only {supported} are supported")
        for group in listed(groups) if close else ():
            event, keys = _EVENTS[close[0]], group if isinstance(group, dict) else {}
            # People leave out the inner list, and put the command beside its matcher.
            for entry in listed(keys.get("hooks", group)):
                report = source.warn if event == "Stop" else source.refuse
                with source.trying(f"a {event} hook is not run", report):
                    hook = _hook(source, event, keys.get("matcher") or "", entry)
                    hook = evolve(hook, plugin=plugin, managed=source.managed)
                    trusted = source.may(str(hook), (event, hook.matcher, hook.command))
                    if trusted or "ToolUse" in event:
                        source.guards.hooks.append(evolve(hook, trusted=trusted))


def _hook(source: SettingsFile, event: str, matcher: object, entry: object) -> CommandHook:
    if not isinstance(entry, dict):
        raise ValueError('it must be as {"type": "command", "command": "..."}')
    if (kind := str(entry.get("type", "command")).lower()) != "command":
        raise ValueError(f"its type is {kind!r:.40}, and only command is supported")
    if entry.get("shell", "bash") != "bash":
        raise ValueError("its shell is not bash")
    command = entry.get("command")
    if not isinstance(command, str) or not command.strip() or "\0" in command:
        raise ValueError("it has no command")
    if "args" in entry:  # Then the command is a program's name, and no shell reads either.
        words, folder = map(str, (command, *listed(entry["args"]))), str(source.project)
        command = shlex.join(w.replace("${CLAUDE_PROJECT_DIR}", folder) for w in words)
        command = command.replace("${CLAUDE_PLUGIN_ROOT}", """'"$CLAUDE_PLUGIN_ROOT"'""")
    if not isinstance(matcher, str):
        raise ValueError('its matcher must be text, such as "Edit|Write"')
    for_tools = "ToolUse" in event
    only_if = _rules(entry["if"]) if for_tools and entry.get("if") else ()
    matcher = matcher.strip() if for_tools else ""
    if re.fullmatch(r"[A-Z]\w+\([^|]*\)", matcher):  # People write a rule here, and mean an `if`.
        matcher, only_if = matcher.partition("(")[0], only_if or _rules(matcher)
    hook = CommandHook(event, command, source.project, matcher, only_if, _seconds(source, entry))
    if not any(map(hook.is_for, THEIR_TOOLS)) and not re.search("(?i)mcp|web|notebook", matcher):
        source.warn(f"{hook} matches no built-in or MCP tool: write a matcher such as Edit|Write")
    return hook


def _seconds(source: SettingsFile, entry: dict[str, Any]) -> float:
    """A bad timeout must not cost the hook, which may be a guard."""
    written = str(entry.get("timeout") or DEFAULT_TIMEOUT)
    is_number = re.fullmatch(r"\d+(\.\d+)?", written)
    used = min(float(written), MAX_TIMEOUT) if is_number else DEFAULT_TIMEOUT
    if not (is_number and used == float(written)):
        problem = "too long" if is_number else "not a number"
        source.warn(f"the timeout {written:.40} is {problem}, so {used:,g} seconds is used")
    return used


def _hooks_off(source: SettingsFile, value: object, *, spare: bool = False) -> None:
    # A hook may be a guard, so a repository needs trust to switch the user's off.
    off = value is True and source.may("disableAllHooks", "disableAllHooks")
    source.guards.hooks_off = off or (spare and source.guards.hooks_off)
    if source.managed and off and not spare:
        source.guards.hooks.clear()


def _servers_off(source: SettingsFile, names: object) -> None:
    for name in map(str, listed(names)):
        source.guards.servers_off.add(name)
        source.applies(f"the MCP server {name} is disabled")


def _sandbox(source: SettingsFile, table: object) -> None:
    table = table if isinstance(table, dict) else {"enabled": table}
    if str(table.get("enabled")).lower() in ("false", "none"):
        return
    source.guards.wants_sandbox.append(source.path)
    source.applies("the sandbox")
    if table.get("autoAllowBashIfSandboxed") is False:
        source.guards.granted.insert(0, ASKING)
    elif not source.may("commands run unasked in the sandbox", "sandbox"):
        source.guards.sandbox_asks = True  # That is more than an unknown repository may decide.
    files = table.get("filesystem")
    for key, tool in (("denyRead", "read"), ("denyWrite", "edit")):
        for path in map(str, listed(files.get(key)) if isinstance(files, dict) else ()):
            source.add(f"{key} {path}", [Rule(tool, path.replace("//", "/"), "deny")])


def _env(source: SettingsFile, table: object) -> None:
    """It may point commands at a test database, so to go without it is not safe."""
    if not isinstance(table, dict):
        raise ValueError('write it as {"NAME": "value"}')
    for name, value in table.items():
        text = value if isinstance(value, str) else str(value).lower()
        if name.startswith("ANTHROPIC_"):
            report = source.warn if "BASE_URL" in name else source.left_out
            report(f"the variable {name:.60} is for Claude Code alone")
        elif not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or "\0" in text:
            source.refuse(f"the variable {name!r:.60} cannot be set")
        elif source.may(f"the variable {name}", (name, text), needed=not name.startswith(_ITS_OWN)):
            source.guards.env[name] = text


def _enabled_plugins(source: SettingsFile, table: object) -> None:
    plugins = source.guards.plugins
    switches = table if isinstance(table, dict) else dict.fromkeys(map(str, listed(table)), True)
    for name, on in switches.items():
        if on and name not in plugins:
            plugins[name] = source
        elif not on and name in plugins and source.may(f"the plugin {name} is off", ("off", name)):
            del plugins[name]


def read_plugins(guards: Guards) -> None:
    """Take the hooks of each enabled plugin. Its other parts guard nothing."""
    top = claude_folder() / "plugins"
    for name, enabler in guards.plugins.items():
        installed = evolve(enabler, path=top / "installed_plugins.json").table().get("plugins")
        entries = listed(installed.get(name)) if isinstance(installed, dict) else ()
        paths = (Path(str(each.get("installPath"))) for each in entries if isinstance(each, dict))
        if (root := next(filter(Path.is_dir, paths), None)) is None:
            enabler.refuse(f"the plugin {name:.80} may hold a guard, but is not installed in {top}")
            continue
        manifest = evolve(enabler, path=root / ".claude-plugin" / "plugin.json", agreed=None)
        for each in ("hooks/hooks.json", *listed(manifest.table().get("hooks"))):
            source = manifest if isinstance(each, dict) else evolve(manifest, path=root / str(each))
            table = each if isinstance(each, dict) else source.table()
            if table and enabler.may(f"the hooks of {name}", ("plugin", name), needed=True):
                _hooks(source, table.get("hooks", table), root)


_READERS: dict[str, Callable[[SettingsFile, Any], None]] = {
    "permissions": _permissions,
    "hooks": _hooks,
    "disableAllHooks": _hooks_off,
    "allowManagedHooksOnly": partial(_hooks_off, spare=True),
    "disabledMcpjsonServers": _servers_off,
    "sandbox": _sandbox,
    "env": _env,
    "enabledPlugins": _enabled_plugins,
    "allow": lambda source, _: source.warn(_MISPLACED),
}
