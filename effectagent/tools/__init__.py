"""Built-in tools, as effect programs over services. Each is imported when first asked for."""

from __future__ import annotations

from importlib import import_module

from effectagent.services import Tool

BUILTIN = {
    "read": "files",
    "write": "files",
    "edit": "files",
    "glob": "search",
    "grep": "search",
    "bash": "bash",
    "todo": "todo",
    "skill": "skill",
    "recall": "recall",
    "task": "task",
    "job": "job",
}


def builtin(name: str) -> Tool:
    found: Tool = getattr(import_module(f"{__name__}.{BUILTIN[name]}"), name)
    return found
