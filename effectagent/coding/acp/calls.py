"""How an editor is to show a tool call."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any, Literal

from acp import schema
from attrs import frozen

from effectagent.coding.cli.output import line
from effectagent.domain import ToolCall, ToolResult
from effectagent.rules import clean

MAX_SHOWN = 20_000  # Characters of a result.

_KINDS: dict[str, schema.ToolKind] = {
    **dict.fromkeys(("read", "skill"), "read"),
    **dict.fromkeys(("write", "edit"), "edit"),
    **dict.fromkeys(("glob", "grep", "recall"), "search"),
    **dict.fromkeys(("todo", "task"), "think"),
    "bash": "execute",
}
_SUBJECTS = ("command", "pattern", "path", "description", "name", "query")
_PROGRESS: dict[str, Literal["in_progress", "completed"]] = {
    "active": "in_progress",
    "done": "completed",
}


@frozen
class Shown:
    """One call, under an id that is unique in the editor's session."""

    id: str
    call: ToolCall
    folder: Path
    subagent: str = ""

    @property
    def arguments(self) -> dict[str, Any]:
        try:
            given = json.loads(self.call.arguments)
        except (ValueError, RecursionError):
            return {}
        return given if isinstance(given, dict) else {}

    @property
    def kind(self) -> schema.ToolKind:
        return _KINDS.get(self.call.name, "other")

    @property
    def title(self) -> str:
        subject = next(filter(None, map(self._text, _SUBJECTS)), "")
        return line(self.whose(f"{self.call.name} {subject}"), 200)

    def whose(self, text: str) -> str:
        return f"[{self.subagent}] {text}" if self.subagent else text

    @property
    def path(self) -> str | None:
        if self.call.name not in _KINDS or not (path := self._text("path")) or "\0" in path:
            return None
        return os.path.normpath(self.folder / os.path.expanduser(path))

    def locations(self, before: str | None = None) -> list[schema.ToolCallLocation] | None:
        if self.path is None:
            return None
        number = self.arguments.get("offset")
        if before and (old := self._text("old")) and old in before:
            number = before.count("\n", 0, before.index(old)) + 1
        valid = type(number) is int and 0 < number < 2**31
        return [schema.ToolCallLocation(path=self.path, line=number if valid else None)]

    def diff(self, before: str | None = None) -> list[Any] | None:
        """The whole file on both sides if `before` gives it, or else the part that changes."""
        if self.kind != "edit" or self.path is None:
            return None
        old: str | None = before
        new = self._text("content")
        if "old" in self.arguments:
            old, new = self._text("old"), self._text("new")
            if before and old and old in before:
                old, new = before, before.replace(old, new, -1 if self.arguments.get("all") else 1)
        diff = schema.FileEditToolCallContent(
            type="diff", path=self.path, old_text=old, new_text=new
        )
        return [diff]

    def plan(self) -> list[schema.PlanEntry] | None:
        """The to-do list, if this call of the main agent's set it."""
        if self.call.name != "todo" or self.subagent:
            return None
        return [
            schema.PlanEntry(
                content=str(item.get("text", "")),
                priority="medium",
                status=_PROGRESS.get(str(item.get("status")), "pending"),
            )
            for item in self.arguments.get("items", ())
            if isinstance(item, dict)
        ]

    def outcome(self, result: ToolResult) -> list[Any] | None:
        """None leaves a successful edit's diff in its place."""
        if self.kind == "edit" and not result.is_error:
            return None
        text = result.text
        if len(text) > MAX_SHOWN:
            text = f"{text[: MAX_SHOWN // 2]}\n[...]\n{text[-MAX_SHOWN // 2 :]}"
        return [content(text)]

    def _text(self, name: str) -> str:
        value = self.arguments.get(name)
        return clean(value) if isinstance(value, str) else ""


def fenced(text: str, language: str = "") -> str:
    """Editors draw text as Markdown, so it goes in a fence that nothing in it can close."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`+", text)), 0)
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def content(text: str) -> schema.ContentToolCallContent:
    block = schema.TextContentBlock(type="text", text=fenced(text))
    return schema.ContentToolCallContent(type="content", content=block)
