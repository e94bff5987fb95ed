"""Chat Completions, as OpenAI defined it and as its imitators bend it."""

from __future__ import annotations

from typing import Any

from attrs import define, field

from effectagent.adapters.providers.connection import DONE
from effectagent.adapters.providers.wire import (
    Dialect,
    Draft,
    Json,
    Part,
    count,
    data_url,
    dumps,
    safe_name,
    text_or_json,
)
from effectagent.domain import (
    AssistantMessage,
    Image,
    Message,
    ModelRequest,
    ToolResult,
    ToolSpec,
    Usage,
)
from effectagent.rules.validity import json_problem

# What Google says to send with a call that Gemini did not make.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def _user(text: str, images: tuple[Image, ...]) -> bytes:
    parts: list[Json] = [{"type": "text", "text": text}] if text.strip() else []
    parts += [{"type": "image_url", "image_url": {"url": data_url(image)}} for image in images]
    return dumps({"role": "user", "content": parts if images else text})


class Chat(Dialect[tuple[bytes, bytes | None]]):
    """A piece is a message and, for a tool's result, a user message that carries its images."""

    path = "/chat/completions"

    def tool(self, spec: ToolSpec) -> Json:
        function = {"name": spec.name, "description": spec.description}
        return {"type": "function", "function": {**function, "parameters": spec.parameters}}

    def encode(self, message: Message) -> tuple[bytes, bytes | None]:
        if isinstance(message, AssistantMessage):
            return dumps(self._assistant(message)), None
        if not isinstance(message, ToolResult):
            return _user(message.text, message.images), None
        text = message.text if message.text.strip() or not message.images else "The image follows."
        result = dumps({"role": "tool", "tool_call_id": message.call_id, "content": text})
        caption = f"From the call {message.call_id} to {message.name}:"
        return result, _user(caption, message.images) if message.images else b""

    def _assistant(self, message: AssistantMessage) -> Json:
        data = self.replayed(message)
        extras = data.pop("calls", [])
        encoded: Json = {"role": "assistant", "content": message.text or None, **data}
        if not message.calls:
            return encoded
        if "unsigned calls" in self.quirks and not any(extras):
            extras = [_UNSIGNED]
        if "unreasoned calls" in self.quirks:
            encoded.setdefault("reasoning_content", "(not recorded)")
        encoded["tool_calls"] = calls = list[Json]()
        for call in message.calls:
            arguments = "{}" if json_problem(call.arguments) else call.arguments
            function = {"name": safe_name(call), "arguments": arguments}
            calls.append({"id": call.id, "type": "function", "function": function})
        for encoded_call, extra in zip(calls, extras, strict=False):
            if extra:
                encoded_call["extra_content"] = extra
        return encoded

    def prepare(self, request: ModelRequest, most: int | None) -> tuple[bytes, Draft]:
        messages = [dumps({"role": "system", "content": request.system})] if request.system else []
        held: list[bytes] = []  # Images wait until every call has its result.
        for piece, images in self.pieces(request):
            if images:
                held.append(images)
            elif held and images is None:
                messages += held
                held = []
            messages.append(piece)
        options = self.options(
            request,
            stream_options={"include_usage": True} if self.settings.get("stream", True) else None,
            tool_choice=None if request.allow_calls else "none",
        )
        if "max_tokens" in self.quirks and "max_tokens" in options:
            options["max_completion_tokens"] = options.pop("max_tokens")
        body = self.body(self.tools(request) + b'"messages":[', messages + held, options)
        return body, _ChatDraft(self.origin)


def _usage(usage: Json) -> Usage:
    details = usage.get("prompt_tokens_details") or {}
    prompt, written = count(usage.get("prompt_tokens")), count(details.get("cache_write_tokens"))
    read = count(
        details.get("cached_tokens")
        or usage.get("prompt_cache_hit_tokens")  # DeepSeek
        or usage.get("cached_tokens")  # Kimi
    )
    # Gemini counts thinking only in the total.
    rest = count(usage.get("total_tokens")) - prompt if prompt else 0
    output = max(count(usage.get("completion_tokens")), rest)
    cost = usage.get("cost")  # OpenRouter
    cost = float(cost) if isinstance(cost, int | float) and 0 <= cost < 1e9 else None
    return Usage(max(0, prompt - read - written), output, read, written, cost)


@define
class _ChatDraft(Draft):
    said: Part = field(factory=lambda: Part("text"))
    calls: dict[Any, Part] = field(factory=dict)  # The latest call at each index.
    thoughts: list[str] = field(factory=list)
    details: list[Json] = field(factory=list)
    refused: bool = False

    def __attrs_post_init__(self) -> None:
        self.parts.append(self.said)

    def whole(self, reply: Json) -> str:
        choice = reply["choices"][0]
        calls = enumerate(choice["message"].get("tool_calls") or ())
        delta = choice["message"] | {"tool_calls": [c | {"index": i} for i, c in calls]}
        return self.feed(reply | {"choices": [choice | {"delta": delta}]}) + self.feed(DONE)

    def feed(self, event: Json) -> str:
        if event is DONE:
            self.closed, self.finish = True, self.finish or ("refusal" if self.refused else "stop")
            return ""
        choice = (event.get("choices") or [{}])[0]
        if usage := event.get("usage") or choice.get("usage"):
            self.usage = _usage(usage)
        if choice.get("index"):  # Another candidate, which a setting asked for.
            return ""
        delta = choice.get("delta") or {}
        for call in delta.get("tool_calls") or ():
            self._call(call)
        self._reason(delta)
        text = delta.get("content") or ""
        if isinstance(text, list):
            text = "".join(part["text"] for part in text if part.get("type") == "text")
        if delta.get("refusal"):
            self.refused, text = True, text + delta["refusal"]
        self.said.chunks.append(text)
        reason = choice.get("finish_reason")
        if choice.get("error") or reason in ("error", "insufficient_system_resource", "abort"):
            self.error = choice.get("error") or f"the reply ended with {reason}"
        elif reason in ("length", "max_tokens", "model_length"):
            self.finish = "length"
        elif reason:
            self.finish = "refusal" if self.refused or reason == "content_filter" else "stop"
        return "" + text  # Raises unless it is text.

    def _call(self, delta: Json) -> None:
        function = delta.get("function") or {}
        call_id, name = str(delta.get("id") or ""), function.get("name") or ""
        arguments = text_or_json(function.get("arguments"))
        index = delta.get("index")
        call = self.calls.get(index)
        if index is None and call_id and not name:
            call = next((part for part in reversed(self.parts) if part.id == call_id), call)
        # Gemini and Ollama send whole calls with no index or all at 0, and ids may be missing.
        another = (
            call
            and name
            and call.name
            and (
                (call_id and call.id and call_id != call.id)
                or ((arguments or index is None) and not json_problem(call.text))
            )
        )
        if call is None or another:
            call = self.calls[index] = self.add("call")
        call.id = call.id or call_id
        call.name += "" if name == call.name else name
        call.chunks.append(arguments)
        call.extra.update(delta.get("extra_content") or {})

    def _reason(self, delta: Json) -> None:
        self.thoughts.append(delta.get("reasoning_content") or "")
        self.said.extra.update(delta.get("extra_content") or {})
        for detail in delta.get("reasoning_details") or ():  # OpenRouter's, which come in shreds.
            last = self.details[-1] if self.details else {}
            key = next((key for key in ("text", "summary") if key in last), None)
            if key and all(last.get(same) == detail.get(same) for same in ("type", "index")):
                text = (last[key] or "") + (detail.get(key) or "")
                last.update({name: value for name, value in detail.items() if value}, **{key: text})
            else:
                self.details.append(detail)

    def replay(self) -> Json | None:
        extras = [part.extra for part in self.parts if part.kind == "call"]
        data = {
            "reasoning_content": "".join(self.thoughts),  # Kimi refuses an empty one.
            "reasoning_details": self.details,
            "extra_content": self.said.extra,
            "calls": extras if any(extras) else None,
        }
        return {name: value for name, value in data.items() if value}
