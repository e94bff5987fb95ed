"""Tools and rules as other products write them, in the names of our own tools."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator

from attrs import evolve

from effectagent.backends.agent_files.keys import near_miss
from effectagent.backends.mcp.servers import tool_name
from effectagent.backends.rules.builtin import PATH_TOOLS
from effectagent.domain import Rule
from effectagent.domain.permissions import Action as Action
from effectagent.features.mending import folded
from effectagent.tool_names import BUILTIN

_ITEM = r"[\w*-]++(?:\((?:[^()]|\([^()]*+\))*+\))?"
_LIST = re.compile(rf"{_ITEM}(?:[\s,]++{_ITEM})++,?")
_PARAMETER = re.compile(r"(\w+)\s*:\s*(.+)", re.DOTALL)
# The arguments that a rule's pattern is about anyway.
_TARGETS = ("command", "file_path", "path", "subagent_type", "skill")
# The same tool by another name: to forbid one is to forbid the other.
_SAME = {
    "read": "view readfile",
    "write": "create createfile writefile",
    "edit": "multiedit patch applypatch strreplace strreplaceeditor editfile",
    "edit write": "editfiles",
    "glob": "filesearch globfiles",
    "grep": "textsearch grepsearch grepfiles",
    "glob grep": "search",
    "bash": "shell execute terminal runcommands runinterminal runshellcommand "
    "executeshellcommand terminalcommand",
    "todo": "todos todowrite managetodolist",
    "task": "agent subagent customagent runsubagent agentspawn",
    "outside": "externaldirectory",
}
# Ours does this one's job, and more: to forbid it says nothing of ours.
_SERVED = {
    "glob": "ls list listdir listdirectory listfiles",
    "read glob grep": "codebase",
    "bash": "powershell",
    "todo": "taskcreate taskupdate",
    "job": "bashoutput killshell killbash taskoutput taskstop",
}
_FILE = {"file_path": "path"}
_BACKGROUND = {"run_in_background": "background"}
# Claude Code's names for our tools' arguments.
ARGUMENTS = {
    "read": _FILE | {"offset": "offset", "limit": "limit"},
    "write": _FILE,
    "edit": _FILE | {"old_string": "old", "new_string": "new", "replace_all": "all"},
    "bash": _BACKGROUND,
    "task": _BACKGROUND | {"subagent_type": "agent"},
    "todo": {"todos": "items"},
    "skill": {"skill": "name"},
}
# Copilot writes `SET/TOOL` for its own tools, and `SERVER/TOOL` for MCP's.
_TOOL_SETS = "read edit search execute web vscode agent todo browser new runcommands runtasks"


def parse_rule(text: str, action: Action) -> tuple[Rule, ...]:
    """What `bash:rm *`, `Bash(rm:*)`, `Agent(a, b)` or `mcp__db` means. Raises `ValueError`.

    Claude Code's flags take a list, such as `Bash(rm:*),Edit`, so this does too.
    """
    written = (Rule.parse(each, action) for each in listed_rules(text))
    return tuple(ours for rule in written for ours in meaning(rule))


def listed_rules(text: str) -> list[str]:
    """The rules in a list such as `Bash(rm:*), Edit`. Any other text is one rule."""
    # `bash rm` is a slip for `bash:rm`. Read as a list, it would cover every command.
    is_slip = "(" not in text and re.search(r"[^\s,]\s+[^\s,]", text)
    return re.findall(_ITEM, text) if _LIST.fullmatch(text.strip()) and not is_slip else [text]


def meaning(rule: Rule) -> tuple[Rule, ...]:
    """A rule as it was written, in our names."""
    name, action = rule.tool, rule.action
    # `search` could be the user's own tool, but a rule that has it as an alias is not about that.
    ours, *more = translate(name) or (name,)
    tools = (ours, *(tool for tool in more if tool != name))
    if not rule.glob:
        return rules(tools, rule.pattern, action)
    parts = re.split("," if ours == "task" else r"(?<=\*),(?![^{}]*\})", rule.pattern)
    scopes = [part.strip() or "*" for part in parts]
    return tuple(r for tool in tools for scope in scopes for r in _scoped(tool, scope, action))


def mended(written: Iterable[Rule], warn: Callable[[str], object]) -> Iterator[Rule]:
    """A slip in a rule must not leave allowed what it was meant to forbid."""
    for rule in written:
        yield rule
        if rule.action != "allow" and (ours := meant(rule.tool)):
            warn(f"{rule.tool} is not a tool; did you mean {ours}?")
            yield from meaning(evolve(rule, tool=ours))


def _scoped(tool: str, scope: str, action: Action) -> Iterator[Rule]:
    """Rules for Claude Code's `Tool(scope)`."""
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


def rules(tools: Iterable[str], pattern: str, action: Action) -> tuple[Rule, ...]:
    """Rules for a pattern as we and opencode write it."""
    return tuple(Rule(t, _at_home(pattern) if t in PATH_TOOLS else pattern, action) for t in tools)


def _at_home(path: str) -> str:
    return re.sub(r"^\$HOME(?=/|$)", "~", path)


def _table(rows: dict[str, str]) -> dict[str, tuple[str, ...]]:
    return {name: tuple(ours.split()) for ours, names in rows.items() for name in names.split()}


_EQUAL = {name: (name,) for name in BUILTIN} | _table(_SAME)
_GRANTS = _EQUAL | _table(_SERVED)


def translate(name: str, *, granting: bool = False) -> tuple[str, ...]:
    """Our names or globs for `name`. One that we do not know stays: it may be the user's tool."""
    if name.lower().startswith("mcp__"):
        server, parted, tool = name[5:].partition("__")
        return (tool_name(server, tool if parted else "*"),)
    group, _, leaf = name.rpartition("/")
    if group and folded(group) not in _TOOL_SETS.split():
        return (tool_name(group, leaf),)
    found = (_GRANTS if granting else _EQUAL).get(folded(group if leaf == "*" and group else leaf))
    if found is None:
        return () if group else (name,)
    # `search` could as well be the name of a Python function.
    return (*found, name) if name.islower() and not group and name not in found else found


def translate_key(name: str) -> tuple[str, ...]:
    """The same for a key of opencode's, where an MCP tool is `SERVER_TOOL`."""
    found = translate(name)
    if found == (name,) and re.search(r".[_*]", name) and not name.startswith("mcp__"):
        return (name, "mcp__" + re.sub(r"_(?!\*)", "_*", name))
    return found


@functools.lru_cache(maxsize=1024)
def meant(name: str) -> str | None:
    """The built-in tool that this unknown name narrowly misses."""
    word = folded(name[:80])
    return None if word in _GRANTS or "*" in name else near_miss(word, BUILTIN, 0.85)
