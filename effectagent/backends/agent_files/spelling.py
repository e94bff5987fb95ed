"""Rules as other products write them, in the names of our own tools."""

from __future__ import annotations

import re
from collections.abc import Iterator

from effectagent.backends.agent_files.tool_names import ARGUMENTS, translate
from effectagent.backends.rules.builtin import PATH_TOOLS
from effectagent.domain import Rule
from effectagent.domain.permissions import Action as Action

_ITEM = r"[\w*-]++(?:\((?:[^()]|\([^()]*+\))*+\))?"
_LIST = re.compile(rf"{_ITEM}(?:[\s,]++{_ITEM})++,?")
_PARAMETER = re.compile(r"(\w+)\s*:\s*(.+)", re.DOTALL)
# The arguments that a rule's pattern is about anyway.
_TARGETS = ("command", "file_path", "path", "subagent_type", "skill")


def parse_rule(text: str, action: Action) -> tuple[Rule, ...]:
    """What `bash:rm *`, `Bash(rm:*)`, `Agent(a, b)` or `mcp__db` means. Raises `ValueError`.

    Claude Code's flags take a list, such as `Bash(rm:*),Edit`, so this does too.
    """
    written = (Rule.parse(each, action) for each in listed_rules(text))
    return tuple(ours for rule in written for ours in meaning(rule))


def listed_rules(text: str) -> list[str]:
    """The rules in a list such as `Bash(rm:*), Edit`. Any other text is one rule."""
    # `bash rm` is a slip for `bash:rm`. Read as a list, it would cover every command.
    is_list = _LIST.fullmatch(text.strip()) and (
        "(" in text or not re.search(r"[^\s,]\s+[^\s,]", text)
    )
    return re.findall(_ITEM, text) if is_list else [text]


def meaning(rule: Rule) -> tuple[Rule, ...]:
    """A rule as it was written, in our names."""
    name, pattern, action = rule.tool, rule.pattern, rule.action
    found = tuple(
        scoped(name, pattern, action) if rule.glob else rules(translate(name), pattern, action)
    )
    is_alias = name not in translate(name)[:1]
    return tuple(each for each in found if not (is_alias and each.tool == name)) or found or (rule,)


def scoped(name: str, scope: str, action: Action) -> Iterator[Rule]:
    """Rules for Claude Code's `Tool(scope)`."""
    for tool in translate(name):
        for part in re.split("," if tool == "task" else r"(?<=\*),(?![^{}]*\})", scope):
            yield from _scoped(tool, part.strip() or "*", action)


def _scoped(tool: str, scope: str, action: Action) -> Iterator[Rule]:
    if action != "allow" and (parameter := _PARAMETER.fullmatch(scope)):
        name, value = parameter.groups()
        if tool.startswith("mcp__"):
            ours = None if "*" in tool else name
        elif name in _TARGETS:
            ours, scope = None, scope if value == "*" else value
        else:
            ours = ARGUMENTS.get(tool, {}).get(name)
        if ours:
            yield Rule(f"{tool}.{ours}", value, action)
            return
    if tool not in PATH_TOOLS or scope == "*":
        yield Rule(tool, re.sub(r":\*$", " *", scope), action)
        return
    path = re.sub(r"\\([][])|\\([ !#()])", lambda m: m[2] or f"[{m[1]}]", _at_home(scope))
    path = re.sub(r"^/(?!/)", "./", path).replace("[^", "[!")
    # What may not be read may not be overwritten either.
    for each in (tool, "edit") if (tool, action) == ("read", "deny") else (tool,):
        yield Rule(each, path, action, glob=True)
        if action != "allow" and re.match(r"/\w", scope):  # People take it for an absolute path.
            yield Rule(each, scope, action)


def rules(tools: tuple[str, ...], pattern: str, action: Action) -> Iterator[Rule]:
    """Rules for a pattern as we and opencode write it."""
    for tool in tools:
        yield Rule(tool, _at_home(pattern) if tool in PATH_TOOLS else pattern, action)


def _at_home(path: str) -> str:
    return re.sub(r"^\$HOME(?=/|$)", "~", path)
