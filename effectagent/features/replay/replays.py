"""Recording calls to models, tools, steps and people, and answering them from the recording.

Calls are matched by the place of their session in the program, never by time, so concurrent
work replays in any order. A subagent or a workflow runs again, from its own recorded calls.
"""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any, Protocol

from attrs import Factory, define, frozen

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
from effectagent.features.tool_search import FINDER
from effectagent.features.workflows.values import dump_error, load_error
from effectagent.kernel import (
    Call,
    Clock,
    Do,
    Effect,
    Interpreter,
    Layer,
    Scheduler,
    around,
    at_top,
    effect,
    fail,
    intercept,
    is_mistake,
    locally,
    provide,
    service,
    shield,
    succeed,
)
from effectagent.services import (
    Approval,
    Catalog,
    Events,
    Mcp,
    Model,
    Sessions,
    Steps,
    SystemPrompt,
    Tool,
    Tools,
)

_KINDS: dict[str, Any] = {
    "info": "info",
    "complete": "reply",
    "needs": "accesses",
    "run": "output",
    "ask": "decision",
}
_TAPED = Model, Tools, Steps, Approval
_sessions, _clock = service(Sessions), service(Clock)
_MCP = "MCP servers"
_STAND_INS = {"summary": "The recording has no summary of this part.", "memory": "NONE"}
_OTHER_VERSION = (
    "the recording is from another version of effectagent, so only your own prompts, tools and "
    "settings are checked against it: record it again to have whole requests checked"
)


class Diverged(AssertionError):
    """The run no longer does what was recorded."""

    _is_mistake = True  # So that no tool's error result stands in for it.


class _Nesting(Protocol):
    def is_inside(self) -> Effect[bool]:
        """Whether a recorded call is under way. What it does inside, no replay will do."""


@frozen
class _Inside:
    inside: bool

    def is_inside(self) -> Effect[bool]:
        return succeed(self.inside)


@define
class _Places:
    """Names that are the same in every run, unlike session ids."""

    name_root: Callable[[str, str], str]  # Takes a session's first message and its place.
    _roots: dict[str, str] = Factory(dict)
    _made_at: dict[str, str] = Factory(dict)

    def layer(self) -> Layer:
        @effect
        def noted(place: str | None, create: Effect[str, Any]) -> Do[str, Any]:
            self._made_at.setdefault(session := (yield from create), place or "")
            return session

        @around(Sessions.create)
        def creating(inner: Sessions, *args: Any, **kwargs: Any) -> Effect[str, StoreError]:
            return at_top(lambda place: noted(place, inner.create(*args, **kwargs)))

        return creating

    def of(self, call: Call) -> Do[str | None, Any]:
        """None for a call that is not recorded."""
        arguments, kind = call.arguments, _kind(call)
        if kind in (None, "info"):
            return kind and str(arguments["model"])
        if kind == "reply":
            session, what = arguments["request"].source.session, arguments["request"].purpose
            root = arguments["request"].source.root
        elif kind == "decision":
            session, what = arguments["question"].session, arguments["question"].key
            root = (yield from _sessions.view(session)).info.root
        else:
            view, name = arguments["context"].view, arguments["call"].name
            spec = view.briefing.by_name.get(name)
            if spec and (spec.delegates or spec.nests or spec == FINDER):
                return None  # A search runs again too, since it loads what it finds.
            tool = (yield from service(Catalog).tools()).get(name)
            if tool and hasattr(tool.function, "is_workflow") and kind != "step":
                return None
            session, root, what = view.info.id, view.info.root, f"{arguments['context'].key} {name}"
        if root not in self._roots:
            first = (yield from _sessions.view(root)).history[:1] if root else ()
            said = "".join(item.message.text for item in first)
            place = self._made_at.get(root, "")
            self._roots[root] = self._roots.get(root) or self.name_root(said, place)
        return f"{self._roots[root]}{session.removeprefix(root)} {what}"

    def of_jobs(self, view: View) -> str:
        root = view.info.root
        return (
            f"{self._roots.get(root)}{view.info.id.removeprefix(root)} after reply {view.replies}"
        )


def _kind(call: Call) -> Any:
    return "step" if call.service is Steps else _KINDS.get(call.method)


def _claiming(tape: Sequence[Exchange], mask: Callable[[str], str]) -> Callable[[str, str], str]:
    """Gives each new session the recorded one that is most like it."""
    known: dict[str, tuple[str, str | None]] = {}
    for each in tape:
        if each.kind == "session":
            known[each.at] = mask(each.given or ""), each.place
        elif name := re.match(r"session \d+", each.at):  # Format 1 has only the first request.
            said = each.request.messages[0].text if each.request and each.request.messages else ""
            known.setdefault(name[0], (mask(said), None))
    alike: dict[object, deque[str]] = defaultdict(deque)
    for at, (said, place) in known.items():
        for key in (said, place), (said,), (None, place), ():
            alike[key].append(at)

    def claim(said: str, place: str) -> str:
        for key in (mask(said), place), (mask(said),), (None, place), ():
            while alike[key]:
                if known.pop(at := alike[key].popleft(), None):
                    return at
        return "one more session"

    return claim


def recording(write: Callable[[Exchange], object]) -> Layer:
    last: dict[str, ModelRequest] = {}
    listed: set[str] = set()
    numbers = count(1)

    def name_root(said: str, place: str) -> str:
        write(Exchange("session", at := f"session {next(numbers)}", given=said, place=place))
        return at

    places = _Places(name_root)

    def keep(call: Call, at: str, **outcome: Any) -> None:
        sent, arguments = None, call.arguments
        if request := arguments.get("request"):
            sent, last[at] = Sent.of(request, last.get(at)), request
        given = arguments["call"].arguments if call.service is Steps else None
        write(Exchange(_kind(call), at, sent, given=given, **outcome))

    def record(call: Call, proceed: Effect[Any, Any]) -> Do[Any, Any]:
        if (yield from service(_Nesting).is_inside()) or (
            at := (yield from places.of(call))
        ) is None:
            return (yield from proceed)
        began = yield from _clock.now()
        try:
            value = yield from locally(proceed, provide(_Nesting).value(_Inside(True)))
        except (RunError, ToolError) as error:
            keep(call, at, error=error)
            raise
        except Exception as error:
            if call.service is Steps and not is_mistake(error):
                keep(call, at, raised=dump_error(error))
            raise
        except GeneratorExit:
            raise
        except BaseException as error:
            if (yield from service(Scheduler).is_cancellation(error)):
                keep(call, at, cut=(yield from shield(_clock.now())) - began)
            raise
        keep(call, at, **{_kind(call): value})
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
    calls, outside = intercept(record, *_TAPED), provide(_Nesting).value(_Inside(False))
    return Interpreter(outside, places.layer(), calls, tools, instructions, jobs)


def replaying(tape: Sequence[Exchange], matcher: Matcher, same_version: bool) -> Layer:
    queues: dict[tuple[str, str], deque[Exchange]] = defaultdict(deque)
    systems: list[str] = []
    for exchange in tape:
        queues[exchange.kind, exchange.at].append(exchange)
        if exchange.request and exchange.request.system:
            systems.append(exchange.request.system)
            matcher.steady(exchange.request.system)
    last: dict[str, ModelRequest] = {}
    places = _Places(_claiming(tape, matcher.mask))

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
            view = yield from _sessions.view(request.source.session)
            diff = matcher.own_diff(recorded, request, view)
        if diff:
            raise Diverged(f"a request of {at} differs from the recording:\n{diff}")

    def replay(call: Call, proceed: Effect[Any, Any]) -> Do[Any, Any]:
        if (at := (yield from places.of(call))) is None:
            return (yield from proceed)
        kind, request = _kind(call), call.arguments.get("request")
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
        if exchange.given and (
            diff := matcher.lines([exchange.given], [call.arguments["call"].arguments])
        ):
            raise Diverged(f"the arguments of {at} differ from the recording:\n{diff}")
        if exchange.cut is not None:  # It lost a race, or its run was stopped and then resumed.
            yield from service(Scheduler).sleep(0 if queue else exchange.cut + 1)
            return (yield from replay(call, proceed))
        if exchange.raised:
            raise load_error(exchange.raised)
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
    calls = intercept(replay, *_TAPED)
    return Interpreter(same_prompt, places.layer(), calls, tools, instructions, jobs)
