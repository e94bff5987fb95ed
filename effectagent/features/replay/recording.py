"""Recording the calls to models, tools, steps and people, with what jobs and servers did."""

from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

from attrs import evolve, frozen

from effectagent import kernel
from effectagent.domain import ModelRequest, RunError, ToolError, View
from effectagent.domain.log import Entry, Reaped, Spawned
from effectagent.features.replay.places import MCP, TAPED, Places, kind_of
from effectagent.features.replay.tape import Exchange, Sent
from effectagent.features.workflows.journal import dump_error
from effectagent.kernel import Call, Do, Effect, Interpreter, Layer, around, intercept, service
from effectagent.services import Mcp, Sessions, Steps

_now = service(kernel.Clock).now()


@frozen
class _Nesting:
    inside: bool

    def is_inside(self) -> Effect[bool]:
        """Whether a recorded call is under way. What it does inside, no replay will do."""
        return kernel.succeed(self.inside)


_OUTSIDE, _INSIDE = (kernel.provide(_Nesting).value(_Nesting(each)) for each in (False, True))


def recording(write: Callable[[Exchange], object], task: Callable[[], str | None]) -> Layer:
    last: dict[str, ModelRequest] = {}
    unlisted, numbers = {"tools", "instructions"}, count(1)

    def name_root(session: Exchange) -> str:
        write(evolve(session, at=(at := f"session {next(numbers)}")))
        return at

    def keep(call: Call, at: str, **outcome: Any) -> None:
        if request := call.arguments.get("request"):
            outcome["request"], last[at] = Sent.of(request, last.get(at)), request
        given = call.arguments["call"].arguments if call.service is Steps else None
        write(Exchange(kind_of(call), at, given=given, **outcome))

    def record(call: Call, proceed: Effect[Any, Any]) -> Do[Any, Any]:
        at = None if (yield from service(_Nesting).is_inside()) else (yield from places.of(call))
        if at is None:
            return (yield from proceed)
        began = yield from _now
        try:
            value = yield from kernel.locally(proceed, _INSIDE)
        except GeneratorExit:
            raise
        except BaseException as error:
            if isinstance(error, RunError | ToolError):
                keep(call, at, error=error)
            elif not isinstance(error, Exception):
                if (yield from service(kernel.Scheduler).is_cancellation(error)):
                    keep(call, at, cut=(yield from kernel.shield(_now)) - began)
            elif call.service is Steps and not kernel.is_mistake(error):
                keep(call, at, raised=dump_error(error))
            raise
        keep(call, at, **{kind_of(call): value})
        return value

    def servers(call: Call, proceed: Effect[Any, Any]) -> Do[Any, Any]:
        """They are asked at every briefing, and always say the same."""
        if (found := (yield from proceed)) and (kind := kind_of(call)) in unlisted:
            unlisted.remove(kind)
            said: Any = {kind: [t.spec for t in found.values()] if kind == "tools" else found}
            write(Exchange(kind, MCP, **said))
        return found

    @around(Sessions.append)
    def jobs(inner: Sessions, session: str, entries: Mapping[str, Entry]) -> Do[View, Any]:
        view = yield from inner.append(session, entries)
        for entry in entries.values():
            # `task` runs again in a replay, and starts its own job.
            if isinstance(entry, Reaped) or (isinstance(entry, Spawned) and not entry.task):
                write(Exchange("job", places.of_jobs(view), job=(entry,)))
        return view

    places, calls = Places(name_root, task), intercept(record, *TAPED)
    return Interpreter(_OUTSIDE, places.layer(), calls, intercept(servers, Mcp), jobs)
