"""Our tool calls as Claude Code would make them, since that is what hooks are written for."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from effectagent.backends.agent_files.spelling import ARGUMENTS
from effectagent.services import ToolOutput

_THEIRS = {
    **{tool: (tool.title(),) for tool in ("read", "write", "bash", "glob", "grep", "skill")},
    "edit": ("Edit", "MultiEdit"),
    "task": ("Task", "Agent"),
    "todo": ("TodoWrite",),
}
THEIR_TOOLS = ("recall", "job", *(name for names in _THEIRS.values() for name in names))


def their_names(tool: str) -> tuple[str, ...]:
    return _THEIRS.get(tool, (tool,))


def has_file(tool: str) -> bool:
    return "file_path" in ARGUMENTS.get(tool, ())


def their_input(tool: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    names = {ours: theirs for theirs, ours in ARGUMENTS.get(tool, {}).items()}
    return _timed(tool, {names.get(key, key): value for key, value in arguments.items()}, 1000)


def our_arguments(tool: str, given: Mapping[str, Any], schema: Mapping[str, Any]) -> dict[str, Any]:
    """Theirs have arguments that ours lack, such as a command's `description`."""
    names, known = ARGUMENTS.get(tool, {}), schema.get("properties")
    ours = {names.get(key, key): value for key, value in given.items()}
    if tool in _THEIRS and known:
        ours = {key: value for key, value in ours.items() if key in known}
    return _timed(tool, ours, 1 / 1000)


def their_response(tool: str, given: Mapping[str, Any], output: ToolOutput) -> dict[str, Any]:
    text, path, success = output.text, given.get("file_path"), not output.is_error
    if tool == "bash":
        return {"stdout": text, "stderr": "", "interrupted": False, "success": success}
    file = {"filePath": path, "file": {"filePath": path, "content": text}} if has_file(tool) else {}
    return {**file, "success": success, "content": text}


def our_text(response: object, before: str) -> str:
    """The result that a hook's response stands for. It may hold the text twice, and change one."""
    texts = list(dict.fromkeys(_texts(response)))
    changed = [text for text in texts if text != before]
    return "\n".join(changed or texts) if texts else json.dumps(response)


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        yield from (text for each in value for text in _texts(each))
    elif isinstance(value, dict):
        for key in ("stdout", "content", "text", "file"):
            yield from _texts(value.get(key))
        yield from filter(None, _texts(value.get("stderr")))


def _timed(tool: str, arguments: dict[str, Any], factor: float) -> dict[str, Any]:
    """A command's timeout is in milliseconds there, and in seconds here."""
    if tool == "bash" and type(arguments.get("timeout")) in (int, float):
        arguments["timeout"] *= factor
    return arguments
