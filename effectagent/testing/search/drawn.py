"""A world that Hypothesis draws as the run goes, and that prints itself when the test fails."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from itertools import product
from typing import Any

from hypothesis import event
from hypothesis.control import cleanup, current_build_context
from hypothesis.reporting import report
from returns.result import Result

from effectagent.domain import Question, Ruling, StoreError, Supply, ToolCall
from effectagent.kernel import Effect, Layer
from effectagent.kernel.effects import T, Y
from effectagent.lazy import importing
from effectagent.testing.models import ScriptedModel
from effectagent.testing.search.dice import ANSWER, CALL_LUCK, REPLY_LUCK, WRITE_LUCK, Dice, among
from effectagent.testing.search.pasting import Test, find_test, scripted
from effectagent.testing.search.worst import WorstModel
from effectagent.testing.world import STORE, Mishap, Said, World

_MOST_MISHAPS = 4  # Of each kind, in one world.
_OF_CALLS: Sequence[Mishap] = (
    *("crash after", "crash after", "crash after", "crash after", "crash after", "late", "late"),
    *("very late", "very late", "hang after", "hang after", "crash before", "crash at wait 1"),
    *("crash at wait 1", "crash at wait 1", "crash at wait 2", "crash at wait 3"),
)
_OF_STEPS: Sequence[Mishap] = (*_OF_CALLS, "fail", "fail", "fail")
_OF_REPLIES: Sequence[Mishap] = ("late", "very late", "fail", "fail", "crash before", "hang after")
_OF_WRITES: Sequence[Mishap] = ("crash before", "crash after", "fail", "fail after")


class DrawnWorld(World):
    def __init__(
        self,
        passed: Mapping[str, Any],  # The arguments that `worlds` hands on to `World`.
        answers: Ruling | Callable[[Question], Ruling] | None,
        allowed: Mapping[str, bool],  # Mishaps, by their first word.
        calls: int,
        values: Mapping[str, Any],
    ) -> None:
        self._passed, self._fixed, self._allowed, self._dice = passed, answers, allowed, Dice()
        order, write_luck = self._dice.roll(2)
        # Late starts vary the order too, and they shrink, which a seed hardly does.
        self._seed = among(order, 0.08, range(20)) if allowed["late"] else None
        self._worst = WorstModel(self._dice, calls, values)
        self._rolls: dict[object, bytes] = {}
        self._met: set[object] = set()
        self._said: list[Said] = []
        self._test: Test = None
        model = passed["model"] or self._worst
        model = deepcopy(model) if type(model) is ScriptedModel else model  # From its first line.
        super().__init__(model, seed=self._seed, files=passed["files"], layers=passed["layers"])
        self._doomed: dict[str, Mishap] = {}
        self._doom_a_write(write_luck, 0.15)
        context = current_build_context()
        cleanup(lambda: report(self._account()) if context.is_final else None)

    def __repr__(self) -> str:
        return "World(...)"

    def run(self, effect: Effect[T, Y], *layers: Layer) -> Result[T, Y | StoreError]:
        self._test = self._test or find_test(self)
        try:
            with _unwatched(), importing():  # Pausing the garbage collector saves a tenth.
                return super().run(effect, *layers)
        finally:
            if self._dice.stopped:  # Whatever the program has made of it.
                raise self._dice.stopped
            for name in self.story.names:
                event(name)

    def _roll_of(self, call: ToolCall, session: str, key: str) -> bytes:
        """What will befall a call. One of a workflow or of a given model has had no roll yet."""
        roll = self._worst.rolls.get(call.id) or self._rolls.get((session, key))
        return roll or self._rolls.setdefault((session, key), self._dice.roll())

    def _answer(self, question: Question) -> Said:
        fixed = self._fixed or self._drawn_answer
        said: Any = fixed(question) if callable(fixed) else fixed
        self._said.append("once" if said is True else said or "no")
        return self._said[-1]

    def _drawn_answer(self, question: Question) -> Said:
        roll = self._roll_of(question.call, question.session, question.key)
        byte, refusing = roll[ANSWER], self._dice.habit("refusing", 0.1, 0.1, 0.4, 0.95)
        if byte % 4 == 3 and question not in self._met:
            self._met.add(question)
            return "late" if byte % 8 == 7 and self._allowed["fail"] else "pause"
        if question.schema is None:
            return among(byte, refusing, ["no"]) or ("always" if byte % 8 == 6 else "once")
        if question.schema.get("type") == "boolean":
            return Supply(not among(byte, refusing, [True]))
        if among(byte, refusing / 4, [True]):
            return "no"
        values = self._worst.values(question.session)
        values.read("prompt", question.call.arguments)
        values.read("prompt", question.message)
        rank = partial(self._dice.rank, roll[::-1][: len(roll) // 2] * 2)
        return Supply(values.whole(question.schema, question.message, rank))

    def _mishap(self, moment: str, given: Mapping[str, Any]) -> Mishap | None:
        if (mishap := self._drawn_mishap(moment, given)) is None:
            return None
        kind = mishap.split()[0]
        alike = sum(each.startswith(kind) for each in self._mishaps.values())
        is_due = self._allowed[kind] and alike < _MOST_MISHAPS
        return self._mishaps.setdefault(moment, mishap) if is_due else None

    def _drawn_mishap(self, moment: str, given: Mapping[str, Any]) -> Mishap | None:
        share = self._dice.habit("stormy", 0.02, 0.02, 0.2, 0.6)
        if moment.startswith(STORE):
            return self._doomed.get(moment)
        if request := given.get("request"):  # It shares the roll of the reply before, if any.
            roll = self._worst.latest.pop(request.source.session, None)
            if roll is None and (self._passed["model"] or not request.messages[1:]):
                roll = self._dice.roll()
            return among(roll[REPLY_LUCK], share / 2, _OF_REPLIES) if roll else None
        call, view = given["call"], given["context"].view
        if (place := (view.info.id, given["context"].key)) in self._met:
            return None
        self._met.add(place)
        roll, spec = self._roll_of(call, *place), view.briefing.by_name.get(call.name)
        self._doom_a_write(roll[WRITE_LUCK], self._dice.habit("lossy", 0, 0, 0.1))
        if view.profile.program:  # Steps are fewer, so each meets more.
            return among(roll[CALL_LUCK], share**0.5, _OF_STEPS)
        if spec and spec.repeatable and not (spec.read_only or spec.delegates):
            return among(roll[CALL_LUCK], share**0.5, [*_OF_CALLS[:1]] * 15 + [*_OF_CALLS])
        return among(roll[CALL_LUCK], share, _OF_CALLS)

    def _doom_a_write(self, byte: int, share: float) -> None:
        """It is one of the next few, so that the calls before it can shrink away."""
        if doom := among(byte, share, [*product(range(1, 7), _OF_WRITES)]):
            self._doomed[f"{STORE} #{self._counts[STORE] + doom[0]}"] = doom[1]

    def _account(self) -> str:
        drawn = {"answers": self._said, "mishaps": self._mishaps, "seed": self._seed}
        test = scripted(self._test, self._worst.written, drawn, self._passed)
        story = self.story or "  Nothing is called."
        return f"The story:\n{story}\n\nAs a test of its own:\n\n{test}\n"


@contextmanager
def _unwatched() -> Iterator[None]:
    """Keep Hypothesis from timing and tracing a run, as if it were the drawing of a value.

    Its deadline would make a test flaky, and its search for suspect lines would name ours.
    """
    times, tracer = current_build_context().data.draw_times, sys.gettrace()
    start = time.perf_counter()
    if type(getattr(tracer, "__self__", None)).__module__.startswith("hypothesis."):
        sys.settrace(None)
    try:
        yield
    finally:
        if tracer is not sys.gettrace():
            sys.settrace(tracer)
        times[key := f"generate:run {start}"] = time.perf_counter() - start
        cleanup(lambda: times.pop(key))  # Nor is a long run a slow strategy.
