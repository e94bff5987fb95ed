"""A world in which all is written down: the model's replies, people's answers, and each mishap."""

import asyncio
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Literal, TypeAlias, get_args

from returns.result import Failure, Result

from effectagent.domain import ModelError, Question, Ruling, RunError, StoreError, Supply, ToolError
from effectagent.kernel import Call, Do, Effect, Layer, effect, intercept, sleep, starter
from effectagent.kernel.effects import T, Y
from effectagent.kernel.fiber import relayed
from effectagent.services import Approval, Bugs, Model, Steps, Store, Tools
from effectagent.testing.faults import Crashed
from effectagent.testing.models import ScriptedModel
from effectagent.testing.standins import MemoryFiles, doubles
from effectagent.testing.trials import Trial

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
_FAULTS: dict[type, Callable[[], Exception]] = {
    Model: lambda: ModelError("simulated outage", "server"),
    Tools: lambda: ToolError("simulated failure"),
    Steps: lambda: ConnectionError("simulated outage"),
    Store: lambda: StoreError("simulated failed write"),
}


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
        self._rulings: dict[tuple[str, str], Ruling] = {}  # The truth about each step.
        self._midway: set[tuple[str, str]] = set()  # The running steps that cannot be repeated.
        self._dead = ""  # How this life of the process ended.
        self._away = False  # Whether the next pause is a long one.
        self.files = MemoryFiles(files)
        self._base = (
            doubles(model or ScriptedModel(), files=self.files)
            .provide(Approval, SimpleNamespace(ask=self._ask))
            # The worst model makes tools raise all the time. The story says so, and no log need.
            .provide(Bugs, SimpleNamespace(report=lambda *_: None))
            .add(intercept(self._meet, *_FAULTS), *layers)
        )
        self._trial = Trial(self._base, seed, self._new_life, self._decide)
        self.story = self._trial.story

    def run(self, effect: Effect[T, Y], *layers: Layer) -> Result[T, Y | StoreError]:
        """Run any effect to its end, through every pause, fault and crash, and give its `Result`.

        The runs of one world share its sessions, files and clock. `layers` are for this run alone.
        """
        self._trial.world = self._base.add(*layers)
        outcome = self._trial.finish(effect)
        error = outcome.failure() if isinstance(outcome, Failure) else None
        if type(error) is RunError and not self._counts:
            raise AssertionError(f"The run never began, so it shows nothing: {error}")
        return outcome

    def _new_life(self) -> list[Layer]:
        self._dead = ""
        return [intercept(self._unless_dead)]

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
            self._trial.tell("delayed", text="Nobody answers for a year")
            yield from sleep(365 * 24 * 3600)
        if question.approvable:
            return self._rulings.get((question.session, question.key), "once")
        said = self._answer(question)
        return "no" if said == "pause" or said == "late" else said

    def _mishap(self, moment: str, given: Mapping[str, Any]) -> Mishap | None:
        """`given` has the arguments of the service's call."""
        return self._mishaps.get(moment)

    def _meet(self, call: Call, work: Effect[Any, Any]) -> Do[Any, Any]:
        """Let each reply, write, tool and step meet the mishap of its moment."""
        if call.method not in ("complete", "append", "run"):
            return (yield from work)
        given = call.arguments
        name = given["call"].name if "call" in given else MODEL if call.service is Model else STORE
        if call.service is Steps:
            work = self._step(given["context"].view.info.id, given["context"].key, work)
        self._counts[name] += 1
        if not self._dead and (mishap := self._mishap(f"{name} #{self._counts[name]}", given)):
            work = self._suffering(mishap, name, work, _FAULTS[call.service]())
        value = yield from work
        is_turn = call.service is Model and given["request"].purpose == "turn"
        if is_turn and not value.message.calls and value.message.text != DONE:
            self._trial.tell("said", given["request"].source.agent, text=value.message.text)
        return value

    @effect
    def _step(self, session: str, key: str, work: Effect[str, Any]) -> Do[str, Any]:
        self._rulings[place := (session, key)] = "no"  # Nobody can say what half a step has done.
        if key in self._trial.sessions[session].unrepeatable:
            self._midway.add(place)
        try:
            result = yield from work
        except Exception:
            self._rulings[place] = "once"
            raise
        finally:
            self._midway.discard(place)
        self._rulings[place] = Supply(json.loads(result))
        return result

    @effect
    def _suffering(self, mishap: Mishap, name: str, work: Effect[T, Y], fault: Y) -> Do[T, Y]:
        what = {MODEL: "a call of the model", STORE: "a write to the store"}.get(name, name)

        def strike(when: str) -> None:
            if self._midway:  # There would be no true answer to the question about that step.
                return
            if mishap.startswith("crash"):
                self._dead = self._dead or f"{when} {what}"
                raise Crashed(self._dead)
            if mishap.startswith("fail"):
                self._trial.excuses += 1
                self._trial.tell("failed", text=what.replace("a ", "A ", 1))
                raise fault

        if mishap.endswith("late"):
            self._trial.tell("delayed", text=f"The start of {what} is late")
            yield from sleep(0.005 if mishap == "late" else 10)
        if mishap in ("crash before", "fail"):
            strike("just before")
            return (yield from work)
        if mishap[-1].isdigit():
            work = _at_wait(int(mishap[-1]), lambda: strike("in the middle of"), work)
        value = yield from work
        strike("just after")
        if mishap == "hang after":
            self._trial.tell("delayed", text=f"The outcome of {what} is an hour late")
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
