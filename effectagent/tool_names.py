"""The tools that an agent can name. Each is imported when first asked for."""

from importlib import import_module

from effectagent.services import Tool

BUILTIN = {
    "read": "coding.tools.files",
    "write": "coding.tools.files",
    "edit": "coding.tools.files",
    "glob": "coding.tools.search",
    "grep": "coding.tools.search",
    "bash": "coding.tools.bash",
    "todo": "features.pinning",
    "skill": "features.pinning",
    "recall": "features.recall.tool",
    "memory": "features.memory",
    "run_code": "features.code.tool",
    "task": "features.subagents",
    "job": "features.jobs.board",
}


def builtin(name: str) -> Tool:
    found: Tool = getattr(import_module(f"effectagent.{BUILTIN[name]}"), name)
    return found
