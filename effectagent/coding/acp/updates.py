"""The event stream and its tool calls, told to an editor. A stored session is told the same way."""

import json
import os
import re
from pathlib import Path
from secrets import token_hex
from typing import Any

from acp import Client, schema
from attrs import Factory, define, evolve, frozen

from effectagent import domain
from effectagent.coding.cli import calls
from effectagent.coding.cli.output import line
from effectagent.domain import Event, Source, ToolCall, ToolResult, UserMessage
from effectagent.rules import clean

MAX_SHOWN = 20_000  # Characters of a result.
_EDITS = ("write", "edit")
_KINDS = {"read": "read", "skill": "read", "write": "edit", "edit": "edit", "bash": "execute"}
_KINDS |= {"glob": "search", "grep": "search", "recall": "search", "todo": "think", "task": "think"}
_SUBJECTS = ("command", "pattern", "path", "description", "name", "query")
_PROGRESS = {"active": "in_progress", "done": "completed"}


@frozen
class Shown:
    """One call, under an id that is unique in the editor's session."""

    id: str
    call: ToolCall
    folder: Path
    whose: str  # A subagent's name in brackets, or nothing.

    @property
    def arguments(self) -> Any:
        return json.loads(self.call.arguments)

    def heading(self, title: str = "") -> dict[str, Any]:
        subject = next(filter(None, map(self._text, _SUBJECTS)), "")
        title = self.whose + (title or line(f"{self.call.name} {subject}", 200))
        kind = _KINDS.get(self.call.name, "other")
        return {"tool_call_id": self.id, "title": title, "kind": kind, "raw_input": self.arguments}

    def about(self, texts: tuple[str | None, str] | None = None) -> dict[str, Any]:
        """Its file and its diff: of the whole file if `texts` gives that, or else of the part."""
        if self.call.name not in _KINDS or not (path := self._text("path")) or "\0" in path:
            return {}
        path = os.path.normpath(self.folder / os.path.expanduser(path))
        number, before = self.arguments.get("offset"), (texts and texts[0]) or ""
        if (old := self._text("old")) and old in before:
            number = before.count("\n", 0, before.index(old)) + 1
        valid = type(number) is int and 0 < number < 2**31
        about = {"locations": [{"path": path, "line": number if valid else None}]}
        if texts := texts or calls.texts_of(self.arguments):
            sides = {"old_text": texts[0] and clean(texts[0]), "new_text": clean(texts[1])}
            about["content"] = [{"type": "diff", "path": path, **sides}]
        return about

    async def preview(self) -> dict[str, Any]:
        """The diff of an edit against the file as it is now, and the line that it is at."""
        return self.about(await calls.outcome(self.call)) if self.call.name in _EDITS else {}

    def _text(self, name: str) -> str:
        value = self.arguments.get(name)
        return clean(value) if isinstance(value, str) else ""


def fenced(text: str, language: str = "") -> str:
    """Editors draw text as Markdown, so it goes in a fence that nothing in it can close."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`+", text)), 0)
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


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
            case domain.StepStarted() if main:
                self._streamed = False
                await self.send("usage_update", used=event.tokens, size=event.window)
            case domain.TextDelta() if main:
                self._streamed = True
                await self.say(event.text)
            case domain.ReasoningDelta() if main:
                await self.send("agent_thought_chunk", content=_block(event.text))
            case domain.StepFinished(reply=reply):
                if main:
                    await self.say("" if self._streamed else reply.message.text)
                    self.finish, self._streamed = reply.finish, False
                for number, call in enumerate(reply.message.calls):
                    await self._announce(source, call, f"{event.position}.{number}")
            case domain.ToolStarted():
                shown = await self.shown(source, event.call)
                await self._progress(shown, "in_progress", **await shown.preview())
            case domain.ToolProgress() if event.text:
                shown = await self.shown(source, event.call)
                await self._progress(shown, "in_progress", line(event.text, 2000))
            case domain.ToolFinished():
                await self._finished(await self.shown(source, event.call), source, event.result)
            case domain.Retrying() if main and self._streamed:
                self._streamed = False  # The protocol cannot take text back.
                await self.remark(f"That reply broke off, and starts again: {event.error}")
            case domain.Compacted() if main:
                await self.remark(f"Compacted from {event.before:,} to {event.after:,} tokens.")
            case domain.JobFinished() if main:
                await self.remark(f"Job {event.id} ({line(event.description, 60)}) {event.detail}.")
            case domain.Warned():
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
            await self._progress(shown, "failed", "It did not finish.")

    async def shown(self, source: Source, call: ToolCall) -> Shown:
        """The call as the editor knows it. One that is taken up again is announced anew."""
        known = self._open.get((source.session, call.id))
        if known and known.call != call:  # A hook has rewritten it.
            known = self._open[source.session, call.id] = evolve(known, call=call)
            await self._progress(known, "pending", **known.heading())
        return known or await self._announce(source, call, f"{call.id}-{token_hex(3)}")

    async def _announce(self, source: Source, call: ToolCall, place: str) -> Shown:
        whose = f"[{line(source.agent)}] " if source.session != self.session else ""
        shown = Shown(f"{source.session}:{place}", call, self.folder, whose)
        self._open[source.session, call.id], self._gap = shown, ""
        await self.send("tool_call", status="pending", **shown.heading(), **shown.about())
        return shown

    async def _finished(self, shown: Shown, source: Source, result: ToolResult) -> None:
        del self._open[source.session, shown.call.id]
        failed, text = result.is_error, calls.shortened(result.text, MAX_SHOWN)
        told = text if failed or shown.call.name not in _EDITS else None  # Or its diff stays.
        await self._progress(shown, "failed" if failed else "completed", told)
        if shown.call.name == "todo" and not (failed or source.depth):
            items = [item for item in shown.arguments.get("items", ()) if isinstance(item, dict)]
            rows = [(str(it.get("text", "")), _PROGRESS.get(str(it.get("status")))) for it in items]
            plan = [{"content": t, "priority": "medium", "status": s or "pending"} for t, s in rows]
            await self.send("plan", entries=plan)

    async def _progress(self, of: Shown, status: str, text: str | None = None, **more: Any) -> None:
        if text is not None:
            more["content"] = [{"type": "content", "content": _block(fenced(text))}]
        await self.send("tool_call_update", **{"tool_call_id": of.id, "status": status} | more)

    async def say(self, text: str) -> None:
        if text:
            self._gap = "\n\n"
            await self.send("agent_message_chunk", content=_block(text))


def _block(text: str) -> schema.TextContentBlock:
    return schema.TextContentBlock(type="text", text=clean(text))
