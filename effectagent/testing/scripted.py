"""A world in which all is written down: the model's replies, people's answers, and each mishap."""

import asyncio
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, get_args

from returns.result import Failure, Result

from effectagent.domain import (
    ModelError,
    ModelRequest,
    Question,
    Record,
    Reply,
    Ruling,
    RunError,
    StoreError,
    Supply,
    ToolCall,
    ToolError,
)
from effectagent.domain.log import Called, Started
from effectagent.kernel import (
    Call,
    Do,
    Effect,
    Layer,
    around,
    effect,
    intercept,
    provide,
    sleep,
    starter,
)
from effectagent.kernel.effects import T, Y
from effectagent.kernel.fiber import relayed
from effectagent.services import Approval, Model, Steps, Store, ToolContext, ToolOutput, Tools
from effectagent.services.seams import Bugs
from effectagent.testing.faults import Crashed
from effectagent.testing.lives import Trial
from effectagent.testing.models import ScriptedModel
from effectagent.testing.system import MemoryFiles
from effectagent.testing.world import doubles

Mishap: TypeAlias = Literal[
    "late",
    "very late",
    "hang after",
    "fail",
    "fail after",
    "crash before",
    "crash at wait 1",
    "crash at wait 2",
    "crash at wait 3",
    "crash after",
]
Said: TypeAlias = Ruling | Literal["pause", "late"]

MODEL, STORE, DONE = "the model", "the store", "Done."


class World:
    """All that a program does not control, fixed in advance. A failure under `worlds` prints one.

    ```python
    from effectagent import Agent
    from effectagent.testing import ScriptedModel, World, call


    def pay() -> str:
        return "Paid."


    world = World(ScriptedModel(call("pay"), "Done."), mishaps={"pay #1": "crash after"})
    assert world.run(Agent(tools=[pay]).ask("Pay.")).unwrap().text == "Done."
    assert world.story.names == ["ran pay", "crashed"]
    ```

    Args:
        model: The model, usually a `ScriptedModel`.
        answers: What people answer, in turn, and then "no". After "pause", the run stops, gets the
            next answer, and is resumed. "late" is a pause of a year. A step that was cut off takes
            none: a careful person looks up its result, or has it run if it never began.
        mishaps: What goes wrong, and when. "pay #2" is the second run of the tool or step `pay`,
            "the model #1" the first request, and "the store #5" the fifth write. Each can start
            "late" (5 ms) or "very late" (10 s), "hang after" its work for an hour, "crash before"
            or "crash after" it, or "crash at wait 1", 2 or 3 of it. It can also "fail", or "fail
            after" its work. Nothing crashes or fails in the midst of a step that is not repeatable.
        seed: Picks an order of concurrent work. Without it, tasks take turns.
        files: The workspace's files, by path.
        layers: Added to the doubles.

    Attributes:
        story: What has happened so far, as a `Story`.
        files: The workspace, as `MemoryFiles`.
    """

    def __init__(
        self,
        model: Model | None = None,
        *,
        answers: Iterable[Said] = (),
        mishaps: Mapping[str, Mishap] | None = None,
        seed: int | None = None,
        files: Mapping[str, str | bytes] | None = None,
        layers: Sequence[Layer] = (),
    ) -> None:
        self._answers, self._mishaps = iter(answers), dict(mishaps or {})
        if unknown := set(self._mishaps.values()) - set(get_args(Mishap)):
            raise ValueError(f"{min(unknown)!r} is no mishap: use {', '.join(get_args(Mishap))}")
        self._counts: Counter[str] = Counter()
        self._once: set[tuple[str, str]] = set()  # The calls that are marked as begun.
        self._rulings: dict[tuple[str, str], Ruling] = {}  # The truth about each step.
        self._midway: set[tuple[str, str]] = set()  # The running steps that cannot be repeated.
        self._dead = ""  # How this life of the process ended.
        self._away = False  # Whether the next pause is a long one.
        self.files = MemoryFiles(files)
        self._base = doubles(model or ScriptedModel(), files=self.files).add(
            provide(Approval).value(_Person(self._ask)),
            provide(Bugs).value(_Unlogged()),
            around(Model.complete)(self._reply),
            around(Tools.run)(self._call),
            around(Steps.run)(self._step),
            around(Store.append)(self._write),
            *layers,
        )
        self._trial = Trial(self._base, seed, self._decide)
        self.story = self._trial.story

    def run(self, effect: Effect[T, Y], *layers: Layer) -> Result[T, Y | StoreError]:
        """Run any effect to its end, through every pause, fault and crash, and give its `Result`.

        The runs of one world share its sessions, files and clock. `layers` are for this run alone.
        """

        def life() -> list[Layer]:
            self._dead = ""
            return [intercept(self._unless_dead)]

        self._trial.world = self._base.add(*layers)
        outcome = self._trial.finish(effect, life)
        if (
            isinstance(outcome, Failure)
            and type(outcome.failure()) is RunError
            and not self._counts
        ):
            raise AssertionError(f"The run never began, so it shows nothing: {outcome.failure()}")
        return outcome

    def _unless_dead(self, call: Call, proceed: Effect[Any, Any]) -> Effect[Any, Any]:
        if self._dead:
            raise Crashed(self._dead)
        return proceed

    def _answer(self, question: Question) -> Said:
        return next(self._answers, "no")

    def _ask(self, question: Question) -> Ruling | Literal["pause"]:
        said = "pause" if question.approvable else self._answer(question)
        self._away |= said == "late"
        return "pause" if said == "late" else said

    @effect
    def _decide(self, question: Question) -> Do[Ruling]:
        if self._away:
            self._away = False
            self.story.tell("delayed", text="Nobody answers for a year")
            yield from sleep(365 * 24 * 3600)
        if question.approvable:
            return self._rulings.get((question.session, question.key), "once")
        said = self._answer(question)
        return "no" if said == "pause" or said == "late" else said

    def _mishap(self, moment: str, subject: object) -> Mishap | None:
        return self._mishaps.get(moment)

    def _reply(self, inner: Model, request: ModelRequest) -> Do[Reply, ModelError]:
        fault = ModelError("simulated outage", "server")
        reply = yield from self._meeting(MODEL, request, inner.complete(request), fault)
        if request.purpose == "turn" and not reply.message.calls and reply.message.text != DONE:
            self.story.tell("said", request.source.agent, text=reply.message.text)
        return reply

    def _call(
        self, inner: Tools, call: ToolCall, context: ToolContext
    ) -> Do[ToolOutput, ToolError | RunError]:
        fault = ToolError("simulated failure")
        return self._meeting(call.name, (call, context), inner.run(call, context), fault)

    def _step(
        self, inner: Steps, call: ToolCall, context: ToolContext, work: Effect[str, Any]
    ) -> Do[str, Any]:
        @effect
        def seen(place: tuple[str, str]) -> Do[str, Any]:
            self._rulings[place] = "no"  # Nobody can say what half a step has done.
            self._midway |= {place} & self._once
            try:
                result = yield from inner.run(call, context, work)
            except Exception:
                self._rulings[place] = "once"
                raise
            finally:
                self._midway.discard(place)
            self._rulings[place] = Supply(json.loads(result))
            return result

        fault, place = ConnectionError("simulated outage"), (context.view.info.id, context.key)
        return self._meeting(call.name, (call, context), seen(place), fault)

    def _write(
        self, inner: Store, session: str, records: Sequence[Record], after: int, claim: str | None
    ) -> Do[list[Record], StoreError]:
        fault = StoreError("simulated failed write")
        for entry in (record.entry for record in records):
            if isinstance(entry, Started) or (isinstance(entry, Called) and entry.started):
                self._once.add((session, entry.key))
        return self._meeting(STORE, None, inner.append(session, records, after, claim), fault)

    def _meeting(self, name: str, subject: object, work: Effect[T, Y], fault: Y) -> Do[T, Y]:
        """Do `work`, and let it meet the mishap of its moment."""
        self._counts[name] += 1
        moment = f"{name} #{self._counts[name]}"
        if self._dead or not (mishap := self._mishap(moment, subject)):
            return (yield from work)
        what = {MODEL: "a call of the model", STORE: "a write to the store"}.get(name, name)

        def strike(when: str) -> None:
            if self._midway:  # There would be no true answer to the question about that step.
                return
            if mishap.startswith("crash"):
                self._dead = self._dead or f"{when} {what}"
                raise Crashed(self._dead)
            if mishap.startswith("fail"):
                self._trial.excuses += 1
                self.story.tell("failed", text=what.replace("a ", "A ", 1))
                raise fault

        if mishap.endswith("late"):
            self.story.tell("delayed", text=f"The start of {what} is late")
            yield from sleep(0.005 if mishap == "late" else 10)
        if mishap in ("crash before", "fail"):
            strike("just before")
            return (yield from work)
        if mishap[-1].isdigit():
            work = _at_wait(int(mishap[-1]), lambda: strike("in the middle of"), work)
        value = yield from work
        strike("just after")
        if mishap == "hang after":
            self.story.tell("delayed", text=f"The outcome of {what} is an hour late")
            yield from sleep(3600)
        return value


class _Killed(Crashed, asyncio.CancelledError):
    """A lock would die with its process. Here it lives on, and lets go only for this kind."""


@effect
async def _at_wait(waits: int, strike: Callable[[], None], work: Effect[Any, Any]) -> Any:
    running = (await starter())(work)

    def through(resume: Callable[[Any], Any], value: Any) -> Any:
        nonlocal waits
        if (waits := waits - 1) == -1 and not isinstance(value, BaseException):
            try:
                strike()
            except Crashed as crash:
                return running.throw(_Killed(*crash.args))
        return resume(value)

    return await relayed(running, through)


class _Person:
    def __init__(self, answer: Callable[[Question], Any]) -> None:
        self.ask = effect(answer)


class _Unlogged:
    """The worst model makes tools raise all the time. The story says so, and the log need not."""

    @effect
    def report(self, message: str, error: BaseException) -> None: ...
