"""Anthropic's Messages API.

A thinking block is valid only after the very prefix that it was written after. So each reply
keeps a digest of that prefix, and its thinking is left out of any request that starts otherwise.
With a thinking budget, a turn that has lost its thinking cannot think again, so we end that turn.
"""

import json
import re
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any, ClassVar, TypeAlias

from attrs import define, field

from effectagent.backends.providers import schemas, wire
from effectagent.backends.providers.dialect import Dialect, marks_before, output_limit
from effectagent.backends.providers.draft import GAP, Draft, Part
from effectagent.backends.providers.wire import Json, count, dumps
from effectagent.domain import AssistantMessage, Citation, Message, ModelRequest, ToolResult, Usage

# The longest replies, for servers that do not say. Where a guess is too high, the refusal does.
_OLDER = (
    (r"claude-3-7|(sonnet|haiku|opus)-4-5|sonnet-4(?!-[1-9]\b)", 64_000),
    (r"opus-4(?!-[2-9]\b)", 32_000),
    (r"claude-3-5", 8192),
    (r"claude-(3|v?2|instant)", 4096),
)
_CLAUDE_OUTPUT, _OTHER_OUTPUT = 128_000, 32_000
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16_384}  # Or else the most.
_MOST_BUDGET = 28_000
_MARK = b',"cache_control":{"type":"ephemeral"}}'
# Each closes the turn before it and opens its own.
_USER, _ASSISTANT = b']},{"role":"user","content":[', b']},{"role":"assistant","content":['
_RESULT = b'{"type":"tool_result"'
_ENDING = dumps({"type": "text", "text": "I have these results."})
_GO_ON = dumps({"type": "text", "text": "Continue."})

# Whose turn it is in, its blocks and their digest. For a reply with thinking, also the prefix that
# it is bound to, whether we ended a turn before it, and its blocks and digest without the thinking.
# A plain tuple, which unpacks much faster than a named one.
_Blocks: TypeAlias = tuple[bytes, bytes, bytes, tuple[str, bool, bytes, bytes] | None]


def _blocks(opening: bytes, blocks: list[Json]) -> _Blocks:
    encoded = wire.joined(blocks)
    return opening, encoded, blake2b(opening + encoded, digest_size=8).digest(), None


def _is_thinking(block: Json) -> bool:
    return bool(block.get("type", "").endswith("thinking"))


def _is_hosted(part: Part) -> bool:
    return part.kind == "reasoning" and not _is_thinking(part.extra)


def _older_output(name: str) -> int:
    """The output limit of a Claude from before adaptive thinking, or 0."""
    name = name.lower().replace(".", "-")
    return next((limit for pattern, limit in _OLDER if re.search(pattern, name)), 0)


def _end_turn(turns: list[bytes], at: int) -> None:
    """End the model's turn after the results that stop at `at`, so that the next is a new one."""
    turns[at : at + 1] = (_ASSISTANT, _ENDING, _USER, *([] if turns[at:] else [_GO_ON]))


def _input(arguments: str) -> Any:
    try:
        value = json.loads(arguments)
        _ = dumps(value)  # 1e999 parses, but cannot be sent.
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


class Messages(Dialect[_Blocks]):
    api, path = "messages", "/v1/messages"
    no_calls: ClassVar[object] = {"type": "none"}
    never = ("temperature", "top_p")

    def tool(self, named: Json, schema: Json) -> Json:
        return named | {"input_schema": schema}

    def output(self, schema: Mapping[str, Any]) -> Json:
        form = {"type": "json_schema", "schema": schemas.closed(schema)}
        return {"output_config": {"format": form}}

    def effort(self, level: str) -> Json:
        if level == "none":
            return {"thinking": {"type": "disabled"}}
        if _older_output(self.name) or "adaptive" in self.quirks:
            budget = _BUDGETS.get(level, _MOST_BUDGET)
            return {"thinking": {"type": "enabled", "budget_tokens": budget}}
        effort = "low" if level == "minimal" else level
        return {"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}}

    def encode(self, message: Message) -> _Blocks:
        if isinstance(message, AssistantMessage):
            return self._assistant(message)
        blocks: list[Json] = [{"type": "text", "text": message.text}]
        blocks = blocks if message.text.strip() else []
        for image in message.images:
            source = {"type": "base64", "media_type": image.media_type, "data": image.data}
            kind = "document" if wire.is_document(image) else "image"
            blocks.append({"type": kind, "source": source})
        if isinstance(message, ToolResult):
            result: Json = {"type": "tool_result", "tool_use_id": message.call_id}
            if message.is_error and message.images:  # A result that is marked so must be text.
                blocks.insert(0, {"type": "text", "text": "The call failed."})
            elif message.is_error:
                result["is_error"] = True
            blocks = [result | {"content": blocks if message.images else message.text}]
        return _blocks(_USER, blocks)

    def _assistant(self, message: AssistantMessage) -> _Blocks:
        data = self.replayed(message)
        blocks: list[Json] = []
        for slot, content in wire.filled(data.get("layout", []), message):
            if content and "call" in slot:
                name, given = wire.as_function(content)["name"], _input(content.arguments)
                blocks.append({"type": "tool_use", "id": content.id, "name": name, "input": given})
            elif content and content.strip():
                text = content.removeprefix(GAP) if "apart" in slot else content
                cited = {"citations": slot["citations"]} if "citations" in slot else {}
                blocks.append({"type": "text", "text": text, **cited})
            elif "type" in slot:
                blocks.append(slot)
        while blocks and _is_thinking(blocks[-1]):  # It led to a dropped call.
            del blocks[-1]
        whole = _blocks(_ASSISTANT, blocks)
        if len(rest := [block for block in blocks if not _is_thinking(block)]) == len(blocks):
            return whole
        _, bare, digest, _ = _blocks(_ASSISTANT, rest)
        return *whole[:3], (data.get("prefix", ""), "anew" in data, bare, digest)

    def prepare(self, request: ModelRequest, most: int | None) -> tuple[bytes, Draft]:
        guess = _CLAUDE_OUTPUT if re.search("claude|^arn:", self.name) else _OTHER_OUTPUT
        options = self.options(request, max_tokens=most or _older_output(self.name) or guess)
        if budget := count((options.get("thinking") or {}).get("budget_tokens")):
            limit = options.get("max_tokens", 0)
            if budget + 1024 > limit > 0 and "thinking" not in self.settings:
                budget = max(limit // 2, 1024)  # That of `effort` gives way to the limit.
                options["thinking"] = options["thinking"] | {"budget_tokens": budget}
            options["max_tokens"] = max(limit, budget + 1024)
        tools = self.tools(request)
        system = dumps({"type": "text", "text": request.system}) if request.system.strip() else b""
        prefix = blake2b(tools + system, digest_size=16)
        turns: list[bytes] = []
        digests: list[bytes] = []  # Of what `prefix` has not taken in yet.
        ends: list[int] = []  # Where each of the user's turns ends.
        speaker = b""
        results = 0  # Where the results after the latest reply stop, if there are any.
        thinks = False  # The model's latest turn, which results carry on, began with thinking.
        pieces, worth = self.pieces(request), marks_before(request)
        last = pieces[worth] if worth < len(pieces) else None  # A summary's instruction.
        for opening, blocks, digest, thought in pieces:
            if thought:
                if thought[1] and results:
                    _end_turn(turns, results)
                    results = 0
                prefix.update(b"".join(digests))
                digests.clear()
                if thought[0] != prefix.hexdigest():
                    (_, _, blocks, digest), thought = thought, None
            if not blocks:
                continue
            digests.append(digest)
            if opening is not speaker and speaker is _USER:
                ends.append(len(turns) - 1)
            turns += (b"," if opening is speaker else opening, blocks)
            if opening is _USER:
                results = len(turns) if blocks.startswith(_RESULT) else results
            elif speaker is _USER:
                thinks, results = thinks if results else thought is not None, 0
            speaker = opening
        strict = budget or "thoughtless turns" in self.quirks
        if anew := bool(strict and results and not thinks):
            _end_turn(turns, results)
        prefix.update(b"".join(digests))
        if speaker is _USER:
            ends.append(len(turns) - 1)
            if last and last[1]:  # The mark goes before it, if that is in the same turn.
                ends[-1:] = [len(turns) - 3] if turns[-2] == b"," else []
        if worth and "cache_control" not in self.quirks:
            system = system and system[:-1] + _MARK
            for end in ends[-2:]:  # The last request's end is read, and this one's written.
                turns[end] = turns[end][:-1] + _MARK
        head = tools + (system and b'"system":[%b],' % system) + b'"messages":['
        if turns:
            turns[0] = turns[0].removeprefix(b"]},")
            turns.append(b"]}")
        body = self.body(head, turns, options, between=b"")
        binding = {"prefix": prefix.hexdigest(), **({"anew": True} if anew else {})}
        return body, _MessagesDraft(self.origin, most=output_limit(options), binding=binding)


@define
class _MessagesDraft(Draft):
    binding: Json = field(factory=dict)  # What its thinking is bound to.
    blocks: dict[Any, Part] = field(factory=dict)
    counts: Json = field(factory=dict)
    reason: str | None = None
    first_pass: int = 0  # The tokens of the request, before any tool of the provider's ran.

    def resume(self) -> bool:
        if paused := self.hosts and self.ending == "pause_turn":
            self.blocks, self.counts = {}, {}
            self.ending, self.reason, self.closed = None, None, False
        return paused

    def whole(self, reply: Json) -> str:
        text = "".join([self._start(index, block) for index, block in enumerate(reply["content"])])
        text += self.feed({"type": "message_delta", "delta": reply, "usage": reply.get("usage")})
        return text + self.feed({"type": "message_stop"})

    def feed(self, event: Json) -> str:
        kind = event.get("type")
        if kind == "content_block_delta":
            return self._delta(self.blocks.get(event.get("index")), event["delta"])
        if kind == "content_block_start":
            return self._start(event.get("index"), event["content_block"])
        if kind in ("message_start", "message_delta"):
            usage = event.get("message", event).get("usage") or {}
            self.counts |= {name: value for name, value in usage.items() if value or name == "cost"}
            if kind == "message_start" and not self.usage.total:
                self.first_pass = self._usage().total
            delta = event.get("delta") or {}
            self.reason = delta.get("stop_reason") or self.reason
            if details := delta.get("stop_details") or event.get("stop_details"):
                told = (details.get(name) for name in ("category", "explanation"))
                self.details = ": ".join(str(words) for words in told if words)
        elif kind == "message_stop":
            self._end()
        return ""

    def _usage(self) -> Usage:
        names = ("input", "output", "cache_read_input", "cache_creation_input")
        fresh, output, read, written = (count(self.counts.get(f"{n}_tokens")) for n in names)
        return Usage(fresh, output, read, written, wire.cost(self.counts))

    def _end(self) -> None:
        self.usage += self._usage()
        used = self.counts.get("server_tool_use") or {}
        self.searches += count(used.get("web_search_requests"))
        self.ending, self.closed = str(self.reason or "stop"), True
        for part in self.blocks.values():
            if _is_hosted(part) and part.text:
                part.extra["input"] = _input(part.text)
            for note in part.extra.get("citations", ()):
                if source := note.get("url") or note.get("source") or note.get("document_title"):
                    start, title = len(GAP) * ("apart" in part.extra), note.get("title") or ""
                    part.cited.append(Citation(source, title, start, len(part.text)))
        if hosted := [part.extra for part in self.parts if _is_hosted(part)]:
            added = len(wire.joined(hosted)) // 4 + self.usage.output
            self.context = self.first_pass and self.first_pass + added

    def _start(self, index: object, block: Json) -> str:
        if block["type"] == "text":
            apart = self.parts and _is_hosted(self.parts[-1]) and self.has_text()
            self.blocks[index] = self.add(Part("text", extra={"apart": True} if apart else {}))
            return self._delta(self.blocks[index], block)
        if block["type"] == "tool_use":
            given = block.get("input") or None
            self.blocks[index] = self.add_call(block.get("id"), block.get("name"), given)
        elif self.hosts or _is_thinking(block):
            self.blocks[index] = self.add(Part("reasoning", extra=block))
            self.think(block.get("thinking"))
        return ""

    def _delta(self, part: Part | None, delta: Json) -> str:
        if part is None:  # A kind of block that we do not keep.
            return ""
        if part.kind == "reasoning":
            for name in delta.keys() & {"thinking", "signature"}:
                part.extra[name] = (part.extra.get(name) or "") + delta[name]
            self.think(delta.get("thinking"))
        if part.kind != "text":
            part.chunks.append(delta.get("partial_json") or "")
            return ""
        for note in delta.get("citations") or filter(None, [delta.get("citation")]):
            part.extra.setdefault("citations", []).append(note)
        return self.say(part, delta.get("text") or "", apart="apart" in part.extra)

    def replay(self) -> Json | None:
        # Thinking that was cut before its signature cannot go back.
        slots = [part.slot for part in self.parts]
        slots = [s for s in slots if s.get("type") != "thinking" or s.get("signature")]
        matters = any(slot.keys() & {"type", "citations"} for slot in slots)
        return {**self.binding, "layout": slots} if matters else None
