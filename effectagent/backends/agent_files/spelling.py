"""Rules as other products write them, in the names of our own tools."""

from __future__ import annotations

import re
from collections.abc import Iterator

from effectagent.backends.agent_files.tool_names import translate
from effectagent.core.run.permissions import PATH_TOOLS
from effectagent.domain import Rule
from effectagent.domain.permissions import Action, listed_rules, scope_patterns, split_rule


def parse_rule(text: str, action: Action) -> tuple[Rule, ...]:
    """What `bash:rm *`, `Bash(rm:*)`, `Agent(a, b)` or `mcp__db` means. Raises `ValueError`.

    Claude Code's flags take a list, such as `Bash(rm:*),Edit`, so this does too.
    """
    return tuple(rule for each in listed_rules(text) for rule in _one_rule(each, action))


def _one_rule(text: str, action: Action) -> tuple[Rule, ...]:
    name, pattern, bracketed = split_rule(text)
    found = scoped(name, pattern, action) if bracketed else rules(translate(name), pattern, action)
    return _without_alias(name, tuple(found)) or (Rule(name, pattern, action),)


def _without_alias(name: str, found: tuple[Rule, ...]) -> tuple[Rule, ...]:
    return tuple(rule for rule in found if rule.tool != name) or found


def scoped(name: str, scope: str, action: Action) -> Iterator[Rule]:
    """Rules for Claude Code's `Tool(scope)`."""
    tools = translate(name)
    for pattern in scope_patterns(tools[0] if tools else name, scope or "*"):
        yield from rules(tools, pattern, action)


def rules(tools: tuple[str, ...], pattern: str, action: Action) -> Iterator[Rule]:
    for tool in tools:
        spellings = [pattern]
        if tool in PATH_TOOLS:
            path = re.sub(r"^\$HOME(?=/|$)", "~", pattern)
            if action == "allow" or "/" in path[2:].rstrip("/"):  # Else it keeps a name at the top.
                path = path.removeprefix("./")
            spellings = [path, path.replace("**/", "")]  # `**/` also stands for no folder.
        yield from (Rule(tool, spelling, action) for spelling in dict.fromkeys(spellings))
