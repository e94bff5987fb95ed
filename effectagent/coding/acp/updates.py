"""The event stream and its tool calls, told to an editor. A stored session is told the same way."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from secrets import token_hex
from typing import Any, cast

from acp import Client, schema
from attrs import Factory, define, evolve, frozen

from effectagent.coding.cli import changes
from effectagent.coding.cli.output import line
from effectagent.domain import (
    Compacted,
    Event,
    JobFinished,
    ReasoningDelta,
    Retrying,
    Source,
    StepFinished,
    StepStarted,
    TextDelta,
    ToolCall,
    ToolFinished,
    ToolProgress,
    ToolResult,
    ToolStarted,
    UserMessage,
    Warned,
)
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
_PROGRESS = {"active": "in_progress", "done": "completed"}


@frozen
class Shown:
    """One call, under an id that is unique in the editor's session."""

    id: str
    call: ToolCall
    folder: Path
    subagent: str = ""

    @property
    def arguments(self) -> dict[str, Any]:
        return cast("dict[str, Any]", json.loads(self.call.arguments))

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

    def about(self, texts: tuple[str | None, str] | None = None) -> dict[str, Any]:
        """Its file and its diff: of the whole file if `texts` gives that, or else of the part."""
        if self.path is None:
            return {}
        number, before = self.arguments.get("offset"), (texts and texts[0]) or ""
        if (old := self._text("old")) and old in before:
            number = before.count("\n", 0, before.index(old)) + 1
        valid = type(number) is int and 0 < number < 2**31
        about: dict[str, Any] = {
            "locations": [{"path": self.path, "line": number if valid else None}]
        }
        if texts := texts or changes.texts_of(self.arguments):
            sides = {"old_text": texts[0] and clean(texts[0]), "new_text": clean(texts[1])}
            about["content"] = [{"type": "diff", "path": self.path, **sides}]
        return about

    def plan(self) -> list[dict[str, str]]:
        return [
            {
                "content": str(item.get("text", "")),
                "priority": "medium",
                "status": _PROGRESS.get(str(item.get("status")), "pending"),
            }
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
    return schema.ContentToolCallContent(type="content", content=_block(fenced(text)))


@define
class Updates:
    client: Client
    session: str
    folder: Path
    finish: str = "stop"  # Why the main agent's latest reply ended.
    _open: dict[tuple[str, str], Shown] = Factory(dict)  # By session and the model's id for it.
    _streamed: bool = False
    _gap: str = ""  # What parts the next reply from the text before it.

    async def __call__(self, event: Event) -> None:
        source, main = event.source, not event.source.depth
        match event:
            case StepStarted() if main:
                self._streamed = False
                await self.send("usage_update", used=event.tokens, size=event.window)
            case TextDelta() if main:
                self._streamed = True
                await self.say(event.text)
            case ReasoningDelta() if main:
                await self.send("agent_thought_chunk", content=_block(event.text))
            case StepFinished(reply=reply):
                if main:
                    await self.say("" if self._streamed else reply.message.text)
                    self.finish, self._streamed = reply.finish, False
                for number, call in enumerate(reply.message.calls):
                    await self._announce(source, call, f"{event.position}.{number}")
            case ToolStarted():
                shown = await self.shown(source, event.call)
                await self._progress(shown, "in_progress", **await self.preview(shown))
            case ToolProgress() if event.text:
                shown = await self.shown(source, event.call)
                await self._progress(
                    shown, "in_progress", content=[content(line(event.text, 2000))]
                )
            case ToolFinished(result=result):
                shown = await self.shown(source, event.call)
                del self._open[source.session, event.call.id]
                status = "failed" if result.is_error else "completed"
                await self._progress(shown, status, content=shown.outcome(result))
                if main and event.call.name == "todo" and not result.is_error:
                    await self.send("plan", entries=shown.plan())
            case Retrying() if main and self._streamed:  # The protocol cannot take text back.
                self._streamed = False
                await self.remark(f"That reply broke off, and starts again: {event.error}")
            case Compacted() if main:
                await self.remark(f"Compacted from {event.before:,} to {event.after:,} tokens.")
            case JobFinished() if main:
                await self.remark(f"Job {event.id} ({line(event.description, 60)}) {event.detail}.")
            case Warned():
                await self.remark(f"Warning: {event.message}")

    async def send(self, kind: str, /, **fields: Any) -> None:
        update: Any = {"sessionUpdate": kind, **fields}  # The SDK checks it against the schema.
        await self.client.session_update(session_id=self.session, update=update)

    async def remark(self, text: str) -> None:
        """Say something of our own, in a paragraph apart from the model's text."""
        await self.say(f"{self._gap}> {line(text, 2000)}\n\n")
        self._gap = ""

    async def prompted(self, message: UserMessage) -> None:
        self._gap = ""
        await self.send("user_message_chunk", content=_block(message.text))
        for each in (each for each in message.images if each.media_type.startswith("image/")):
            picture = {"type": "image", "data": each.data, "mime_type": each.media_type}
            await self.send("user_message_chunk", content=picture)

    async def abandon(self) -> None:
        """The turn is over, so no call may go on looking as if it ran."""
        left, self._open, self._gap = self._open.values(), {}, ""
        for shown in left:
            await self._progress(shown, "failed", content=[content("It did not finish.")])

    async def shown(self, source: Source, call: ToolCall) -> Shown:
        """The call as the editor knows it. One that is taken up again is announced anew."""
        known = self._open.get((source.session, call.id))
        if known and known.call != call:  # A hook has rewritten it.
            known = self._open[source.session, call.id] = evolve(known, call=call)
            await self._progress(known, "pending", title=known.title, raw_input=known.arguments)
        return known or await self._announce(source, call, f"{call.id}-{token_hex(3)}")

    async def preview(self, shown: Shown) -> dict[str, Any]:
        """The diff of an edit against the file as it is now, and the line that it is at."""
        return shown.about(await changes.outcome(shown.call)) if shown.kind == "edit" else {}

    async def _announce(self, source: Source, call: ToolCall, place: str) -> Shown:
        subagent = source.agent if source.session != self.session else ""
        shown = Shown(f"{source.session}:{place}", call, self.folder, subagent)
        self._open[source.session, call.id], self._gap = shown, ""
        heading = {"title": shown.title, "kind": shown.kind, "raw_input": shown.arguments}
        await self.send(
            "tool_call", tool_call_id=shown.id, status="pending", **heading, **shown.about()
        )
        return shown

    async def _progress(self, shown: Shown, status: str, **more: Any) -> None:
        given = {key: value for key, value in more.items() if value is not None}
        await self.send("tool_call_update", tool_call_id=shown.id, status=status, **given)

    async def say(self, text: str) -> None:
        if text:
            self._gap = "\n\n"
            await self.send("agent_message_chunk", content=_block(text))


def _block(text: str) -> schema.TextContentBlock:
    return schema.TextContentBlock(type="text", text=clean(text))
