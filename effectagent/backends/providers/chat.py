"""Chat Completions, as OpenAI defined it and as its imitators bend it."""

import json
import re
from base64 import b32encode
from collections.abc import Mapping
from hashlib import blake2b
from itertools import chain, groupby, repeat
from typing import Any

from attrs import define, field

from effectagent.backends.providers import schemas, wire
from effectagent.backends.providers.dialect import Dialect, marks_before, output_limit
from effectagent.backends.providers.draft import Draft, Part, meaning_of
from effectagent.backends.providers.wire import DONE, Json, dumps
from effectagent.core.run.replies import json_problem
from effectagent.domain import AssistantMessage, Image, Message, ModelRequest, ToolResult

# What Google says to send with a call that Gemini did not make.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_THOUGHTS = ("reasoning_content", "reasoning", "reasoning_text")  # Each server has one of these.
_NOTED = dumps({"role": "assistant", "content": "Noted."})
_USER, _TOOL, _ASSISTANT = b'{"role":"user"', b'{"role":"tool"', b'{"role":"assistant"'


def _marked(message: bytes) -> bytes:
    """The message with a cache mark on its last text."""
    entry = json.loads(message)
    if isinstance(entry["content"], str):
        entry["content"] = [{"type": "text", "text": entry["content"]}]
    for part in [part for part in entry["content"] if part["type"] == "text"][-1:]:
        part["cache_control"] = {"type": "ephemeral"}
    return dumps(entry)


class Chat(Dialect[Any]):
    """A piece is a message, or a pair of a result and the user message that carries its images."""

    api, path = "chat", "/chat/completions"

    def tool(self, named: Json, schema: Json) -> Json:
        return {"type": "function", "function": named | {"parameters": schema}}

    def output(self, schema: Mapping[str, Any]) -> Json:
        named = schemas.named(schema, narrowed="narrow schemas" in self.quirks)
        return {"response_format": {"type": "json_schema", "json_schema": named}}

    def effort(self, level: str) -> Json:
        name, _, inner = self.habits.effort.partition(".")
        return {name: {inner: level} if inner else level}

    def encode(self, message: Message) -> bytes | tuple[bytes, bytes]:
        if isinstance(message, AssistantMessage):
            return dumps(self._assistant(message))
        if not isinstance(message, ToolResult):
            return self._user(message.text, message.images)
        text = message.text if message.text.strip() or not message.images else "The image follows."
        call = self._id(message.call_id)
        result = dumps({"role": "tool", "tool_call_id": call, "content": text})
        caption = f"From the call {call} to {message.name}:"
        return (result, self._user(caption, message.images)) if message.images else result

    def _id(self, id: str) -> str:
        if "short ids" not in self.quirks or re.fullmatch(r"[A-Za-z0-9]{9}", id):
            return id
        return b32encode(blake2b(id.encode(), digest_size=10).digest())[:9].decode()

    def _user(self, text: str, images: tuple[Image, ...]) -> bytes:
        parts: list[Json] = [{"type": "text", "text": text}] if text.strip() else []
        for image in images:
            kind = self.habits.pdf if wire.is_document(image) else "image_url"
            url = wire.data_url(image)
            forms = {"file": wire.as_file(image), "image_url": {"url": url}, "document_url": url}
            parts.append({"type": kind, kind: forms[kind]})
        return dumps({"role": "user", "content": parts if images else text})

    def _assistant(self, message: AssistantMessage) -> Json:
        data = self.replayed(message)
        extras = data.pop("calls", [])
        if "reasoning fields" in self.quirks:
            data = {name: data[name] for name in data if not name.startswith("reasoning")}
        content: Any = message.text or None
        if thinking := data.pop("thinking", None):  # Mistral's is a part of the content.
            content = [thinking, {"type": "text", "text": content}] if content else [thinking]
        encoded: Json = {"role": "assistant", "content": content, **data}
        if not message.calls:
            return encoded
        if "unsigned calls" in self.quirks and not any(extras):
            extras = [_UNSIGNED]
        if "unreasoned calls" in self.quirks:
            encoded.setdefault("reasoning_content", "(not recorded)")
        encoded["tool_calls"] = [
            {"id": self._id(call.id), "type": "function", "function": wire.as_function(call)}
            | ({"extra_content": extra} if extra else {})
            for call, extra in zip(message.calls, chain(extras, repeat(None)), strict=False)
        ]
        return encoded

    def _messages(self, request: ModelRequest) -> list[bytes]:
        messages = [dumps({"role": "system", "content": request.system})] if request.system else []
        messages += (pieces := self.pieces(request))
        if tuple in map(type, pieces):  # Images wait until every call has its result.
            del messages[-len(pieces) :]
            for _, run in groupby(pieces, lambda p: type(p) is tuple or p.startswith(_TOOL)):
                pairs = [piece if type(piece) is tuple else (piece, b"") for piece in run]
                messages += filter(None, chain(*zip(*pairs, strict=True)))
        if "answered results" in self.quirks:
            for at in range(len(messages) - 1, 0, -1):
                if messages[at].startswith(_USER) and messages[at - 1].startswith(_TOOL):
                    messages.insert(at, _NOTED)
        return messages

    def _mark(self, request: ModelRequest, messages: list[bytes]) -> None:
        """Mark the system prompt, the end of this request and the end of the one before it."""
        if not (worth := marks_before(request)):
            return
        end = len(messages) - (len(request.messages) - worth)
        starts = (at for at in range(end - 1, 0, -1) if messages[at].startswith(_ASSISTANT))
        for at in {0 if request.system else end - 1, end - 1, next(starts, end) - 1}:
            if not messages[at].startswith(_ASSISTANT):
                messages[at] = _marked(messages[at])

    def prepare(self, request: ModelRequest, most: int | None) -> tuple[bytes, Draft]:
        messages, marks = self._messages(request), self.habits.cache_marks
        if marks and re.search(marks, self.name, re.I) and "cache_control" not in self.quirks:
            self._mark(request, messages)
        counted = {"include_usage": True} if self.settings.get("stream", True) else None
        options = self.options(request, stream_options=counted)
        if "max_tokens" in self.quirks and "max_tokens" in options:
            options["max_completion_tokens"] = options.pop("max_tokens")
        body = self.body(self.tools(request) + b'"messages":[', messages, options)
        return body, _ChatDraft(self.origin, most=output_limit(options))


@define
class _ChatDraft(Draft):
    said: Part = field(factory=lambda: Part("text"))
    calls: dict[Any, Part] = field(factory=dict)  # The latest call at each index.
    reasoned: dict[str, list[str]] = field(factory=dict)  # By the field that it came in.
    signature: str = ""  # Of Mistral's thinking.
    blocks: list[Json] = field(factory=list)  # OpenRouter's `reasoning_details`.

    def __attrs_post_init__(self) -> None:
        self.parts.append(self.said)

    def whole(self, reply: Json) -> str:
        choice = reply["choices"][0]
        calls = enumerate(choice["message"].get("tool_calls") or ())
        delta = choice["message"] | {"tool_calls": [c | {"index": i} for i, c in calls]}
        self.closed, self.ending = True, "stop"
        return self.feed(reply | {"choices": [choice | {"delta": delta}]})

    def feed(self, event: Json) -> str:
        if event is DONE:
            # With no word for its end and no usage, a call that has no arguments yet was cut.
            last = self.parts[-1]
            cut = last.kind == "call" and not last.text and not self.usage.total
            self.closed, self.ending = True, self.ending or ("incomplete" if cut else "stop")
            return ""
        choice, groq = (event.get("choices") or [{}])[0], event.get("x_groq") or {}
        if usage := event.get("usage") or choice.get("usage") or groq.get("usage"):
            self.usage = wire.usage_of(usage, "prompt", "completion")
        if choice.get("index"):  # Another candidate, which a setting asked for.
            return ""
        delta = choice.get("delta") or {}
        for call in delta.get("tool_calls") or ():
            self._call(call)
        self._reason(delta)
        text = delta.get("content") or ""
        if isinstance(text, list):
            text = "".join(map(self._content, text))
        if delta.get("refusal"):
            self.refused, text = True, text + delta["refusal"]
        self.said.chunks.append(text)
        self.error = choice.get("error") or groq.get("error")
        if reason := choice.get("finish_reason"):
            # OpenRouter says "stop" for an upstream word that it does not know.
            native = str(choice.get("native_finish_reason") or "")
            hidden = reason in ("stop", "tool_calls") and meaning_of(native) != "unknown"
            if meaning_of(self.ending or "stop") == "stop":  # A last chunk may say "stop" again.
                self.ending = native if hidden else str(reason)
        return "" + text  # Raises unless it is text.

    def _content(self, part: Json) -> str:
        if part.get("type") == "thinking":
            inner = part.get("thinking") or ""
            text = inner if isinstance(inner, str) else "".join(p.get("text") or "" for p in inner)
            self.reasoned.setdefault("thinking", []).append(text)
            self.signature = part.get("signature") or self.signature
            self.think(text)
        return part["text"] if part.get("type") == "text" else ""

    def _call(self, delta: Json) -> None:
        function = delta.get("function") or {}
        call_id, name = str(delta.get("id") or ""), function.get("name") or ""
        arguments = wire.text_or_json(function.get("arguments"))
        index = delta.get("index")
        call = self.calls.get(index)
        if index is None and call_id and not name:
            call = next((part for part in reversed(self.parts) if part.id == call_id), call)
        # Gemini and Ollama send whole calls with no index or all at 0, and ids may be missing.
        if call and name and call.name:
            another = call_id and call.id and call_id != call.id
            ends = "".join(call.chunks[-1:]).rstrip()[-1:] in "}"  # Else it need not be parsed.
            if another or ((arguments or index is None) and ends and not json_problem(call.text)):
                call = None
        if call is None:
            call = self.calls[index] = self.add(Part("call"))
        call.id = call.id or call_id
        call.name += "" if name == call.name else name
        call.chunks += filter(None, [arguments])
        call.extra.update(delta.get("extra_content") or {})

    def _reason(self, delta: Json) -> None:
        shown = [delta.get(name) for name in _THOUGHTS]
        for name in (*_THOUGHTS, "reasoning_opaque"):
            if delta.get(name) and isinstance(delta[name], str):
                self.reasoned.setdefault(name, []).append(delta[name])
        self.said.extra.update(delta.get("extra_content") or {})
        for detail in delta.get("reasoning_details") or ():  # These come in shreds.
            shown.append(detail.get("text") or detail.get("summary"))
            last = self.blocks[-1] if self.blocks else {}
            key = next((key for key in ("text", "summary") if key in last), None)
            if key and all(last.get(same) == detail.get(same) for same in ("type", "index")):
                text = (last[key] or "") + (detail.get(key) or "")
                last.update({name: value for name, value in detail.items() if value}, **{key: text})
            else:
                self.blocks.append(detail)
        self.think(next(filter(None, shown), ""))  # Some send the same words in two fields.

    def replay(self) -> Json | None:
        extras = [part.extra for part in self.parts if part.kind == "call"]
        data: Json = {name: "".join(chunks) for name, chunks in self.reasoned.items()}
        if thinking := data.get("thinking"):
            text = {"type": "text", "text": thinking}
            data["thinking"] = {"type": "thinking", "thinking": [text]}
            data["thinking"] |= {"signature": self.signature} if self.signature else {}
        if self.blocks:  # They hold the same words, with their signatures.
            data |= {"reasoning": None, "reasoning_details": self.blocks}
        data |= {"extra_content": self.said.extra, "calls": extras if any(extras) else None}
        return {name: value for name, value in data.items() if value}
