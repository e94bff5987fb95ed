"""Our tool calls as Claude Code would make them, since that is what hooks are written for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_PATH = {"path": "file_path"}
# Each tool's names there, and those of its arguments that differ.
_THEIRS: dict[str, tuple[tuple[str, ...], dict[str, str]]] = {
    "read": (("Read",), _PATH),
    "write": (("Write",), _PATH),
    "edit": (
        ("Edit", "MultiEdit"),
        _PATH | {"old": "old_string", "new": "new_string", "all": "replace_all"},
    ),
    "bash": (("Bash",), {"background": "run_in_background"}),
    "glob": (("Glob",), {}),
    "grep": (("Grep",), {}),
    "task": (("Task", "Agent"), {"agent": "subagent_type", "background": "run_in_background"}),
    "todo": (("TodoWrite",), {"items": "todos"}),
    "skill": (("Skill",), {"name": "skill"}),
}
THEIR_TOOLS = ("recall", *(name for names, _ in _THEIRS.values() for name in names))


def their_names(tool: str) -> tuple[str, ...]:
    return _THEIRS[tool][0] if tool in _THEIRS else (tool,)


def has_file(tool: str) -> bool:
    return tool in _THEIRS and "path" in _THEIRS[tool][1]


def their_input(tool: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    names = _THEIRS[tool][1] if tool in _THEIRS else {}
    return _timed(tool, {names.get(key, key): value for key, value in arguments.items()}, 1000)


def our_arguments(tool: str, given: Mapping[str, Any]) -> dict[str, Any]:
    names = {theirs: ours for ours, theirs in _THEIRS[tool][1].items()} if tool in _THEIRS else {}
    return _timed(tool, {names.get(key, key): value for key, value in given.items()}, 1 / 1000)


def their_response(tool: str, given: Mapping[str, Any], text: str) -> dict[str, Any]:
    if tool == "bash":
        return {"stdout": text, "stderr": "", "interrupted": False}
    file = {"filePath": given.get("file_path")} if has_file(tool) else {}
    return {**file, "success": True, "content": text}


def _timed(tool: str, arguments: dict[str, Any], factor: float) -> dict[str, Any]:
    """A command's timeout is in milliseconds there, and in seconds here."""
    if tool == "bash" and type(arguments.get("timeout")) in (int, float):
        arguments["timeout"] *= factor
    return arguments
