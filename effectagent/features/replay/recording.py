"""Recording the calls to models, tools, steps and people, with what jobs and servers did."""

from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

from attrs import evolve

from effectagent import kernel
from effectagent.domain import ModelRequest, RunError, ToolError, View
from effectagent.domain.log import Changed, Entry, Reaped, Spawned
from effectagent.features.replay.places import MCP, TAPED, Places, kind_of
from effectagent.features.replay.tape import Exchange, Sent
from effectagent.features.state import counted_at
from effectagent.features.workflows.journal import dump_error
from effectagent.kernel import Call, Do, Effect, Interpreter, Layer, around, intercept, service
from effectagent.services import Mcp, Sessions, Steps

_now = service(kernel.Clock).now()


class _Changes(list[tuple[str, Changed]]):
    """Provided around a recorded call, to gather what it changes. No replay will run its inside."""


_changes = kernel.provided(_Changes)


def recording(write: Callable[[Exchange], object], task: Callable[[], str | None]) -> Layer:
    last: dict[str, ModelRequest] = {}
    unlisted, numbers = {"tools", "instructions"}, count(1)

    def name_root(session: Exchange) -> str:
        write(evolve(session, at=(at := f"session {next(numbers)}")))
        return at

    def keep(call: Call, at: str, changes: _Changes, **outcome: Any) -> None:
        if request := call.arguments.get("request"):
            outcome["request"], last[at] = Sent.of(request, last.get(at)), request
        given = call.arguments["call"].arguments if call.service is Steps else None
        write(Exchange(kind_of(call), at, given=given, changes=tuple(changes) or None, **outcome))

    def record(call: Call, proceed: Effect[Any, Any]) -> Do[Any, Any]:
        at = (yield from places.of(call)) if (yield from _changes) is None else None
        if at is None:
            return (yield from proceed)
        began, changes = (yield from _now), _Changes()
        try:
            value = yield from kernel.locally(proceed, kernel.provide(_Changes).value(changes))
        except GeneratorExit:
            raise
        except BaseException as error:
            if isinstance(error, RunError | ToolError):
                keep(call, at, changes, error=error)
            elif not isinstance(error, Exception):
                if (yield from service(kernel.Scheduler).is_cancellation(error)):
                    keep(call, at, changes, cut=(yield from kernel.shield(_now)) - began)
            elif call.service is Steps and not kernel.is_mistake(error):
                keep(call, at, changes, raised=dump_error(error))
            raise
        keep(call, at, changes, **{kind_of(call): value})
        return value

    def servers(call: Call, proceed: Effect[Any, Any]) -> Do[Any, Any]:
        """They are asked at every briefing, and always say the same."""
        if (found := (yield from proceed)) and (kind := kind_of(call)) in unlisted:
            unlisted.remove(kind)
            said: Any = {kind: [t.spec for t in found.values()] if kind == "tools" else found}
            write(Exchange(kind, MCP, **said))
        return found

    @around(Sessions.append)
    def logged(inner: Sessions, session: str, entries: Mapping[str, Entry]) -> Do[View, Any]:
        view = yield from inner.append(session, entries)
        for id, entry in entries.items():
            # `task` runs again in a replay, and starts its own job.
            if isinstance(entry, Reaped) or (isinstance(entry, Spawned) and not entry.task):
                write(Exchange("job", places.of_jobs(view), job=(entry,)))
            elif isinstance(entry, Changed) and (changes := (yield from _changes)) is not None:
                at = yield from counted_at(session, id, entry)
                if at is not None:
                    changes.append((places.of_session(view), evolve(entry, after=None, seen=at)))
        return view

    places, calls = Places(name_root, task), intercept(record, *TAPED)
    outside = Interpreter().provide(_Changes, None)
    return outside.add(places.layer(), calls, intercept(servers, Mcp), logged)
