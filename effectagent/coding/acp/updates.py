"""The event stream, told to an editor. A stored session is told from the same events."""

from __future__ import annotations

from pathlib import Path
from secrets import token_hex
from typing import Any

from acp import Client, schema
from attrs import Factory, define, evolve

from effectagent.backends.local.decoding import decode
from effectagent.coding.acp.buffers import MAX_BUFFER
from effectagent.coding.acp.calls import Shown, content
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
    ToolError,
    ToolFinished,
    ToolProgress,
    ToolStarted,
    UserMessage,
    Warned,
)
from effectagent.kernel import Effect, catch, service
from effectagent.rules import clean
from effectagent.services import Files, Location

_files = service(Files)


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
                await self.send(
                    schema.UsageUpdate(
                        session_update="usage_update", used=event.tokens, size=event.window
                    )
                )
            case TextDelta() if main:
                self._streamed = True
                await self.say(event.text)
            case ReasoningDelta() if main:
                chunk = schema.AgentThoughtChunk
                await self.send(
                    chunk(session_update="agent_thought_chunk", content=_text(event.text))
                )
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
                if not result.is_error and (entries := shown.plan()) is not None:
                    await self.send(schema.AgentPlanUpdate(session_update="plan", entries=entries))
            case Retrying() if main and self._streamed:  # The protocol cannot take text back.
                self._streamed = False
                await self.remark(f"That reply broke off, and starts again: {event.error}")
            case Compacted() if main:
                await self.remark(f"Compacted from {event.before:,} to {event.after:,} tokens.")
            case JobFinished() if main:
                await self.remark(f"Job {event.id} ({line(event.description, 60)}) {event.detail}.")
            case Warned():
                await self.remark(f"Warning: {event.message}")

    async def send(self, update: Any) -> None:
        await self.client.session_update(session_id=self.session, update=update)

    async def remark(self, text: str) -> None:
        """Say something of our own, in a paragraph apart from the model's text."""
        await self.say(f"{self._gap}> {line(text, 2000)}\n\n")
        self._gap = ""

    async def prompted(self, message: UserMessage) -> None:
        self._gap = ""
        pictures = (
            schema.ImageContentBlock(type="image", data=each.data, mime_type=each.media_type)
            for each in message.images
            if each.media_type.startswith("image/")
        )
        blocks: list[Any] = [_text(message.text), *pictures]
        for block in blocks:
            await self.send(
                schema.UserMessageChunk(session_update="user_message_chunk", content=block)
            )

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
        if shown.kind != "edit" or shown.path is None:
            return {}
        data = await catch(ToolError)(_files.locate(shown.path).bind(_start))
        decoded = decode(data) if isinstance(data, bytes) and len(data) <= MAX_BUFFER else None
        before = decoded.text if decoded else None
        return {"content": shown.diff(before), "locations": shown.locations(before)}

    async def _announce(self, source: Source, call: ToolCall, place: str) -> Shown:
        subagent = source.agent if source.session != self.session else ""
        shown = Shown(f"{source.session}:{place}", call, self.folder, subagent)
        self._open[source.session, call.id], self._gap = shown, ""
        start = schema.ToolCallStart(
            session_update="tool_call",
            tool_call_id=shown.id,
            title=shown.title,
            kind=shown.kind,
            status="pending",
            content=shown.diff(),
            locations=shown.locations(),
            raw_input=shown.arguments,
        )
        await self.send(start)
        return shown

    async def _progress(self, shown: Shown, status: Any, **more: Any) -> None:
        given = {key: value for key, value in more.items() if value is not None}
        progress = schema.ToolCallProgress
        await self.send(
            progress(
                session_update="tool_call_update", tool_call_id=shown.id, status=status, **given
            )
        )

    async def say(self, text: str) -> None:
        if text:
            self._gap = "\n\n"
            chunk = schema.AgentMessageChunk(
                session_update="agent_message_chunk", content=_text(text)
            )
            await self.send(chunk)


def _text(text: str) -> schema.TextContentBlock:
    return schema.TextContentBlock(type="text", text=clean(text))


def _start(at: Location) -> Effect[bytes, ToolError]:
    return _files.read(at.path, 0, MAX_BUFFER + 1)
