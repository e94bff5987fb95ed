"""What a workflow's own code sees: each thing that it asks for becomes work at a place."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from attrs import evolve

from effectagent.domain import Answer, ToolCall
from effectagent.features.workflows.journal import Slot, Work
from effectagent.features.workflows.strands import FOREIGN, Cancelled, Join, Strands
from effectagent.features.workflows.values import (
    described,
    kind_of,
    load_error,
)
from effectagent.kernel import (
    Call,
    Clock,
    Do,
    Effect,
    Entropy,
    Place,
    Scheduler,
    attempt,
    effect,
    fail,
    intercept,
    is_failure,
    locally,
    mistake,
    placed,
    service,
    starter,
    succeed,
    within,
)
from effectagent.services import Durable, ToolContext

RAISED_BY = "_raised_by_step"  # Marks an exception that is no typed failure with its step's name.
_NOTHING = succeed(None)


class Scope(Durable):
    def __init__(self, strands: Strands) -> None:
        self._strands = strands

    def around(self, program: Effect[str, Any]) -> Effect[str, Any]:
        layers = intercept(self._heard), intercept(self._heard, Scheduler)
        return locally(within(self, program), *layers)

    @effect
    def request(
        self, key: str, name: str, arguments: object, sort: Any, body: Any, **traits: Any
    ) -> Do[str, Any]:
        """Wait for the result of some `Work`, which may be in the log already."""
        if self._strands.current is None:  # A task or a thread that the workflow started asks.
            raise mistake(TypeError(FOREIGN))
        call, slot = ToolCall(f"w{key}", name, described(arguments)), Slot(name, is_open=False)
        work = Work(key, call, sort, body, slot, (yield from starter()), **traits)
        yield work  # type: ignore[misc]
        if not work.slot.error:
            return work.slot.text
        error = work.raised or load_error(work.slot.error)
        traceback = error.__traceback__
        if not is_failure(error):  # It becomes one, so that `attempt` and `catch` see it.
            vars(error)[RAISED_BY] = name
            yield from attempt(fail(error))
        raise error.with_traceback(traceback)

    def keep(
        self, place: Place, agent: str, arguments: object, output: Any, run: Effect[Answer, Any]
    ) -> Effect[Answer[Any], Any]:
        value, whole = kind_of(output), kind_of(Answer[str])

        def packed(answer: Answer[Any]) -> str:
            text = "" if output is str else value.dump(answer.value, f"the answer of {agent}")
            return whole.dump(evolve(answer, value=text), agent)

        def unpacked(text: str) -> Answer[Any]:
            answer: Answer[Any] = whole.load(text, agent)
            loaded = answer.text if output is str else value.load(answer.value, agent)
            return evolve(answer, value=loaded)

        def body(_: Work, context: ToolContext) -> Effect[str, Any]:
            return within(context, run).map(packed)

        return self.request(place.path, agent, arguments, "run", body).map(unpacked)

    def _heard(self, call: Call, proceed: Effect[Any, Any]) -> Any:
        if self._strands.current is None:  # It comes from a step or an agent.
            return proceed
        given, is_ours = list(call.arguments.values()), call.service in (Clock, Entropy, Scheduler)
        match call.method if is_ours else "":
            case "now" | "random" | "token":
                return placed(lambda place: self._value(place and place.path, call.method, proceed))
            case "sleep":
                return placed(partial(self._timer, call.service, *given))
            case "join":
                return _waiting(Join(given[0], is_race=True))
            case "gather":
                return self._gather(*given)
            case "shield":
                return self._strands.shield(*given)
            case "is_cancellation" | "lacks" | "checkpoint":
                return call.method == "is_cancellation" and isinstance(given[0], Cancelled)
        what = f"{call.service.__name__}.{call.method}"
        raise mistake(TypeError(f"each run of a workflow would call {what}: put it in a step"))

    def _value(self, key: Any, name: str, source: Effect[Any]) -> Effect[Any, Any]:
        asked = self.request(key, name, {}, "value", lambda *_: source.map(json.dumps))
        return asked.map(json.loads)

    def _timer(self, clock: Any, seconds: float, place: Any) -> Effect[None, Any]:
        def body(work: Work, _: ToolContext) -> Do[str]:
            yield from service(clock).sleep(max(work.due - (yield from service(Clock).now()), 0))
            return "null"

        sort = "sleep" if clock is Clock else "deadline"
        shown = {"seconds": seconds}
        return self.request(place.path, sort, shown, sort, effect(body), seconds=seconds).map(
            json.loads
        )

    def _gather(self, branches: Sequence[Effect[Any, Any]], limit: int) -> Any:
        values: list[Any] = [None] * len(branches)

        @effect
        def branch(index: int) -> Do[None, Any]:
            if index >= limit:  # Its turn is an outcome like any other, so it comes in its order.
                yield from self._value(place and f"{place.path}.{index}", "turn", _NOTHING)
            values[index] = yield branches[index]

        if branches:
            place, start = (yield from placed(succeed)), (yield from starter())
            fibers = [start(branch(index)) for index in range(len(branches))]
            yield Join(fibers, limit=limit if limit < len(fibers) else None)
        return values


def _waiting(join: Join) -> Any:
    yield join
