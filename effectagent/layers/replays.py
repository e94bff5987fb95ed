"""Recording calls to models, tools and people, and answering them again from the recording.

Calls are matched by the place of their session in its tree, never by time, so concurrent
subagents replay in any order. `task` is not recorded: its child runs again, from its own calls.
"""

from __future__ import annotations

import difflib
import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from attrs import Factory, define, evolve

from effectagent.domain import Message, ModelRequest, RunError, TextDelta, ToolError, UserMessage
from effectagent.domain.finder import FINDER
from effectagent.kernel import (
    Call,
    Do,
    Effect,
    Interpreter,
    Layer,
    fail,
    intercept,
    locally,
    service,
)
from effectagent.kernel.effects import Failed
from effectagent.kernel.fiber import HANDLERS
from effectagent.kernel.interpreter import Provide
from effectagent.layers.tape import Exchange, Sent
from effectagent.services import Approval, Events, Mcp, Model, Sessions, SystemPrompt, Tool, Tools

_KINDS: dict[str, Any] = {
    "info": "info",
    "complete": "reply",
    "needs": "accesses",
    "run": "output",
    "ask": "decision",
}
_VARYING = re.compile(r"^(Working folder|Date|Platform|Git repository): (.*)$", re.MULTILINE)
# Earlier versions told every agent its folder, and put an answer's schema in the user's message.
_FOLDER = re.compile(r"^(Working folder|Git repository): .*\n", re.MULTILINE)
_SCHEMA = re.compile(r"\n\nGive your final answer as JSON alone, in this schema:\n.*\Z")
_TEMPORARY = re.compile(
    r"(?:/private)?(?:/var/folders/[^/\s]+/[^/\s]+/T|/tmp)/"
    r"(?:pytest-of-[^/\s]+/pytest-\d+/(?:popen-gw\d+/)?[\w.-]+|tmp[\w.-]{8,11}(?![\w.-]))"
)
_DIFF_LINES = 60
_MCP = "MCP servers"


class Diverged(AssertionError):
    """The run no longer does what was recorded."""

    _is_mistake = True  # So that no tool's error result stands in for it.


@define
class _Places:
    """Names that are the same in every run, unlike session ids."""

    _roots: dict[str, int] = Factory(dict)

    def of(self, call: Call) -> Do[str | None, Any]:
        """None for a call that is not recorded."""
        arguments = call.arguments
        if call.method == "info":
            return str(arguments["model"])
        if call.method == "complete":
            source = arguments["request"].source
            return self._name(source.session, source.root, arguments["request"].purpose)
        if call.method == "ask":
            question = arguments["question"]
            info = (yield from service(Sessions).view(question.session)).info
            return self._name(info.id, info.root, question.key)
        if call.method == "offer" or arguments["call"].name == "task":
            return None
        view = arguments["context"].view
        if view.briefing.by_name.get(arguments["call"].name) == FINDER:
            return None  # A search runs again, since it loads what it finds.
        info = view.info
        return self._name(
            info.id, info.root, f"{arguments['context'].key} {arguments['call'].name}"
        )

    def _name(self, session: str, root: str, what: str) -> str:
        number = self._roots.setdefault(root, len(self._roots) + 1)
        return f"session {number}{session.removeprefix(root)} {what}"


def recording(write: Callable[[Exchange], object]) -> Layer:
    places = _Places()
    last: dict[str, ModelRequest] = {}
    listed: set[str] = set()
    inside = object()

    def keep(call: Call, at: str, **outcome: Any) -> None:
        sent = None
        if request := call.arguments.get("request"):
            sent, last[at] = Sent.of(request, last.get(at)), request
        write(Exchange(_KINDS[call.method], at, sent, **outcome))

    def record(call: Call, proceed: Effect[Any, Any]) -> Do[Any, Any]:
        # What a recorded call does inside, such as asking a fallback, no replay will do.
        nested = (yield HANDLERS).provider(inside)
        if nested or (at := (yield from places.of(call))) is None:
            return (yield proceed)
        try:
            value = yield locally(proceed, Provide(inside, True))
        except Failed as failed:
            if isinstance(failed.error, RunError | ToolError):
                keep(call, at, error=failed.error)
            raise
        keep(call, at, **{_KINDS[call.method]: value})
        return value

    def served(call: Call, proceed: Effect[Any, Any]) -> Do[Any, Any]:
        """Servers are asked at every briefing, and always say the same."""
        value = yield proceed
        if value and call.method not in listed:
            listed.add(call.method)
            if call.method == "tools":
                write(Exchange("tools", _MCP, tools=tuple(tool.spec for tool in value.values())))
            else:
                write(Exchange("instructions", _MCP, instructions=tuple(value)))
        return value

    return Interpreter(intercept(record, Model, Tools, Approval), intercept(served, Mcp))


def replaying(tape: Iterable[Exchange], redact: Callable[[str], str]) -> Layer:
    """`redact` does to a live request what was done to the recorded ones."""
    places = _Places()
    queues: dict[tuple[str, str], deque[Exchange]] = defaultdict(deque)
    systems: list[str] = []
    for exchange in tape:
        queues[exchange.kind, exchange.at].append(exchange)
        if exchange.request and exchange.request.system:
            systems.append(exchange.request.system)
    last: dict[str, ModelRequest] = {}
    varying = {value for system in systems for value in _values(system)}

    def mask(text: str) -> str:
        text = redact(text)
        for value in sorted(varying, key=len, reverse=True):
            text = text.replace(value, "*")
        return _TEMPORARY.sub("*", text)

    def same_prompt(call: Call, proceed: Effect[Any, Any]) -> Do[Any, Any]:
        """A longer folder name must not move a compaction, so use the prompt as it was."""
        parts = yield proceed
        system = "\n\n".join(parts.values())
        varying.update(_values(system))
        system = mask(_steady(system))
        return next(({"recorded": old} for old in systems if mask(_steady(old)) == system), parts)

    def replay(call: Call, proceed: Effect[Any, Any]) -> Do[Any, Any]:
        if (at := (yield from places.of(call))) is None:
            return (yield proceed)
        kind = _KINDS[call.method]
        if not (queue := queues[kind, at]):
            hint = ": give the context window that it was made with" * (kind == "info")
            raise Diverged(f"the recording has no {kind} left for {at}{hint}")
        exchange = queue[0] if kind == "info" else queue.popleft()
        if exchange.request:
            request = call.arguments["request"]
            last[at] = exchange.request.after(last.get(at))
            if diff := _diff(last[at], request, mask):
                raise Diverged(f"a request of {at} differs from the recording:\n{diff}")
            if exchange.reply and exchange.reply.message.text and request.purpose == "turn":
                delta = TextDelta(request.source, exchange.reply.message.text)
                yield from service(Events).emit(delta)
        return (yield from fail(exchange.error)) if exchange.error else getattr(exchange, kind)

    def served(call: Call, _: Effect[Any, Any]) -> Any:
        """No server is started. Calls of these tools are answered like any other's."""
        listed = [x for each in queues[call.method, _MCP] for x in getattr(each, call.method) or ()]
        if call.method == "instructions":
            return listed
        return {spec.name: Tool(spec, lambda *_: fail(ToolError("replayed"))) for spec in listed}

    return Interpreter(
        intercept(same_prompt, SystemPrompt),
        intercept(replay, Model, Tools, Approval),
        intercept(served, Mcp),
    )


def _steady(system: str) -> str:
    # Instructions may come from above the working folder, wherever the checkout is.
    system = re.sub(r"(?m)^(Instructions from )(/.*/)?", r"\1*/", _FOLDER.sub("", system))
    return _VARYING.sub(r"\1: *", system)


def _values(system: str) -> list[str]:
    """The folder and the date, which may turn up in any message."""
    found = _VARYING.findall(system)
    return [value for key, value in found if key in ("Working folder", "Date") and len(value) > 4]


def _as_today(recorded: ModelRequest, live: ModelRequest) -> ModelRequest:
    """Move an answer's schema from where an earlier version put it to the system prompt."""
    system, messages = recorded.system, []
    for message in recorded.messages:
        if isinstance(message, UserMessage) and (found := _SCHEMA.search(message.text)):
            message = evolve(message, text=message.text[: found.start()])
            system = recorded.system + found[0] if live.output_schema is not None else system
        messages.append(message)
    return evolve(recorded, system=system, messages=messages)


def _diff(recorded: ModelRequest, live: ModelRequest, mask: Callable[[str], str]) -> str:
    recorded = _as_today(recorded, live)
    pairs = enumerate(zip(recorded.messages, live.messages, strict=False))
    same = {index for index, (old, new) in pairs if old == new}
    old, new = (mask(_show(request, same)).splitlines() for request in (recorded, live))
    lines = list(difflib.unified_diff(old, new, "recorded", "now", lineterm="", n=2))
    return "\n".join(lines[:_DIFF_LINES])


def _show(request: ModelRequest, skip: set[int]) -> str:
    settings = (request.model, request.temperature, request.top_p, request.allow_calls)
    lines = [
        "model {}, temperature {}, top_p {}, calls {}".format(*settings),
        _steady(request.system),
    ]
    for tool in request.tools:
        schema = json.dumps(tool.parameters, ensure_ascii=False, sort_keys=True)
        lines.append(f"tool {tool.name}: {tool.description} {schema}")
    messages: Sequence[Message] = request.messages
    for index, message in enumerate(messages):
        if index not in skip:
            lines += [f"message {index + 1}, {type(message).__name__}:", message.text]
            lines += [f"{c.name}({c.arguments})" for c in getattr(message, "calls", ())]
            lines += [f"image {hash(i.data):x}" for i in getattr(message, "images", ())]
    return "\n".join(lines)
