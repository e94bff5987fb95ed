"""Running an agent through faults and crashes, and checking that nothing is lost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from random import Random
from typing import Any, Literal, TypeAlias

from attrs import Factory, define
from returns.result import Failure, Result

from effectagent.backends.runtimes.simulation import run_pure
from effectagent.backends.stores.memory import MemoryStore
from effectagent.core.run.replies import result_id
from effectagent.core.run.validity import history_problem
from effectagent.core.session.fold import fold
from effectagent.domain import (
    Answer,
    CompactionError,
    ModelError,
    ModelRequest,
    Paused,
    Question,
    Record,
    Reply,
    Ruling,
    RunError,
    SessionInfo,
    StoreError,
    ToolCall,
    ToolError,
    View,
)
from effectagent.domain.log import Prompted, Returned
from effectagent.facade.agent import Agent
from effectagent.kernel import (
    Do,
    Effect,
    Interpreter,
    Layer,
    around,
    attempt,
    effect,
    fail,
    from_result,
    intercept,
    provide,
    service,
)
from effectagent.kernel.effects import T, Y
from effectagent.services import Approval, Model, Sessions, Store, ToolContext, ToolOutput, Tools
from effectagent.testing.faults import CANCELLED, Crashed, Fuse
from effectagent.testing.rewinds import RoundTrip

Outcome: TypeAlias = Result[Answer, RunError]
World: TypeAlias = Callable[[], Interpreter]
Decide: TypeAlias = Callable[[Question], Ruling]

_SESSION = "trial"
_FAULTY_LIVES = 4


def simulate(
    agent: Agent,
    prompt: str,
    world: World,
    *,
    seeds: Iterable[int] = range(20),
    faults: Sequence[Layer] = (),
    crashes: bool = False,
    rewind: bool = False,
    deps: object = None,
    output: Any = None,
    decide: Decide | None = None,
) -> list[Outcome]:
    """Run once for each seed, resuming after every fault, and check the invariants.

    Args:
        world: Makes a fresh interpreter of doubles. Its store is replaced.
        seeds: Each picks an order of concurrent work, and where the faults strike.
        crashes: Also kill the process at random calls.
        rewind: Take checkpoints, and when the run has ended, rewind it and redo it. The
            conversation and the `MemoryFiles` must come back exactly, each time.
        deps: Given to each run, as is `output`.
        decide: Answers the questions of a run that has paused, which is then resumed.
    """
    trial = partial(_Trial, agent, prompt, rewind=rewind, deps=deps, output=output, decide=decide)
    calls = trial(world(), 0).calls(faults) if crashes else 0
    outcomes = []
    for seed in seeds:
        random = Random(seed)
        fuses = [Fuse(random.randint(1, calls), random.random() < 0.5) for _ in range(2 * crashes)]
        hint = f"Reproduce it with seeds=[{seed}]."
        outcomes.append(trial(world(), seed).run(faults, fuses, hint))
    return outcomes


def crash_everywhere(
    agent: Agent,
    prompt: str,
    world: World,
    *,
    seed: int = 0,
    rewind: bool = False,
    deps: object = None,
    output: Any = None,
    decide: Decide | None = None,
) -> list[Outcome]:
    """Crash before and after each service call of a run in turn, resume, and check each.

    With `rewind`, the calls of a rewind and a redo follow, as in `simulate`. `deps`, `output`
    and `decide` are as there too.
    """
    trial = partial(_Trial, agent, prompt, rewind=rewind, deps=deps, output=output, decide=decide)
    return [
        trial(world(), seed).run(
            (),
            [Fuse(at, when == "after")],
            f"It crashed {when} call {at}: reproduce it with seed={seed}.",
        )
        for at in range(1, trial(world(), seed).calls(()) + 1)
        for when in ("before", "after")
    ]


def _check(condition: object, problem: str) -> None:
    if not condition:
        raise _Broken(problem)


class _Broken(BaseException):
    """An invariant does not hold. Nothing may turn this into a tool's error result."""

    _is_mistake = True


@define
class _Trial:
    """One session, over as many process lives as it takes."""

    agent: Agent
    prompt: str
    world: Interpreter
    seed: int
    rewind: bool
    deps: object
    output: Any
    decide: Decide | None
    store: MemoryStore = Factory(MemoryStore)
    stored: set[tuple[str, str]] = Factory(set)
    starts: Counter[object] = Factory(Counter)
    answers: dict[object, tuple[int, Any]] = Factory(dict)
    life: int = 0

    def calls(self, faults: Sequence[Layer]) -> int:
        """How many service calls the first life makes."""
        counter = Fuse(0, after=False)
        self.run(faults, [counter], f"It fails with no crash at all, with seeds=[{self.seed}].")
        return counter.calls

    def run(self, faults: Sequence[Layer], fuses: Sequence[Fuse], hint: str) -> Outcome:
        trip = RoundTrip(self.world) if self.rewind else None
        self.world = self.world.add(trip.layer) if trip else self.world
        outcome = None
        try:
            while True:
                faulty = self.life < _FAULTY_LIVES
                layers = [intercept(fuse) for fuse in fuses[self.life : self.life + 1]]
                layers += faults if faulty else ()
                self.store = self.store.reopened()
                if outcome is None:
                    outcome = self._live(*layers)
                    if outcome is not None and faults and faulty and _injected(outcome):
                        outcome = None
                over = outcome is not None and (not trip or self._travel(trip, layers))
                self._audit()
                if over and outcome is not None:
                    return outcome
                self.life += 1
        except _Broken as broken:
            raise AssertionError(f"{broken}. {hint}") from None
        except Exception as bug:
            bug.__notes__ = [hint]
            raise

    def _travel(self, trip: RoundTrip, faults: Sequence[Layer]) -> bool:
        """Go on with the rewind and the redo. False if this life ends before they do."""
        while True:
            self.store = self.store.reopened()  # A fault may have kept a claim from its release.
            records = run_pure(self.store.read(_SESSION)).unwrap()
            work = trip.next(self.agent, _SESSION, records)
            if work is None or isinstance(work, str):
                _check(work is None, str(work))
                return True
            try:
                moved = run_pure(work, self._watched(faults), seed=self.seed * 100 + self.life)
            except Crashed:
                return False
            if isinstance(moved, Failure):
                injected = faults and isinstance(moved.failure(), StoreError)
                _check(injected, f"A rewind or a redo failed: {moved.failure()}")
                return False

    def _live(self, *faults: Layer) -> Outcome | None:
        records = run_pure(self.store.read(_SESSION)).value_or([])
        begun = any(isinstance(record.entry, Prompted) for record in records)
        work: Effect[Answer, RunError]
        if begun:
            work = self._resuming()
        else:
            work = self.agent.ask(self.prompt, session=_SESSION, deps=self.deps, output=self.output)
        work = work.lash(self._deciding) if self.decide else work
        try:
            return run_pure(work, self._watched(faults), seed=self.seed * 100 + self.life)
        except Crashed:
            # A failure that was stored stands. Resuming would start the run anew.
            records = run_pure(self.store.read(_SESSION)).value_or([])
            failure = fold(View(SessionInfo(_SESSION, _SESSION)), records).failure
            return None if failure is None else Failure(failure)

    def _resuming(self) -> Effect[Answer, RunError]:
        return self.agent.resume(_SESSION, deps=self.deps, output=self.output)

    @effect
    def _deciding(self, error: RunError) -> Do[Answer, RunError]:
        if not (self.decide and isinstance(error, Paused) and error.questions):
            return (yield from fail(error))
        for question in error.questions:
            ruling = yield from self._remembered(
                ("decide", question), effect(self.decide)(question)
            )
            yield from self.agent.decide(question, ruling)
        return (yield from self._resuming().lash(self._deciding))

    def _watched(self, faults: Sequence[Layer]) -> Interpreter:
        return Interpreter(
            around(Model.complete)(self._watch_model),
            around(Approval.ask)(self._watch_approval),
            around(Tools.run)(self._watch_tools),
            around(Store.append)(self._watch_store),
            *faults,
            self.world,
            provide(Store).value(self.store),
        )

    def _watch_model(self, inner: Model, request: ModelRequest) -> Do[Reply, ModelError]:
        problem = history_problem(request.messages)
        _check(not problem, f"A request is invalid: {problem}")
        if request.purpose == "turn" and not request.source.depth:
            texts = (message.text for message in request.messages)
            _check(self.prompt in texts, "A request has lost the user's task")
        key = request.source.session, request.system, tuple(request.messages)
        return (yield from self._remembered(key, inner.complete(request)))

    def _watch_approval(self, inner: Approval, question: Question) -> Do[Ruling | Literal["pause"]]:
        return self._remembered(question, inner.ask(question))

    def _remembered(self, key: object, asking: Effect[T, Y]) -> Do[T, Y]:
        """An answer that died with its process is given again, or a script would get ahead."""
        life, outcome = self.answers.get(key, (self.life, None))
        if life == self.life:
            outcome = yield from attempt(asking)
        self.answers[key] = self.life, outcome
        value: T = yield from from_result(outcome)
        return value

    def _watch_tools(
        self, inner: Tools, call: ToolCall, context: ToolContext
    ) -> Effect[ToolOutput, ToolError | RunError]:
        name, place = call.name, (context.view.info.id, result_id(context.key))
        # A call that paused to ask for a value runs again for each one that it is given.
        answers = (a for c in context.view.calls if c.key == context.key for a in c.answers)
        turn = place, sum(each.question.schema is not None for each in answers)
        self.starts[turn] += 1
        _check(place not in self.stored, f"{name} ran again after it had finished, at {place}")
        once = self.starts[turn] == 1 or context.view.briefing.by_name[name].repeatable
        _check(once, f"{name} is not safe to repeat, but ran twice, at {place}")
        return inner.run(call, context)

    def _watch_store(
        self, inner: Store, session: str, records: Sequence[Record], after: int, claim: str | None
    ) -> Do[list[Record], StoreError]:
        stored = yield from inner.append(session, records, after, claim)
        self.stored |= {(session, record.id) for record in records}
        return stored

    def _audit(self) -> None:
        """The logs hold all that was written, and loading one gives what folding it gives."""
        found = set()
        loader = self.world.add(provide(Store).value(self.store))
        for info in run_pure(self.store.sessions(_SESSION)).unwrap():
            records = run_pure(self.store.read(info.id)).unwrap()
            found |= {(info.id, record.id) for record in records}
            view = run_pure(service(Sessions).view(info.id), loader).unwrap()
            _check(view == fold(View(info), records), f"{info.id} loads as another state")
            keys = Counter(r.entry.key for r in records if isinstance(r.entry, Returned))
            _check(max(keys.values(), default=1) == 1, f"A call of {info.id} has two results")
        _check(self.stored <= found, f"Stored entries are lost: {sorted(self.stored - found)}")


def _injected(outcome: Outcome) -> bool:
    """Whether a fault can be what ended the run."""
    error = outcome.failure() if isinstance(outcome, Failure) else None
    transient = isinstance(error, ModelError) and error.transient
    return transient or error == CANCELLED or isinstance(error, StoreError | CompactionError)
