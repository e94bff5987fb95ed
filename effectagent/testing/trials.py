"""One effect, run over as many lives of a process as it takes, and checked on the way.

After a crash, a pause or a fault, the effect runs again from its top, as in a restarted process. A
workflow takes itself up. An agent's run is found again by its place, and resumed.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from random import Random
from typing import Any, TypeAlias

from attrs import define
from returns.result import Failure, Result

from effectagent import Agent, Reader, around, run_pure
from effectagent.backends.stores.memory import MemoryStore
from effectagent.core.run.openings import Resuming
from effectagent.core.run.questions import answer
from effectagent.core.run.replies import history_problem
from effectagent.domain import ModelRequest, Paused, Question, Ruling, View
from effectagent.domain.errors import CompactionError, ModelError, StoreError
from effectagent.domain.log import Entry, Returned
from effectagent.kernel import Call, Do, Effect, Interpreter, Layer, effect, intercept, service
from effectagent.kernel.combinators import attempt, from_result
from effectagent.kernel.effects import T, Y
from effectagent.kernel.places import at_top, outermost
from effectagent.services import Approval, Loop, Model, Opening, Sessions, Steps, Store, Tools
from effectagent.testing.faults import CANCELLED, Crashed, Fuse
from effectagent.testing.story import Broken, Story, Witness, check
from effectagent.testing.virtual import Process

Work: TypeAlias = Effect[Any, Any] | Callable[[], Effect[Any, Any]] | Agent
Fresh: TypeAlias = Callable[[], Interpreter]
Decide: TypeAlias = Callable[[Question], Ruling]

FAULTY_LIVES = 4  # After these, a simulation's faults stop, so that it ends.
_MOST_PAUSES = 1000


@define
class _Run:
    """An agent's run that the effect has made outside any workflow or tool."""

    opened: Sequence[str] = ()  # The ids of the entries that start it.
    outcome: Result[Any, Any] | None = None
    retry: bool = False


class Trial(Witness):
    """`faults` gives the layers of each life, and `decide` the answers after a pause."""

    def __init__(
        self,
        world: Interpreter,
        seed: int | None,
        faults: Callable[[], Sequence[Layer]],
        decide: Callable[[Question], Effect[Ruling]] | None,
    ) -> None:
        super().__init__()
        self.world, self._seed, self._faults, self._decide = world, seed, faults, decide
        self.store, self.life, self._elapsed = MemoryStore(), 0, 0.0
        self.excuses = 0  # How many more failures to put down to a fault, and resume after.
        self._answers: dict[object, tuple[int, object, Any]] = {}
        self._outside = (
            around(Model.complete)(self._with_task),
            around(Sessions.create)(self._same_session),
            around(Loop.run)(self._same_run),
        )

    def finish(self, work: Effect[T, Y]) -> Result[T, Y | StoreError]:
        if not isinstance(work, Effect):
            raise TypeError(f"expected an effect, such as agent.ask(...), not {work!r:.60}")
        self._made: dict[str | None, str] = {}  # These sessions and runs are by their place.
        self._runs: dict[str, _Run] = defaultdict(_Run)
        while True:
            if (outcome := self.live(self._answering(work))) is None:
                continue
            if not (self.excuses and isinstance(outcome, Failure) and _may_pass(outcome.failure())):
                self.audit()
                return outcome
            self.excuses -= 1
            self._forget(outcome.failure())

    def live(self, work: Effect[T, Y]) -> Result[T, Y] | None:
        """Run `work` in a new process. None says that it crashed."""
        self.store = self.store.reopened()
        seed = None if self._seed is None else self._seed * 100 + self.life
        process = Process(seed, self.life, self._elapsed)
        watched = Interpreter(
            intercept(self, Tools, Steps, Store),
            intercept(self._asking, Model, Approval),
            *self._faults(),
            self.world.provide(Store, self.store),
            *self._outside,
        )
        try:
            return process.run(work, watched)
        except Crashed as crash:
            self.tell("crashed", text=str(crash))
            return None
        finally:
            self.life, self._elapsed = self.life + 1, process.elapsed

    @effect
    def _answering(self, work: Effect[T, Y]) -> Do[T, Y | StoreError]:
        for _ in range(_MOST_PAUSES):
            outcome = yield from attempt(outermost(work))
            paused = outcome.failure() if isinstance(outcome, Failure) else None
            if not (self._decide and isinstance(paused, Paused) and paused.questions):
                return (yield from from_result(outcome))
            self._forget(paused)
            self.tell("paused")
            for question in paused.questions:
                ruling = yield from self._remembered(("decide", question), self._decide(question))
                yield from answer(question, ruling)
        raise Broken(f"The run has paused {_MOST_PAUSES:,} times, and has not ended")

    def _forget(self, error: Exception) -> None:
        """Have the run that ended in this error go on, when the effect comes to it again."""
        for run in self._runs.values():
            ended = run.outcome.failure() if isinstance(run.outcome, Failure) else None
            if ended is error or (isinstance(ended, Paused) and isinstance(error, Paused)):
                run.outcome, run.retry = None, True

    def _same_session(self, inner: Sessions, *args: Any, **kwargs: Any) -> Effect[str, StoreError]:
        @effect
        def create(place: str | None) -> Do[str, StoreError]:
            if place not in self._made or place is None:
                self._made[place] = yield from inner.create(*args, **kwargs)
            return self._made[place]

        return at_top(create)

    def _same_run(self, inner: Loop, session: str, opening: Opening | None = None) -> Effect[Any]:
        @effect
        def go_on(place: str | None) -> Do[Any, Any]:
            if place is None or opening is None:
                return (yield from inner.run(session, opening))
            run = self._runs[f"{place} {session}"]

            def starting(view: View) -> Mapping[str, Entry]:
                run.opened = list(entries := opening(view))
                return entries

            if run.outcome is None:
                start: Opening | None = starting
                if self.sessions[session].stored.intersection(run.opened):
                    view = yield from service(Sessions).view(session)
                    # A failure that was stored stands. Resuming would start the run anew.
                    stands = view.failure and not run.retry
                    start = None if stands else Resuming(getattr(opening, "profile", view.profile))
                run.outcome = yield from attempt(inner.run(session, start))
            return (yield from from_result(run.outcome))

        return at_top(go_on)

    def _with_task(self, inner: Model, request: ModelRequest) -> Effect[Any, ModelError]:
        prompts = self.sessions[request.source.session].prompts
        if prompts and request.purpose == "turn":
            kept = any(message.text in prompts for message in request.messages)
            check(kept, "A request has lost the user's task")
        return inner.complete(request)

    def _asking(self, call: Call, proceed: Effect[Any, Any]) -> Effect[Any, Any] | Do[Any, Any]:
        if call.method == "ask":
            return self._remembered(call.arguments["question"], proceed)
        if call.method != "complete":
            return proceed
        problem = history_problem(messages := (request := call.arguments["request"]).messages)
        check(not problem, f"A request is invalid: {problem}")
        # Hashing the messages would make a run quadratic.
        key = request.source.session, request.system, len(messages)
        return self._remembered(key, proceed, messages)

    def _remembered(self, key: object, asking: Effect[T, Y], details: object = None) -> Do[T, Y]:
        """An answer that died with its process is given again, or a script would get ahead."""
        life, earlier, outcome = self._answers.get(key, (self.life, None, None))
        if life == self.life or earlier != details:
            outcome = yield from attempt(asking)
        self._answers[key] = self.life, details, outcome
        value: T = yield from from_result(outcome)
        return value

    def audit(self) -> None:
        """The logs hold all that was written, and loading one gives what folding it gives."""
        run_pure(self._audit(), self.world.provide(Store, self.store)).unwrap()

    @effect
    def _audit(self) -> Do[None, StoreError]:
        for session, seen in self.sessions.items():
            if not seen.root:  # Nothing has made it.
                continue
            info = yield from self.store.find(session)
            records = yield from self.store.read(session)
            lost = seen.stored - {record.id for record in records}
            check(not lost, f"Stored entries of {session} are lost: {sorted(lost)}")
            view = yield from service(Sessions).view(session)
            check(view == (yield from Reader(info).skip()), f"{session} loads as another state")
            ends = (r.entry for r in records if isinstance(r.entry, Returned))
            # A workflow's step that failed is tried again.
            keys = Counter(e.key for e in ends if not (view.profile.program and e.result.is_error))
            check(max(keys.values(), default=1) == 1, f"A call of {session} has two results")


def _may_pass(error: Exception) -> bool:
    """Whether a fault can be what ended the run."""
    transient = isinstance(error, ModelError) and error.transient
    ours = error == CANCELLED or "simulated" in str(error)
    return transient or ours or isinstance(error, StoreError | CompactionError)


def simulate(
    work: Work,
    prompt: str | Fresh = "",
    world: Fresh | None = None,
    *,
    seeds: Iterable[int] = range(20),
    faults: Sequence[Layer] = (),
    crashes: bool = False,
    rewind: bool = False,
    deps: object = None,
    output: Any = None,
    decide: Decide | None = None,
    check: Callable[[Story], object] | None = None,
) -> list[Result[Any, Any]]:
    """Run once for each seed, resuming after every fault, and give each run's `Result`.

    Write `simulate(effect, world)`, or `simulate(agent, prompt, world)` for one prompt.

    Args:
        work: Any effect, or a function that makes one for each run.
        world: Makes a fresh interpreter of doubles. Its store is replaced.
        seeds: Each picks an order of concurrent work, and where the faults strike.
        crashes: Also kill the process at random calls.
        rewind: Take checkpoints, and when the run has ended, rewind it and redo it. The
            conversation and the `MemoryFiles` must come back exactly, each time.
        deps: Given to `agent.ask`, as is `output`.
        decide: Answers the questions of a run that has paused, which is then resumed.
        check: Called after each run with its `Story`, to assert on what happened.
    """
    run = _plan(work, prompt, world, rewind, decide, check, deps=deps, output=output)
    outcomes, calls = [], _calls(run, 0, faults) if crashes else 0
    for seed in seeds:
        random = Random(seed)
        fuses = [Fuse(random.randint(1, calls), random.random() < 0.5) for _ in range(2) if calls]
        outcomes.append(run(seed, faults, fuses, f"Reproduce it with seeds=[{seed}]."))
    if not outcomes:
        raise ValueError("simulate was given no seeds, so it would check nothing")
    return outcomes


def crash_everywhere(
    work: Work,
    prompt: str | Fresh = "",
    world: Fresh | None = None,
    *,
    seed: int = 0,
    rewind: bool = False,
    deps: object = None,
    output: Any = None,
    decide: Decide | None = None,
    check: Callable[[Story], object] | None = None,
) -> list[Result[Any, Any]]:
    """Crash before and after each service call of a run in turn, resume, and give each `Result`.

    It takes its arguments as `simulate` does. With `rewind`, a rewind and a redo are crashed too.
    """
    run = _plan(work, prompt, world, rewind, decide, check, deps=deps, output=output)
    hint = f"It crashed {{}} call {{}}: reproduce it with seed={seed}."
    return [
        run(seed, (), [Fuse(at, when == "after")], hint.format(when, at))
        for at in range(1, max(_calls(run, seed, ()), 1) + 1)
        for when in ("before", "after")
    ]


def _calls(run: Callable[..., object], seed: int, faults: Sequence[Layer]) -> int:
    """How many service calls the first life makes, with those of its rewind."""
    counter = Fuse(0, after=False)
    run(seed, faults, [counter], f"It fails with no crash at all, with seeds=[{seed}].")
    return counter.calls


def _plan(
    work: Work,
    prompt: str | Fresh,
    world: Fresh | None,
    rewind: bool,
    decide: Decide | None,
    check: Callable[[Story], object] | None,
    **given: Any,
) -> Callable[[int, Sequence[Layer], Sequence[Fuse], str], Result[Any, Any]]:
    """Give a function that makes one run, from its seed, faults, crashes and failure's hint."""
    if isinstance(work, Agent) and isinstance(prompt, str):
        work, prompt = work.ask(prompt, session="trial", **given), ""
    elif any(each is not None for each in given.values()):
        raise TypeError("give deps= and output= to the effect itself, as in agent.ask(...)")
    if isinstance(work, Agent) or not callable(fresh := prompt or world):
        raise TypeError("give an effect, and then a function that makes an interpreter for it")
    finish: Any = Trial.finish
    if rewind:  # It loads the coding agent's undo.
        from effectagent.testing.rewinds import with_round_trip as finish

    def run(seed: int, faults: Sequence[Layer], fuses: Sequence[Fuse], hint: str) -> Any:
        def layers() -> list[Layer]:
            armed = [intercept(fuse) for fuse in fuses if not fuse.blown]
            return [*armed[:1], *(faults if trial.life < FAULTY_LIVES else ())]

        trial = Trial(fresh(), seed, layers, decide and effect(decide))
        trial.excuses = FAULTY_LIVES if faults else 0
        try:
            outcome = finish(trial, work() if callable(work) else work)
            if check:
                check(trial.story)
        except Broken as broken:
            raise AssertionError(f"{broken}. {hint}\n{trial.story}") from None
        except Exception as bug:
            bug.add_note(f"{trial.story}\n{hint}".strip())
            raise
        return outcome

    return run
