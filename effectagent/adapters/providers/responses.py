"""OpenAI's Responses API, used statelessly: the server stores nothing, and we replay it all."""

from __future__ import annotations

from typing import Any

from attrs import define, field

from effectagent.adapters.providers.wire import (
    Dialect,
    Draft,
    Json,
    Part,
    count,
    data_url,
    dumps,
    filled,
    joined,
    safe_name,
    text_or_json,
)
from effectagent.domain import (
    AssistantMessage,
    Message,
    ModelRequest,
    ToolCall,
    ToolResult,
    ToolSpec,
    Usage,
)
from effectagent.rules.validity import json_problem

_GAP = "\n\n"  # Between the messages of one reply.


class Responses(Dialect[bytes]):
    path = "/responses"

    def tool(self, spec: ToolSpec) -> Json:
        # Strict mode is the default here, and would make every optional parameter required.
        function = {"name": spec.name, "description": spec.description, "strict": False}
        return {"type": "function", **function, "parameters": spec.parameters}

    def encode(self, message: Message) -> bytes:
        if isinstance(message, AssistantMessage):
            return joined(self._items(message))
        parts = [{"type": "input_text", "text": message.text}] if message.text.strip() else []
        for image in message.images:
            parts.append({"type": "input_image", "image_url": data_url(image), "detail": "auto"})
        content = parts if message.images else message.text
        if isinstance(message, ToolResult):
            return dumps(
                {"type": "function_call_output", "call_id": message.call_id, "output": content}
            )
        return dumps({"role": "user", "content": content})

    def _items(self, message: AssistantMessage) -> list[Json]:
        """A reasoning item goes only with the item after it, and an id only with its reasoning."""
        items: list[Json] = []
        waiting: list[Json] = []
        reasoned = False
        for slot, content in filled(self.replayed(message).get("layout", []), message):
            if slot.get("type") == "reasoning":
                waiting.append(slot)
                continue
            if not content:
                reasoned, waiting = reasoned and not waiting, []
                continue
            reasoned = reasoned or bool(waiting)
            item: Json = {name: slot[name] for name in ("id", "phase") if name in slot}
            if not reasoned:
                item.pop("id", None)
            if isinstance(content, ToolCall):
                arguments = "{}" if json_problem(content.arguments) else content.arguments
                item |= {"type": "function_call", "call_id": content.id}
                item |= {"name": safe_name(content), "arguments": arguments}
            else:
                text = content.removeprefix(_GAP) if items else content
                item |= {"type": "message", "role": "assistant", "status": "completed"}
                item["content"] = [{"type": "output_text", "text": text, "annotations": []}]
            items += [*waiting, item]
            waiting = []
        return items

    def prepare(self, request: ModelRequest, most: int | None) -> tuple[bytes, Draft]:
        options = self.options(
            request,
            store=False,
            include=["reasoning.encrypted_content"],
            tool_choice=None if request.allow_calls else "none",
        )
        system = b'"instructions":%b,' % dumps(request.system) if request.system else b""
        head = system + self.tools(request) + b'"input":['
        body = self.body(head, list(filter(None, self.pieces(request))), options)
        return body, _ResponsesDraft(self.origin, most=count(options.get("max_output_tokens")))


@define
class _ResponsesDraft(Draft):
    """Deltas give the text as it comes. All else is taken from finished items."""

    most: int = 0
    streamed: dict[Any, Part] = field(factory=dict)  # Messages that are not finished, by id.
    done: list[Json] = field(factory=list)
    refused: bool = False

    def whole(self, reply: Json) -> str:
        if "output" not in reply or reply.get("status") in ("queued", "in_progress"):
            raise ValueError("it is not a finished response")
        return self._end(reply)

    def feed(self, event: Json) -> str:
        kind = event.get("type")
        if kind in ("response.output_text.delta", "response.refusal.delta"):
            self.refused |= kind == "response.refusal.delta"
            key = event.get("item_id")
            if key not in self.streamed:
                self.streamed[key] = self.add("text")
            return self._say(self.streamed[key], event["delta"])
        if kind == "response.output_item.done":
            return self._item(event["item"])
        if kind in ("response.completed", "response.incomplete", "response.failed"):
            return self._end({"status": kind.removeprefix("response.")} | event["response"])
        if kind == "error":
            self.error = event
        return ""

    def _say(self, part: Part, text: str) -> str:
        if text and not part.chunks and any(p.chunks for p in self.parts if p.kind == "text"):
            text = _GAP + text
        if text:
            part.chunks.append(text)
        return "" + text  # Raises unless it is text.

    def _item(self, item: Json) -> str:
        self.done.append(item)
        kind, kept = item.get("type"), {k: item[k] for k in ("id", "phase") if item.get(k)}
        if kind == "reasoning" and item.get("encrypted_content"):
            self.add("reasoning").extra = {
                "type": kind,
                **kept,
                "summary": item.get("summary") or [],
                "encrypted_content": item["encrypted_content"],
            }
        elif kind == "function_call":
            part = self.add("call")
            part.id, part.name, part.extra = item.get("call_id") or "", item.get("name") or "", kept
            part.chunks.append(text_or_json(item.get("arguments")))
        elif kind == "message":
            # llama.cpp leaves out ids, so fall back on the oldest one that is open.
            key = (
                item.get("id") if item.get("id") in self.streamed else next(iter(self.streamed), 0)
            )
            part = self.streamed.pop(key) if self.streamed else self.add("text")
            self.parts.sort(key=lambda other: other is part)  # It follows the items before it.
            part.extra, contents = kept, item.get("content") or ()
            self.refused |= any(content.get("type") == "refusal" for content in contents)
            if not part.chunks:
                texts = (
                    content.get("text") or content.get("refusal") or "" for content in contents
                )
                return self._say(part, "".join(texts))
        return ""

    def _end(self, response: Json) -> str:
        if response.get("error") or response.get("status") in ("failed", "cancelled"):
            self.error = response.get("error") or f"the response is {response['status']}"
            return ""
        items = response.get("output") or []
        for kind in {item.get("type") for item in self.done}:  # What no event has given yet.
            seen = sum(item.get("type") == kind for item in self.done)
            given = [item for item in items if item.get("type") == kind][:seen]
            items = [item for item in items if not any(item is other for other in given)]
        text = "".join([self._item(item) for item in items])
        usage = response.get("usage") or {}
        details = usage.get("input_tokens_details") or {}
        read, written = (
            count(details.get("cached_tokens")),
            count(details.get("cache_write_tokens")),
        )
        fresh = max(0, count(usage.get("input_tokens")) - read - written)
        self.usage = Usage(fresh, count(usage.get("output_tokens")), read, written)
        reason = (response.get("incomplete_details") or {}).get("reason")
        if self.refused or reason == "content_filter":
            self.finish = "refusal"
        else:  # llama.cpp says "completed" even at the limit.
            cut = response.get("status") == "incomplete" or 0 < self.most <= self.usage.output
            self.finish = "length" if cut else "stop"
        self.closed = True
        return text

    def replay(self) -> Json | None:
        matters = any(part.kind == "reasoning" or "phase" in part.extra for part in self.parts)
        return {"layout": self.layout()} if matters else None
