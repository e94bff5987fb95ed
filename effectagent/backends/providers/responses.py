"""OpenAI's Responses API, used statelessly: the server stores nothing, and we replay it all."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import define, field

from effectagent.backends.providers import schemas, wire
from effectagent.backends.providers.dialect import Dialect, output_limit
from effectagent.backends.providers.draft import GAP, Draft, Part, meaning_of
from effectagent.backends.providers.wire import Json, dumps
from effectagent.domain import AssistantMessage, Citation, Message, ModelRequest, ToolResult

_PLACES = ("start_index", "end_index", "index")
_SHREDS = {
    "response.function_call_arguments.delta": "arguments",
    "response.reasoning_summary_text.delta": "summary",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning.delta": "reasoning",
}


def _written(slot: Json, content: Any, with_id: bool, follows: bool) -> Json:
    """The item for a text or a call."""
    item = {name: slot[name] for name in ("id", "phase")[not with_id :] if name in slot}
    if not isinstance(content, str):
        return item | {"type": "function_call", "call_id": content.id, **wire.as_function(content)}
    text = content.removeprefix(GAP) if follows else content
    said = {"type": "output_text", "text": text, "annotations": slot.get("annotations", [])}
    return item | {"type": "message", "role": "assistant", "status": "completed", "content": [said]}


class Responses(Dialect[bytes]):
    api, path = "responses", "/responses"

    def tool(self, named: Json, schema: Json) -> Json:
        # Strict mode is the default here, and would make every optional parameter required.
        return {"type": "function", **named, "strict": False, "parameters": schema}

    def output(self, schema: Mapping[str, Any]) -> Json:
        return {"text": {"format": {"type": "json_schema", **schemas.named(schema)}}}

    def effort(self, level: str) -> Json:
        return {"reasoning": {"effort": level}}

    def encode(self, message: Message) -> bytes:
        if isinstance(message, AssistantMessage):
            return wire.joined(self._items(message))
        parts = [{"type": "input_text", "text": message.text}] if message.text.strip() else []
        for image in message.images:
            if wire.is_document(image):
                parts.append({"type": "input_file", **wire.as_file(image)})
            else:
                url = wire.data_url(image)
                parts.append({"type": "input_image", "image_url": url, "detail": "auto"})
        content = parts if message.images else message.text
        if not isinstance(message, ToolResult):
            return dumps({"role": "user", "content": content})
        return dumps(
            {"type": "function_call_output", "call_id": message.call_id, "output": content}
        )

    def _items(self, message: AssistantMessage) -> list[Json]:
        """A reasoning item goes only with the item after it, and an id only with its reasoning."""
        items: list[Json] = []
        waiting: list[Json] = []
        reasoned = False
        for slot, content in wire.filled(self.replayed(message).get("layout", []), message):
            if slot.get("type") == "reasoning":
                waiting.append(slot)
                continue
            if "type" in slot or content:  # The first is the work of a provider's own tool.
                reasoned = reasoned or bool(waiting)
                item = slot if "type" in slot else _written(slot, content, reasoned, bool(items))
                items += [*waiting, item]
            elif waiting:
                reasoned = False
            waiting = []
        return items

    def prepare(self, request: ModelRequest, most: int | None) -> tuple[bytes, Draft]:
        options = self.options(request, store=False, include=["reasoning.encrypted_content"])
        system = b'"instructions":%b,' % dumps(request.system) if request.system else b""
        head = system + self.tools(request) + b'"input":['
        pieces = list(filter(None, self.pieces(request)))
        # A user's message would start a new turn, and the server would drop the reasoning before
        # it from the prompt, which then misses the cache. A developer's message starts none.
        if request.purpose != "turn" and any(b'"encrypted_content":' in each for each in pieces):
            pieces[-1] = pieces[-1].replace(b'{"role":"user"', b'{"role":"developer"', 1)
        body = self.body(head, pieces, options)
        return body, _ResponsesDraft(self.origin, most=output_limit(options))


def _annotate(part: Part, contents: Sequence[Json], gap: int) -> None:
    """A message goes back as one text, so its annotations get their places in that."""
    at = 0
    for content in contents:
        for note in content.get("annotations") or ():
            note = note | {key: note[key] + at for key in _PLACES if key in note}
            part.extra.setdefault("annotations", []).append(note)
            start, end = (gap + note.get(key, note.get("index", 0)) for key in _PLACES[:2])
            if source := note.get("url") or note.get("file_id"):
                title = note.get("title") or note.get("filename") or ""
                part.cited.append(Citation(source, title, start, end))
        at += len(content.get("text") or "")


@define
class _ResponsesDraft(Draft):
    """Deltas give the text as it comes. All else is taken from finished items."""

    # Some gateways change an item's id at every event, so these go by its place in the output.
    streamed: dict[Any, Part] = field(factory=dict)  # Messages that are not finished.
    shreds: dict[tuple[str, Any], list[str]] = field(factory=dict)  # Other deltas, by their kind.
    begun: dict[Any, Json] = field(factory=dict)  # Items that are not finished.
    done: list[Json] = field(factory=list)

    def whole(self, reply: Json) -> str:
        if "output" not in reply or reply.get("status") in ("queued", "in_progress"):
            raise ValueError("it is not a finished response")
        return self._end(reply)

    def feed(self, event: Json) -> str:
        kind, key = event.get("type"), event.get("output_index")
        if key is None:
            key = event.get("item_id") or (event.get("item") or {}).get("id")
        if kind in ("response.output_text.delta", "response.refusal.delta"):
            self.refused |= kind == "response.refusal.delta"
            if key not in self.streamed:
                self.streamed[key] = self.add(Part("text"))
            return self.say(self.streamed[key], event["delta"], apart=True)
        if kind in _SHREDS:
            self.shreds.setdefault((_SHREDS[kind], key), []).append(event["delta"])
            if _SHREDS[kind] != "arguments":
                self.think(event["delta"])
        if kind == "response.reasoning_summary_part.added" and event.get("summary_index"):
            self.think(GAP)
        if kind == "response.function_call_arguments.done" and event.get("arguments"):
            self.shreds["arguments", key] = [wire.text_or_json(event["arguments"])]
        if kind == "response.output_item.added" and event.get("item"):
            self.begun[key] = event["item"]
        if kind == "response.output_item.done":
            return self._item(event["item"], key)
        if kind in ("response.completed", "response.incomplete", "response.failed"):
            return self._end({"status": kind.removeprefix("response.")} | event["response"])
        if kind == "error":
            self.error = event
        return ""

    def _reasoning(self, item: Json, key: Any) -> None:
        """A summary alone does not go back: the server would look for an item it never stored."""
        if all(kind == "arguments" for kind, _ in self.shreds):  # None of it was streamed.
            parts = item.get("content") or item.get("summary") or ()
            self.think(GAP.join(part.get("text") or "" for part in parts))
        kept = {name: value for name, value in item.items() if value and name != "status"}
        if text := "".join(self.shreds.get(("reasoning", key), ())):
            kept.setdefault("content", [{"type": "reasoning_text", "text": text}])
        if kept.keys() & {"encrypted_content", "content"}:
            self.add(Part("reasoning")).extra = kept | {"summary": item.get("summary") or []}

    def _item(self, item: Json, key: Any) -> str:
        begun = self.begun.pop(key, {})
        item = {name: begun[name] for name in ("call_id", "name") if name in begun} | item
        self.done.append(item)
        kind, kept = item.get("type"), {k: item[k] for k in ("id", "phase") if item.get(k)}
        if kind == "reasoning":
            self._reasoning(item, key)
        elif kind == "function_call":
            arguments = item.get("arguments")
            if arguments in (None, ""):
                arguments = "".join(self.shreds.get(("arguments", key), ()))
            self.add_call(item.get("call_id"), item.get("name"), arguments).extra = kept
        elif kind == "message":
            if key not in self.streamed:  # llama.cpp leaves out places and ids.
                key = next(iter(self.streamed), None)
            part = self.streamed.pop(key) if self.streamed else self.add(Part("text"))
            self.parts.sort(key=lambda other: other is part)  # It follows the items before it.
            part.extra, contents = kept, item.get("content") or ()
            self.refused |= any(content.get("type") == "refusal" for content in contents)
            texts = [content.get("text") or content.get("refusal") or "" for content in contents]
            said = "" if part.chunks else self.say(part, "".join(texts), apart=True)
            _annotate(part, contents, len(part.text) - sum(map(len, texts)))
            return said
        elif self.hosts:
            self.add(Part("reasoning")).extra = item
            self.context = 0  # Usage holds what the tool read.
            action = item.get("action") or {}
            self.searches += kind == "web_search_call" and action.get("type", "search") == "search"
        return ""

    def _as_streamed(self, key: Any) -> tuple[Any, Json]:
        """An item that no event finished. A call whose arguments never came may have been cut."""
        if (item := self.begun[key]).get("type") == "function_call":
            given = "".join(self.shreds.get(("arguments", key), ())) or item.get("arguments")
            item |= {"arguments": given, "status": "completed" if given else "incomplete"}
        return key, item

    def _end(self, response: Json) -> str:
        if response.get("error") or response.get("status") in ("failed", "cancelled"):
            self.error = response.get("error") or f"the response is {response['status']}"
            return ""
        told, text = Counter(item.get("type") for item in self.done), ""
        # Some gateways begin a call, and neither finish nor repeat it.
        begun = [key for key, it in self.begun.items() if it.get("type") not in (*told, "message")]
        output = response.get("output")
        for key, item in enumerate(output) if output else map(self._as_streamed, begun):
            told[item.get("type")] -= 1
            if told[item.get("type")] < 0:  # No event has given it yet.
                text += self._item(item, key)
        self.usage = wire.usage_of(response.get("usage") or {}, "input", "output")
        reason = (response.get("incomplete_details") or {}).get("reason")
        made = [item for item in self.done if item.get("type") in ("function_call", "message")]
        statuses = [each.get("status") for each in (response, *made)]
        if "incomplete" in statuses:  # Whatever the reason, it is not whole.
            known = reason and meaning_of(reason) in ("length", "full", "refusal")
            self.ending, self.details = (reason, "") if known else ("length", reason or "")
        else:  # llama.cpp says "completed" even at the limit.
            self.ending = "length" if 0 < self.most <= self.usage.output else "stop"
        self.closed = True
        return text

    def replay(self) -> Json | None:
        matters = any(p.kind == "reasoning" or p.cited or "phase" in p.extra for p in self.parts)
        return {"layout": [part.slot for part in self.parts]} if matters else None
