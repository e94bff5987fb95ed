"""Answering calls from a recording."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

from effectagent import ToolError, around, kernel
from effectagent.domain import (
    AssistantMessage,
    ModelRequest,
    Reply,
    SessionNotFound,
    TextDelta,
    View,
    Warned,
)
from effectagent.domain.log import Changed, Entry, Nudged, Reaped
from effectagent.features.jobs.services import Jobs
from effectagent.features.replay.matching import Matcher
from effectagent.features.replay.places import MCP, TAPED, Places, claiming, kind_of
from effectagent.features.replay.tape import Exchange, Sent
from effectagent.features.workflows.journal import load_error
from effectagent.kernel import Call, Do, Effect, Interpreter, Layer, fail, intercept, service
from effectagent.services import Background, Events, Loop, Mcp, Sessions, SystemPrompt, Tool

_sessions = service(Sessions)
_STAND_INS = {"summary": "The recording has no summary of this part.", "memory": "NONE"}
_OTHER_VERSION = (
    "the recording is from another version of effectagent, so only your own prompts, tools and "
    "settings are checked against it: record it again to have whole requests checked"
)


class Diverged(AssertionError):
    """The run no longer does what was recorded."""

    _is_mistake = True  # So that no tool's error result stands in for it.


def replaying(
    tape: Sequence[Exchange], matcher: Matcher, same_version: bool, task: Callable[[], str | None]
) -> Layer:
    queues: dict[tuple[str, str], deque[Exchange]] = defaultdict(deque)
    systems: list[str] = []
    for exchange in tape:
        queues[exchange.kind, exchange.at].append(exchange)
        if exchange.request and exchange.request.system:
            systems.append(exchange.request.system)
            matcher.steady(exchange.request.system)
    unmade: dict[tuple[str, str], deque[Changed]] = defaultdict(deque)
    for name, change in sorted((c for e in tape for c in e.changes or ()), key=lambda c: c[1].seen):
        unmade[name, change.name].append(change)
    last: dict[str, ModelRequest] = {}
    places = Places(claiming(tape, matcher.mask), task)

    @around(SystemPrompt.build)
    def same_prompt(inner: SystemPrompt, *args: Any, **kwargs: Any) -> Do[dict[str, str], Any]:
        """A longer folder name must not move a compaction, so use the prompt as it was."""
        parts = yield from inner.build(*args, **kwargs)
        system = matcher.steady("\n\n".join(parts.values()))
        return next(({"recorded": old} for old in systems if matcher.steady(old) == system), parts)

    def check(sent: Sent, request: ModelRequest, at: str) -> Do[None, Any]:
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

    def make(name: str, change: Changed) -> Do[None, Any]:
        """Calls may end in another order now, so first make the changes that this one built on."""
        queue, due = unmade[name, change.name], dict[str, Entry]()
        while queue and (position := queue[0].seen) <= change.seen:
            due[f"taped change {position}"] = queue.popleft()
        if due:  # An agent that a tool ran has no session now.
            yield from kernel.catch(SessionNotFound)(_sessions.append(places.session(name), due))

    def replay(call: Call, proceed: Effect[Any, Any]) -> Do[Any, Any]:
        if (at := (yield from places.of(call))) is None:
            return (yield from proceed)
        kind, request = kind_of(call), call.arguments.get("request")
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
        given = exchange.given
        if given and (diff := matcher.lines([given], [call.arguments["call"].arguments])):
            raise Diverged(f"the arguments of {at} differ from the recording:\n{diff}")
        for name, change in exchange.changes or ():
            yield from make(name, change)
        if exchange.cut is not None:  # It lost a race, or its run was stopped and then resumed.
            yield from service(kernel.Scheduler).sleep(0 if queue else exchange.cut + 1)
            return (yield from replay(call, proceed))
        if exchange.raised:
            raise load_error(exchange.raised)
        return (yield from fail(exchange.error)) if exchange.error else getattr(exchange, kind)

    def servers(call: Call, proceed: Effect[Any, Any]) -> object:
        """None is started. Calls of their tools are answered like any other's."""
        if call.method not in ("tools", "instructions"):
            return proceed
        said = [item for each in queues[call.method, MCP] for item in getattr(each, call.method)]
        if call.method == "instructions":
            return said
        return {spec.name: Tool(spec, lambda *_: fail(ToolError("replayed"))) for spec in said}

    @around(Loop.step)
    def telling(inner: Loop, session: str) -> Do[Any, Any]:
        view = yield from _sessions.view(session)
        due = queues["job", places.of_jobs(view)]
        while due and view.answer is None and not view.calls:
            for entry in due.popleft().job or ():
                if told := (yield from _awaited(view, entry)):
                    view = yield from _sessions.append(session, {f"taped{view.length}": told})
        return (yield from inner.step(session))

    @around(Background.tend)
    def untimed(inner: Background, view: View) -> Effect[Any, Any] | None:
        # Only a run that waits, with no end on the tape, is left to pause by itself.
        return inner.tend(view) if view.history.ends_in_reply else None

    jobs = [telling, untimed] if any(each.job for each in tape) else []
    calls = intercept(replay, *TAPED)
    return Interpreter(same_prompt, places.layer(), calls, intercept(servers, Mcp), *jobs)


def _awaited(view: View, entry: Entry) -> Do[Entry | None, Any]:
    """Let a subagent replay its own calls. That logs its end, so only the notice is left."""
    if isinstance(entry, Reaped) and entry.status != "stopped":
        for job in view.jobs:
            if job.key == entry.key and job.task:
                waiting = service(Jobs).act(view.info.id, job.id, "wait", 3600)
                yield from kernel.catch(ToolError)(waiting)
                return Nudged(entry.notice) if entry.notice else None
    return entry
