"""A strict stand-in for the Responses API."""

from attrs import evolve

from effectagent.domain import AssistantMessage, ToolCall, ToolResult, ToolSpec, UserMessage
from tests.standins.chat import file_in, image_at
from tests.standins.server import NAMES, Seen, StandIn, require, shreds

_REASONS = {"length": "max_output_tokens", "refusal": "content_filter"}


def _content(content, kind="input_text"):
    if isinstance(content, str):
        return content, ()
    readers = {"input_image": lambda part: image_at(part["image_url"]), "input_file": file_in}
    require(all(part["type"] in (kind, *readers) for part in content), "wrong content type")
    text = "".join(part["text"] for part in content if part["type"] == kind)
    return text, tuple(readers[part["type"]](part) for part in content if part["type"] != kind)


class ResponsesServer(StandIn):
    provider, endpoint = "openai", "/v1/responses"

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.followers = {}  # The id of the item that came after each reasoning item.

    def understand(self, body):
        require(body.get("store") is False, "this server stores nothing")
        items, messages = body["input"], []
        for before, item, after in zip([{}, *items], items, [*items[1:], {}], strict=False):
            kind = item.get("type", "message")
            if item.get("id") in self.followers.values():
                paired = self.followers.get(before.get("id")) == item["id"]
                require(paired, f"{item['id']} was provided without its required reasoning item")
            if kind == "reasoning" and "content" in item:  # As open models give it.
                require("summary" in item, "summary is required")
            elif kind == "reasoning":
                require(item["id"] in self.followers, "The encrypted content could not be verified")
                require(item.get("encrypted_content") == f"sealed-{item['id']}", "item not found")
                require("summary" in item, "summary is required")
                followed = after.get("id") == self.followers[item["id"]]
                require(followed, f"{item['id']} was provided without its required following item")
            elif kind == "web_search_call":
                require("action" in item, "action is required")
            elif kind == "function_call_output":
                text, images = _content(item["output"])
                messages.append(ToolResult(item["call_id"], "", text, images=images))
            elif item.get("role") in ("user", "developer"):
                messages.append(UserMessage(*_content(item["content"])))
            else:
                self._assistant(item, messages)
        own = [tool for tool in body.get("tools", ()) if tool["type"] == "function"]
        for tool in own:
            require(tool.get("strict") is False, "a strict schema must require every property")
        tools = (ToolSpec(t["name"], t["description"], t["parameters"]) for t in own)
        allowed = body.get("tool_choice") != "none"
        sampling = body.get("temperature"), body.get("top_p")
        system = body.get("instructions", "")
        return Seen(body["model"], system, messages, tuple(tools), allowed, *sampling)

    def _assistant(self, item, messages):
        going = messages and isinstance(messages[-1], AssistantMessage)
        last = messages.pop() if going else AssistantMessage()
        if item.get("type") == "function_call":
            made = ToolCall(item["call_id"], item["name"], item["arguments"])
            messages.append(evolve(last, calls=(*last.calls, made)))
        else:
            require("id" not in item or "phase" in item, "phase must be kept")
            messages.append(
                evolve(last, text=last.text + _content(item["content"], "output_text")[0])
            )

    def whole(self, reply, seen):
        message, usage, number = reply.message, reply.usage, next(self.numbers)
        output = [
            {"type": "function_call", "id": f"fc_{number}_{at}", "call_id": made.id}
            | {"name": made.name, "arguments": made.arguments}
            for at, made in enumerate(message.calls)
        ]
        if message.text:
            item = {"type": "message", "id": f"msg_{number}", "role": "assistant"}
            item["content"] = [{"type": "output_text", "text": message.text, "annotations": []}]
            if self.thinks:
                item["phase"] = "commentary" if message.calls else "final_answer"
            output.insert(0, item)
        if self.thinks:
            item = {"type": "reasoning", "id": f"rs_{number}", "summary": []}
            if "reasoning.encrypted_content" in seen.body.get("include", ()):
                item["encrypted_content"] = f"sealed-{item['id']}"
            self.followers[item["id"]] = output[0]["id"] if output else "nothing"
            output.insert(0, item)
        reason = _REASONS.get(reply.finish)
        details = {"cached_tokens": usage.cache_read, "cache_write_tokens": usage.cache_write}
        return {
            "object": "response",
            "status": "incomplete" if reason else "completed",
            "incomplete_details": reason and {"reason": reason},
            "error": None,
            "output": output,
            "usage": {
                "input_tokens": usage.total - usage.output,
                "input_tokens_details": details,
                "output_tokens": usage.output,
            },
        }

    def stream(self, reply, seen):
        whole = self.whole(reply, seen)
        events = [{"type": "response.created", "response": {**NAMES, "status": "in_progress"}}]
        for index, item in enumerate(whole["output"]):
            bare = {name: item[name] for name in ("type", "id")}
            events.append(
                {"type": "response.output_item.added", "output_index": index, "item": bare}
            )
            kind = "output_text" if item["type"] == "message" else "function_call_arguments"
            text = reply.message.text if item["type"] == "message" else item.get("arguments", "")
            place = {"type": f"response.{kind}.delta", "item_id": item["id"], "output_index": index}
            events += [place | {"delta": shred} for shred in shreds(text)]
            events.append(
                {"type": "response.output_item.done", "output_index": index, "item": item}
            )
        # Only `output_item.done` has the encrypted content that counts.
        whole["output"] = [item | {"encrypted_content": None} for item in whole["output"]]
        return [*events, {"type": f"response.{whole['status']}", "response": whole}]
