"""The `hooks` key of a settings file."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from attrs import frozen

from effectagent.coding.hooks.calls import THEIR_TOOLS
from effectagent.domain import Rule

EVENTS = ("PreToolUse", "PostToolUse", "UserPromptSubmit", "Stop")
_FOLDED = {event.lower(): event for event in EVENTS}
DEFAULT_TIMEOUT = 600.0
MAX_TIMEOUT = 86_400


@frozen
class CommandHook:
    event: str
    command: str
    folder: Path  # Where it runs.
    matcher: str = ""  # Which tools it is for: `Edit|Write`, or a regular expression.
    only_if: tuple[Rule, ...] = ()  # Which of their calls it is for. Empty is all.
    timeout: float = DEFAULT_TIMEOUT
    plugin: Path | None = None  # The folder of the plugin that brings it.
    managed: bool = False  # It is an organisation's, so nobody else can switch it off.

    def is_for(self, tool: str) -> bool:
        if self.matcher in ("", "*"):
            return True
        if re.fullmatch(r"[\w\s|,-]+", self.matcher):
            return tool.lower() in re.split(r"[\s|,]+", self.matcher.lower())
        return re.search(self.matcher, tool) is not None

    def __str__(self) -> str:
        tools = f" for {self.matcher}" if self.matcher else ""
        return f"the {self.event} hook{tools} `{self.command:.200}`"


def declared(
    table: object,
    folder: Path,
    rules: Callable[[str], tuple[Rule, ...]],
    warn: Callable[[str], None],
    refuse: Callable[[str], None],
) -> Iterator[CommandHook]:
    """The hooks that can be run. Another is refused if it may be a guard. `rules` reads an `if`."""
    if not isinstance(table, dict):
        (refuse if table else warn)(
            'its hooks are not run: write them as {"PreToolUse": [{"hooks": [...]}]}'
        )
        return
    for name, groups in table.items():
        close = get_close_matches(re.sub(r"[\W_]", "", name[:60].lower()), _FOLDED, 1, 0.85)
        if not close:
            if groups:
                warn(f"its {name:.60} hooks are not run: only {', '.join(EVENTS)} are supported")
            continue
        event = _FOLDED[close[0]]
        for group in listed(groups):
            table = group if isinstance(group, dict) else {}
            # People leave out the inner list, and put the command beside its matcher.
            for entry in listed(table.get("hooks", group)):
                try:
                    yield _hook(event, table.get("matcher") or "", entry, folder, rules, warn)
                except (ValueError, re.error) as error:
                    (warn if event == "Stop" else refuse)(f"a {event} hook is not run: {error}")


def listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _hook(
    event: str,
    matcher: Any,
    entry: Any,
    folder: Path,
    rules: Callable[[str], tuple[Rule, ...]],
    warn: Callable[[str], None],
) -> CommandHook:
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
        words = (str(word) for word in (command, *listed(entry["args"])))
        command = shlex.join(w.replace("${CLAUDE_PROJECT_DIR}", str(folder)) for w in words)
        command = command.replace("${CLAUDE_PLUGIN_ROOT}", """'"$CLAUDE_PLUGIN_ROOT"'""")
    if not isinstance(matcher, str):
        raise ValueError('its matcher must be text, such as "Edit|Write"')
    for_tools = "ToolUse" in event
    only_if = rules(entry["if"]) if for_tools and entry.get("if") else ()
    matcher = matcher.strip() if for_tools else ""
    if re.fullmatch(r"[A-Z]\w+\([^|]*\)", matcher):  # People write a rule here, and mean an `if`.
        matcher, only_if = matcher.partition("(")[0], only_if or rules(matcher)
    hook = CommandHook(event, command, folder, matcher, only_if, _seconds(entry, warn))
    if not any(map(hook.is_for, THEIR_TOOLS)) and not re.search("(?i)mcp|web|notebook", matcher):
        warn(f"{hook} matches no built-in or MCP tool: write a matcher such as Edit|Write")
    return hook


def _seconds(entry: dict[str, Any], warn: Callable[[str], None]) -> float:
    """A bad timeout must not cost the hook, which may be a guard."""
    written = str(entry.get("timeout") or DEFAULT_TIMEOUT)
    if re.fullmatch(r"\d+(\.\d+)?", written):
        if float(written) > MAX_TIMEOUT:
            warn(f"the timeout {written:.40} is too long, so {MAX_TIMEOUT:,} seconds is used")
        return min(float(written), MAX_TIMEOUT)
    warn(f"the timeout {written!r:.40} is not a number, so {DEFAULT_TIMEOUT:g} seconds is used")
    return DEFAULT_TIMEOUT
