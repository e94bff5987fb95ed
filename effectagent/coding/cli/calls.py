"""What a call is and what it does to a file, for the terminal, editors and reports."""

import json
import re
from collections.abc import Mapping
from difflib import unified_diff
from itertools import takewhile
from operator import eq
from typing import Any

from effectagent.backends.local.decoding import document
from effectagent.coding.cli.output import line
from effectagent.coding.tools.replace import replace
from effectagent.domain import ToolCall, ToolError, ToolResult
from effectagent.kernel import Do, blocking, catch, effect, service
from effectagent.services import Files

_CONTEXT = 3
_MAX_COMPARED = 4_000  # Lines. More are shown as all removed and all added, which is quick.
_MAX_BYTES = 5 << 20
_files = service(Files)


def describe(call: ToolCall) -> str:
    arguments = json.loads(call.arguments)
    if texts_of(arguments):  # Its diff follows.
        arguments = {"path": arguments["path"]}
    if isinstance(arguments.get("background"), bool):  # Its job has a line of its own.
        del arguments["background"]
    shown = (
        value if isinstance(value, str) else f"{name}={json.dumps(value, ensure_ascii=False)}"
        for name, value in ({} if is_plan(arguments) else arguments).items()
    )  # A bare `true` or `2` would say nothing.
    return line(f"{call.name} {' '.join(shown)}")


def is_denial(result: ToolResult) -> bool:
    """Whether a rule, a hook or a person kept the call from running."""
    return result.is_error and bool(re.match("Permission denied: (a rule|a hook|`)", result.text))


def is_plan(arguments: dict[str, Any]) -> bool:
    match arguments:
        case {"items": [{"text": _, "status": _}, *_]}:
            return True
    return False


def arguments_of(call: ToolCall, *, beside_diff: bool) -> dict[str, str]:
    """Each as text, without those that a diff stands for."""
    return {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in json.loads(call.arguments).items()
        if not (beside_diff and name in ("old", "new", "content"))
    }


def shortened(text: str, most: int) -> str:
    """Its start and its end, since the end is where a command says what went wrong."""
    half = most // 2
    return text if len(text) <= most else f"{text[:half]}\n[… left out …]\n{text[-half:]}"


def diff(before: str, after: str, *, numbered: bool = True) -> list[str]:
    """Lines that start with a space, `-`, `+` or `@`."""
    texts = (text.replace("\r\n", "\n") for text in (before, after))
    old, new = (text.removesuffix("\n").split("\n") if text else [] for text in texts)
    start = max(sum(takewhile(bool, map(eq, old, new))) - _CONTEXT, 0)
    old, new = old[start:], new[start:]
    end = max(sum(takewhile(bool, map(eq, old[::-1], new[::-1]))) - _CONTEXT * 2, 0)
    old, new = old[: len(old) - end], new[: len(new) - end]
    found = ["@@ -1", *(f"-{each}" for each in old), *(f"+{each}" for each in new)]
    if len(old) + len(new) <= _MAX_COMPARED:
        found = list(unified_diff(old, new, n=_CONTEXT, lineterm=""))[2:]
    for at, text in enumerate(found):
        if hunk := re.match(r"@@ -(\d+)", text):
            found[at] = f"@@ line {start + int(hunk[1])}" if numbered else "@@"
    return found if numbered and old else found[1:]


def texts_of(arguments: Mapping[str, Any]) -> tuple[str | None, str] | None:
    """The old text and the new, if the arguments are those of an edit or a write."""
    match arguments:
        case {"path": str(), "old": str(old), "new": str(new)}:
            return old, new
        case {"path": str(), "content": str(new)}:
            return None, new
    return None


def stated(call: ToolCall) -> list[str] | None:
    """The change as far as the call itself shows it. None if it is not a change to a file."""
    texts = texts_of(json.loads(call.arguments))
    return texts and diff(texts[0] or "", texts[1], numbered=False)


@effect
def outcome(call: ToolCall) -> Do[tuple[str | None, str] | None]:
    """The file's text now, if it has one, and after the call. None if that cannot be told."""
    arguments = json.loads(call.arguments)
    if (texts := texts_of(arguments)) is None:
        return None
    reading = _files.locate(arguments["path"]).bind(lambda at: _files.read(at.path, 0, _MAX_BYTES))
    data, (old, new) = (yield from catch(ToolError)(reading)), texts
    if isinstance(data, ToolError):
        return texts

    def compared() -> tuple[str, str] | None:
        before = document(data) if len(data) < _MAX_BYTES else None
        if before and old is None:
            return before.text, new
        edited = before and replace(data, old or "", new, bool(arguments.get("all")), False)
        after = document(edited[0]) if isinstance(edited, tuple) else None
        return (before.text, after.text) if before and after else None

    return (yield from blocking(compared))


@effect
def foreseen(call: ToolCall) -> Do[list[str] | None]:
    """The change that the call would make to the file as it is now."""
    if texts := (yield from outcome(call)):
        return (yield from blocking(lambda: diff(texts[0] or "", texts[1])))
    rows = stated(call)
    return None if rows is None else ["@@ the file is there, but cannot be compared", *rows]
