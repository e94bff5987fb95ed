"""A strict stand-in for Anthropic's Messages API."""

import json
from hashlib import sha256

from effectagent.domain import (
    AssistantMessage,
    ContextOverflow,
    Image,
    ToolCall,
    ToolResult,
    ToolSpec,
    UserMessage,
)
from tests.standins.server import (
    NAMES,
    STATUSES,
    Raw,
    Seen,
    StandIn,
    require,
    retry_headers,
    shreds,
)

_STOPS = {"stop": "end_turn", "length": "max_tokens", "refusal": "refusal"}
_ERRORS = {
    "auth": "authentication_error",
    "quota": "billing_error",
    "rate_limit": "rate_limit_error",
    "server": "overloaded_error",
    "timeout": "timeout_error",
}
MOST_OUTPUT = 32_000


def unmarked(value):
    if isinstance(value, dict):
        return {name: unmarked(part) for name, part in value.items() if name != "cache_control"}
    return [unmarked(part) for part in value] if isinstance(value, list) else value


def _signature(body, turns, thinking):
    prefix = unmarked([body["model"], body.get("system"), body.get("tools"), turns, thinking])
    return sha256(json.dumps(prefix).encode()).hexdigest()


def _open_turn(turns):
    """The first message of the assistant's turn, if tool results carry that turn on."""
    at = len(turns) - 1
    while turns[at]["content"][0]["type"] == "tool_result":
        at -= 2
    return turns[at + 1] if at + 1 < len(turns) else None


def _content(blocks):
    if isinstance(blocks, str):
        return blocks, ()
    texts = [block["text"] for block in blocks if block["type"] == "text"]
    require(all(text.strip() for text in texts), "text content blocks must be non-empty")
    sources = [block["source"] for block in blocks if "source" in block]
    for block in (block for block in blocks if "source" in block):
        right = "document" if block["source"]["media_type"] == "application/pdf" else "image"
        require(block["type"] == right, "source.media_type does not suit the block")
    return "".join(texts), tuple(Image(s["media_type"], s["data"]) for s in sources)


class MessagesServer(StandIn):
    provider, endpoint = "anthropic", "/v1/messages"
    most = MOST_OUTPUT

    def describe(self, route):
        if route.startswith("/v1/models/"):
            return {"type": "model", "max_input_tokens": self.window, "max_tokens": MOST_OUTPUT}
        return None

    def understand(self, body):
        most = body.get("max_tokens", 0)
        problem = f"max_tokens: {most} > {self.most}, the maximum allowed number of output tokens"
        require(0 < most <= self.most, problem)
        require(not body.keys() & {"temperature", "top_p", "top_k"}, "sampling is not supported")
        budget = body.get("thinking", {}).get("budget_tokens", 0)
        require(budget < body["max_tokens"], "max_tokens must be greater than budget_tokens")
        turns, messages = body["messages"], []
        blocks = [*body.get("system", ()), *body.get("tools", ())]
        blocks += [block for turn in turns for block in turn["content"]]
        require(sum("cache_control" in block for block in blocks) <= 4, "over 4 cache marks")
        for at, turn in enumerate(turns):
            require(turn["role"] == ("user", "assistant")[at % 2], "roles must take turns")
            require(turn["content"], "messages must have non-empty content")
            messages += self._assistant(body, at) if at % 2 else self._user(turn["content"])
        if budget and (opening := _open_turn(turns)):
            problem = "a final `assistant` message must start with a thinking block"
            require(opening["content"][0]["type"] == "thinking", problem)
        own = (t for t in body.get("tools", ()) if "type" not in t)
        tools = (ToolSpec(t["name"], t["description"], t["input_schema"]) for t in own)
        if turns[-1]["content"][-1]["type"] == "server_tool_use":  # A paused turn goes on.
            messages.pop()
        allowed = body.get("tool_choice") != {"type": "none"}
        return Seen(
            body["model"], _content(body.get("system", ""))[0], messages, tuple(tools), allowed
        )

    def _user(self, blocks):
        messages = []
        for block in blocks:
            if block["type"] == "tool_result":
                text, images = _content(block["content"])
                failed = block.get("is_error", False)
                require(not (failed and images), "all content must be `text` if `is_error` is true")
                messages.append(ToolResult(block["tool_use_id"], "", text, failed, images))
            elif "source" in block and messages and isinstance(messages[-1], UserMessage):
                last = messages.pop()
                messages.append(UserMessage(last.text, last.images + _content([block])[1]))
            else:
                messages.append(UserMessage(*_content([block])))
        return messages

    def _assistant(self, body, at):
        blocks = body["messages"][at]["content"]
        require(blocks[-1]["type"] != "thinking", "the final block cannot be `thinking`")
        for block in blocks:
            if block["type"] == "thinking":
                right = _signature(body, body["messages"][:at], block["thinking"])
                valid = self.thinks and block["signature"] == right
                require(valid, f"messages.{at}: Invalid `signature` in `thinking` block")
        uses = [block for block in blocks if block["type"] == "tool_use"]
        calls = tuple(ToolCall(use["id"], use["name"], json.dumps(use["input"])) for use in uses)
        return [AssistantMessage(_content(blocks)[0], calls)]

    def _blocks(self, reply, seen):
        """Each block as it starts, with its deltas."""
        if self.thinks:
            thinking = f"Thought number {next(self.numbers)}."
            signature = _signature(seen.body, seen.body["messages"], thinking)
            deltas = [{"type": "thinking_delta", "thinking": shred} for shred in shreds(thinking)]
            deltas.append({"type": "signature_delta", "signature": signature})
            yield {"type": "thinking", "thinking": "", "signature": ""}, deltas
        if text := reply.message.text:
            yield (
                {"type": "text", "text": ""},
                [{"type": "text_delta", "text": s} for s in shreds(text)],
            )
        for made in reply.message.calls:
            deltas = [
                {"type": "input_json_delta", "partial_json": s} for s in shreds(made.arguments)
            ]
            yield {"type": "tool_use", "id": made.id, "name": made.name, "input": {}}, deltas

    def _ending(self, reply):
        usage, calling = reply.usage, reply.message.calls and reply.finish == "stop"
        counts = {
            "input_tokens": usage.input,
            "cache_read_input_tokens": usage.cache_read,
            "cache_creation_input_tokens": usage.cache_write,
            "output_tokens": usage.output,
        }
        return {"stop_reason": "tool_use" if calling else _STOPS[reply.finish]}, counts

    def whole(self, reply, seen):
        content = []
        for block, deltas in self._blocks(reply, seen):
            for name in block.keys() & {"text", "thinking", "signature"}:
                block[name] = "".join(delta.get(name, "") for delta in deltas)
            if "input" in block:
                block["input"] = json.loads("".join(delta["partial_json"] for delta in deltas))
            content.append(block)
        ending, usage = self._ending(reply)
        return {"type": "message", "role": "assistant", "content": content, "usage": usage} | ending

    def stream(self, reply, seen):
        ending, usage = self._ending(reply)
        events = [
            {"type": "message_start", "message": {**NAMES, "usage": usage | {"output_tokens": 0}}}
        ]
        for index, (block, deltas) in enumerate(self._blocks(reply, seen)):
            events.append({"type": "content_block_start", "index": index, "content_block": block})
            events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
            events += [{"type": "content_block_stop", "index": index}, {"type": "ping"}]
        late = {"input_tokens": None, "output_tokens": usage["output_tokens"]}
        events.append({"type": "message_delta", "delta": ending, "usage": late})
        return [*events, {"type": "message_stop"}]

    def error(self, error, tokens=0):
        message = error.message
        if isinstance(error, ContextOverflow):
            message = f"prompt is too long: {tokens} tokens > {error.limit or self.window} maximum"
        kind = _ERRORS.get(error.kind, "invalid_request_error")
        status = 529 if error.kind == "server" else STATUSES.get(error.kind, 500)
        body = {"type": "error", "error": {"type": kind, "message": message}}
        return Raw(body, status, retry_headers(error))
