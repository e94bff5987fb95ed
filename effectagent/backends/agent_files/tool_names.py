"""What other products call our tools."""

from __future__ import annotations

import difflib
import functools
import re

from effectagent.backends.mcp.servers import tool_name

BUILT_IN = (
    "read",
    "write",
    "edit",
    "glob",
    "grep",
    "bash",
    "todo",
    "skill",
    "recall",
    "task",
    "job",
)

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


def _table(rows: dict[str, str]) -> dict[str, tuple[str, ...]]:
    return {name: tuple(ours.split()) for ours, names in rows.items() for name in names.split()}


_EQUAL = {name: (name,) for name in BUILT_IN} | _table(_SAME)
_GRANTS = _EQUAL | _table(_SERVED)


def translate(name: str, *, granting: bool = False) -> tuple[str, ...]:
    """Our names or globs for `name`. One that we do not know stays: it may be the user's tool."""
    if name.lower().startswith("mcp__"):
        server, parted, tool = name[5:].partition("__")
        return (tool_name(server, tool if parted else "*"),)
    group, _, leaf = name.rpartition("/")
    if group and _fold(group) not in _TOOL_SETS.split():
        return (tool_name(group, leaf),)
    found = (_GRANTS if granting else _EQUAL).get(_fold(group if leaf == "*" and group else leaf))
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
    folded = _fold(name[:80])
    if folded in _GRANTS or "*" in name:
        return None
    alike = [known for known in BUILT_IN if known[0] == folded[:1]]
    swapped = [known for known in alike if sorted(known) == sorted(folded)]
    return next(iter(swapped or difflib.get_close_matches(folded, alike, 1, 0.85)), None)


def _fold(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")
