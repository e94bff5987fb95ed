"""Recording calls to models, tools and people, and answering them again from the recording.

Calls are matched by the place of their session in its tree, never by time, so concurrent
subagents replay in any order. A subagent runs again, from its own recorded calls.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from attrs import Factory, define

from effectagent.domain import (
    AssistantMessage,
    Instructions,
    ModelRequest,
    Reply,
    RunError,
    StoreError,
    TextDelta,
    ToolError,
    ToolSpec,
    View,
    Warned,
)
from effectagent.features.replay.matching import Matcher
from effectagent.features.replay.tape import Exchange, Sent
from effectagent.features.replay.taped_jobs import recording_jobs, replaying_jobs
from effectagent.features.tool_search.shortlist import FINDER
from effectagent.kernel import (
    Call,
    Do,
    Effect,
    Interpreter,
    Layer,
    around,
    fail,
    intercept,
    locally,
    service,
)
from effectagent.kernel.fiber import HANDLERS
from effectagent.kernel.interpreter import Provide
from effectagent.services import Approval, Events, Mcp, Model, Sessions, SystemPrompt, Tool, Tools

_KINDS: dict[str, Any] = {
    "info": "info",
    "complete": "reply",
    "needs": "accesses",
    "run": "output",
    "ask": "decision",
}
_MCP = "MCP servers"
_STAND_INS = {"summary": "The recording has no summary of this part.", "memory": "NONE"}
_OTHER_VERSION = (
    "the recording is from another version of effectagent, so only your own prompts, tools and "
    "settings are checked against it: record it again to have whole requests checked"
)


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
        if call.method not in _KINDS:
            return None
        view = arguments["context"].view
        spec = view.briefing.by_name.get(arguments["call"].name)
        if spec and (spec.delegates or spec == FINDER):
            return None  # A search runs again too, since it loads what it finds.
        info = view.info
        return self._name(
            info.id, info.root, f"{arguments['context'].key} {arguments['call'].name}"
        )

    def of_jobs(self, view: View) -> str:
        return self._name(view.info.id, view.info.root, f"after reply {view.replies}")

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
        nested = (yield from HANDLERS).provider(inside)
        if nested or (at := (yield from places.of(call))) is None:
            return (yield from proceed)
        try:
            value = yield from locally(proceed, Provide(inside, True))
        except (RunError, ToolError) as error:
            keep(call, at, error=error)
            raise
        keep(call, at, **{_KINDS[call.method]: value})
        return value

    def once(exchange: Exchange) -> None:
        """Servers are asked at every briefing, and always say the same."""
        if (exchange.tools or exchange.instructions) and exchange.kind not in listed:
            listed.add(exchange.kind)
            write(exchange)

    @around(Mcp.tools)
    def tools(inner: Mcp) -> Do[Mapping[str, Tool]]:
        found = yield from inner.tools()
        once(Exchange("tools", _MCP, tools=tuple(tool.spec for tool in found.values())))
        return found

    @around(Mcp.instructions)
    def instructions(inner: Mcp) -> Do[Sequence[Instructions]]:
        found = yield from inner.instructions()
        once(Exchange("instructions", _MCP, instructions=tuple(found)))
        return found

    jobs = recording_jobs(write, places.of_jobs)
    return Interpreter(intercept(record, Model, Tools, Approval), tools, instructions, jobs)


def replaying(tape: Iterable[Exchange], matcher: Matcher, same_version: bool) -> Layer:
    places = _Places()
    queues: dict[tuple[str, str], deque[Exchange]] = defaultdict(deque)
    systems: list[str] = []
    for exchange in tape:
        queues[exchange.kind, exchange.at].append(exchange)
        if exchange.request and exchange.request.system:
            systems.append(exchange.request.system)
            matcher.steady(exchange.request.system)
    last: dict[str, ModelRequest] = {}

    @around(SystemPrompt.build)
    def same_prompt(
        inner: SystemPrompt, view: View, tools: Sequence[ToolSpec], window: int
    ) -> Do[dict[str, str], StoreError]:
        """A longer folder name must not move a compaction, so use the prompt as it was."""
        parts = yield from inner.build(view, tools, window)
        system = matcher.steady("\n\n".join(parts.values()))
        return next(({"recorded": old} for old in systems if matcher.steady(old) == system), parts)

    def check(sent: Sent, request: ModelRequest, at: str) -> Do[None, StoreError]:
        if not (same_version or last):
            yield from service(Events).emit(Warned(request.source, _OTHER_VERSION))
        recorded = last[at] = sent.after(last.get(at))
        diff = ""
        if same_version or (request.purpose == "turn" and not request.source.session):
            diff = matcher.diff(recorded, request)
        elif request.source.session:
            view = yield from service(Sessions).view(request.source.session)
            diff = matcher.own_diff(recorded, request, view)
        if diff:
            raise Diverged(f"a request of {at} differs from the recording:\n{diff}")

    def replay(call: Call, proceed: Effect[Any, Any]) -> Do[Any, Any]:
        if (at := (yield from places.of(call))) is None:
            return (yield from proceed)
        kind, request = _KINDS[call.method], call.arguments.get("request")
        if not (queue := queues[kind, at]):
            if request and not same_version and request.purpose in _STAND_INS:
                return Reply(AssistantMessage(_STAND_INS[request.purpose]))
            hint = ": give the context window that it was made with" * (kind == "info")
            raise Diverged(f"the recording has no {kind} left for {at}{hint}")
        # These are questions of fact, which another version may ask more often.
        lasting = kind == "info" or (kind == "accesses" and len(queue) == 1)
        exchange = queue[0] if lasting else queue.popleft()
        if exchange.request and request:
            yield from check(exchange.request, request, at)
            if exchange.reply and exchange.reply.message.text and request.purpose == "turn":
                delta = TextDelta(request.source, exchange.reply.message.text)
                yield from service(Events).emit(delta)
        return (yield from fail(exchange.error)) if exchange.error else getattr(exchange, kind)

    @around(Mcp.tools)
    def tools(inner: Mcp) -> Mapping[str, Tool]:
        """No server is started. Calls of these tools are answered like any other's."""
        specs = [spec for each in queues["tools", _MCP] for spec in each.tools or ()]
        return {spec.name: Tool(spec, lambda *_: fail(ToolError("replayed"))) for spec in specs}

    @around(Mcp.instructions)
    def instructions(inner: Mcp) -> Sequence[Instructions]:
        return [text for each in queues["instructions", _MCP] for text in each.instructions or ()]

    jobs = replaying_jobs(queues, places.of_jobs)
    calls = intercept(replay, Model, Tools, Approval)
    return Interpreter(same_prompt, calls, tools, instructions, jobs)
