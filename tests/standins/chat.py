"""A strict stand-in for Chat Completions."""

import re
from itertools import pairwise

from attrs import evolve

from effectagent.domain import AssistantMessage, Image, ToolCall, ToolResult, ToolSpec, UserMessage
from tests.standins.server import NAMES, Seen, StandIn, require, shreds

_FINISH = {"stop": "stop", "length": "length", "refusal": "content_filter"}


def image_at(url):
    found = re.fullmatch(r"data:(image/\w+);base64,([\w+/=]+)", url)
    require(found, "an image must be a data URL")
    return Image(*found.groups())


def document_at(url):
    found = re.fullmatch(r"data:(application/pdf);base64,([\w+/=]+)", url)
    require(found, "a file must be a PDF in a data URL")
    return Image(*found.groups())


def file_in(part):
    require(part.get("filename", "").endswith(".pdf"), "a file needs a filename")
    return document_at(part["file_data"])


def _text(content):
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part["type"] == "text")
    return content or ""


class ChatServer(StandIn):
    """If it thinks, it does so as DeepSeek and as Gemini at once."""

    provider, endpoint = "compatible", "/v1/chat/completions"
    counts_unasked = False

    def reserved(self, seen):
        return seen.body.get("max_tokens", 0)  # As vLLM.

    def understand(self, body):
        require(body.get("stream") or "stream_options" not in body, "stream_options needs stream")
        system, messages = "", []
        for at, entry in enumerate(body["messages"]):
            role, content = entry["role"], entry.get("content")
            if role == "system":
                require(at == 0 and content, "the system message must be first, and not empty")
                system = _text(content)
            elif role == "tool":
                plain = isinstance(content, str) or all(p["type"] == "text" for p in content)
                require(plain, "a tool message holds only text")
                messages.append(ToolResult(entry["tool_call_id"], "", _text(content)))
            elif role == "user":
                parts = [] if isinstance(content, str) else content
                media = (self.medium(part) for part in parts if part["type"] != "text")
                messages.append(UserMessage(_text(content), tuple(media)))
            else:
                led = messages and not isinstance(messages[-1], AssistantMessage)
                require(led, "a function call turn must come immediately after a user turn")
                messages.append(self._assistant(entry))
        functions = [tool["function"] for tool in body.get("tools", ())]
        tools = tuple(ToolSpec(f["name"], f["description"], f["parameters"]) for f in functions)
        allowed = body.get("tool_choice") != "none"
        sampling = body.get("temperature"), body.get("top_p")
        return Seen(body["model"], system, messages, tools, allowed, *sampling)

    def medium(self, part):
        return (
            file_in(part["file"]) if part["type"] == "file" else image_at(part["image_url"]["url"])
        )

    def _assistant(self, entry):
        calls = entry.get("tool_calls", ())
        require(calls != [], "tool_calls must not be empty")
        require(entry.get("reasoning_content") != "", "reasoning_content must not be empty")
        if not self.thinks:
            require(entry.keys() <= {"role", "content", "tool_calls"}, "unknown field in a message")
            require(not any("extra_content" in c for c in calls), "unknown field in a call")
        elif calls:
            require("reasoning_content" in entry, "reasoning_content is missing in a tool call")
            require("extra_content" in calls[0], "Function call is missing a thought_signature")
        made = (ToolCall(c["id"], c["function"]["name"], c["function"]["arguments"]) for c in calls)
        return AssistantMessage(_text(entry.get("content")), tuple(made))

    def whole(self, reply, seen):
        usage, message = reply.usage, {"role": "assistant", "content": reply.message.text or None}
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in reply.message.calls
        ]
        if self.thinks:
            number = next(self.numbers)
            message["reasoning_content"] = f"Thought number {number}."
            for first in calls[:1]:
                first["extra_content"] = {"google": {"thought_signature": f"signed-{number}"}}
        finish = "tool_calls" if calls and reply.finish == "stop" else _FINISH[reply.finish]
        message |= {"tool_calls": calls} if calls else {}
        details = {"cached_tokens": usage.cache_read, "cache_write_tokens": usage.cache_write}
        return {
            "object": "chat.completion",
            "choices": [{"index": 0, "message": message, "finish_reason": finish}],
            "usage": {
                "prompt_tokens": evolve(usage, output=0).total,
                "completion_tokens": usage.output,
                "total_tokens": usage.total,
                "prompt_tokens_details": details,
            },
        }

    def stream(self, reply, seen):
        whole = self.whole(reply, seen)
        message = whole["choices"][0]["message"]
        events = [chunk(role="assistant", content="")]
        events += [chunk(reasoning_content=s) for s in shreds(message.get("reasoning_content", ""))]
        events += [chunk(content=shred) for shred in shreds(reply.message.text)]
        later = []
        for index, made in enumerate(message.get("tool_calls", ())):
            opening = made | {"index": index, "function": made["function"] | {"arguments": ""}}
            events.append(chunk(tool_calls=[opening]))
            for place, shred in enumerate(shreds(made["function"]["arguments"])):
                later.append((place, {"index": index, "function": {"arguments": shred}}))
        # The arguments of parallel calls arrive interleaved.
        events += [chunk(tool_calls=[part]) for _, part in sorted(later, key=lambda pair: pair[0])]
        events.append(chunk(whole["choices"][0]["finish_reason"]))
        if self.counts_unasked or seen.body.get("stream_options", {}).get("include_usage"):
            events.append({"choices": [], "usage": whole["usage"]})
        return [*events, "data: [DONE]\n\n"]


class MistralServer(ChatServer):
    """Refuses fields that it does not know, most call ids, and a user's turn after a result."""

    provider, counts_unasked = "mistral", True

    def understand(self, body):
        require("stream_options" not in body, "body.stream_options: Extra inputs are not permitted")
        for before, entry in pairwise(body["messages"]):
            roles = before["role"], entry["role"]
            require(roles != ("tool", "user"), "Unexpected role 'user' after role 'tool'")
            for id in (made["id"] for made in entry.get("tool_calls", ())):
                problem = f"Tool call id was {id} but must be a-z, A-Z, 0-9, with a length of 9."
                require(re.fullmatch("[a-zA-Z0-9]{9}", id), problem)
        return super().understand(body)

    def medium(self, part):
        if part["type"] == "document_url":
            return document_at(part["document_url"])
        require(part["type"] == "image_url", f"Input tag '{part['type']}' is not expected")
        return super().medium(part)


def chunk(finish=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return {**NAMES, "object": "chat.completion.chunk", "choices": [choice]}
