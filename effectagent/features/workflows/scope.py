"""What a workflow's own code sees: each thing that it asks for becomes work at a place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from attrs import evolve

from effectagent.domain import Answer, ToolCall
from effectagent.features.workflows.journal import Work
from effectagent.features.workflows.strands import Cancelled, Join, Strands
from effectagent.features.workflows.values import (
    described,
    kind_of,
    load_error,
    was_expected,
)
from effectagent.kernel import (
    Call,
    Clock,
    Do,
    Effect,
    Entropy,
    Place,
    Scheduler,
    effect,
    fail,
    intercept,
    locally,
    mistake,
    placed,
    service,
    starter,
    succeed,
    within,
)
from effectagent.services import Durable

RAISED_BY = "_raised_by_step"  # Marks an exception that is no typed failure with its step's name.


class Scope(Durable):
    def __init__(self, strands: Strands) -> None:
        self._strands = strands

    def around(self, program: Effect[str, Any]) -> Effect[str, Any]:
        layers = intercept(self._heard), intercept(self._heard, Scheduler)
        return locally(within(self, program), *layers)

    @effect
    def request(self, work: Work) -> Do[Any, Any]:
        """Wait for the work's outcome, which may be in the log already."""
        work.start = yield from starter()
        yield work  # type: ignore[misc]
        slot = work.slot
        assert slot
        if not slot.error:
            return work.kind.recall(slot.text, work.call.name)
        error = work.raised or load_error(slot.error)
        if not was_expected(slot.error):
            vars(error)[RAISED_BY] = work.call.name
        traceback = error.__traceback__
        try:
            return (yield from fail(error))
        except Exception:
            raise error.with_traceback(traceback) from error.__cause__

    def keep(
        self, place: Place, agent: str, arguments: object, output: Any, run: Effect[Answer, Any]
    ) -> Effect[Answer[Any], Any]:
        value = kind_of(output)

        def packed(answer: Answer[Any]) -> Answer[str]:
            text = "" if output is str else value.dump(answer.value, f"the answer of {agent}")
            return evolve(answer, value=text)

        def unpacked(answer: Answer[str]) -> Answer[Any]:
            loaded = answer.text if output is str else value.recall(answer.value, agent)
            return evolve(answer, value=loaded)

        call, kind = call_at(place, agent, arguments), kind_of(Answer[str])
        work = Work(place.path, call, "run", kind, lambda _: run.map(packed))
        return self.request(work).map(unpacked)

    def _heard(self, call: Call, proceed: Effect[Any, Any]) -> Any:
        if self._strands.current is None:  # It comes from a step or an agent.
            return proceed
        match call.service, call.method, list(call.arguments.values()):
            case _, "sleep", [seconds] if call.service in (Clock, Scheduler):
                return placed(partial(self._timer, call.service, seconds))
            case _, name, _ if call.service in (Clock, Entropy):
                return self._value(name, proceed)
            case _, name, arguments if call.service is Scheduler and name in _SCHEDULED:
                return _SCHEDULED[name](self, *arguments)
        what = f"{call.service.__name__}.{call.method}"
        raise mistake(
            TypeError(f"a workflow would call {what} again on each run: put it in a step")
        )

    def _value(self, name: str, source: Effect[Any]) -> Effect[Any]:
        def value(place: Any) -> Effect[Any]:
            call = ToolCall("", name, "")
            return self.request(Work(place.path, call, "value", _ANY, lambda _: source))

        return placed(value)

    def _timer(self, clock: Any, seconds: float, place: Any) -> Effect[None]:
        sort: Any = "sleep" if clock is Clock else "deadline"
        call = call_at(place, sort, {"seconds": seconds})
        work = Work(place.path, call, sort, _ANY, lambda _: service(clock).sleep(work.seconds))
        work.seconds = seconds
        return self.request(work)

    def _race(self, fibers: Sequence[Any]) -> Any:
        yield Join(fibers, is_race=True)

    def _gather(self, branches: Sequence[Effect[Any, Any]], limit: int) -> Any:
        values: list[Any] = [None] * len(branches)

        @effect
        def branch(index: int) -> Do[None, Any]:
            if index >= limit:  # Its turn is an outcome like any other, so it comes in its order.
                yield from self._turn(place, index)
            values[index] = yield branches[index]

        if branches:
            place, start = (yield from placed(succeed)), (yield from starter())
            fibers = [start(branch(index)) for index in range(len(branches))]
            yield Join(fibers, limit=limit if limit < len(fibers) else None)
        return values

    def _turn(self, place: Any, index: int) -> Effect[None]:
        call = ToolCall("", "turn", "")
        return self.request(Work(f"{place.path}.{index}", call, "value", _ANY, lambda _: _NOTHING))


_ANY, _NOTHING = kind_of(Any), succeed(None)
_SCHEDULED: dict[str, Callable[..., Any]] = {
    "join": Scope._race,
    "gather": Scope._gather,
    "shield": lambda scope, fiber: scope._strands.shield(fiber),
    "is_cancellation": lambda _, error: isinstance(error, Cancelled),
    "lacks": lambda *_: False,
    "checkpoint": lambda _: None,
}


def call_at(place: Place, name: str, arguments: object) -> ToolCall:
    return ToolCall(f"w{place.path}", name, described(arguments))
