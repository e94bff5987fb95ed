"""Running an effect through faults and crashes, and checking that nothing is lost."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from random import Random
from typing import TYPE_CHECKING, Any, TypeAlias

from attrs import frozen
from returns.result import Failure, Result

from effectagent import Agent
from effectagent.backends.runtimes.simulation import run_pure
from effectagent.domain import StoreError
from effectagent.kernel import Effect, Interpreter, Layer, effect, intercept
from effectagent.testing import lives
from effectagent.testing.faults import Fuse
from effectagent.testing.lives import Decide, Trial
from effectagent.testing.story import Story

if TYPE_CHECKING:
    from effectagent.testing.rewinds import RoundTrip

Work: TypeAlias = Effect[Any, Any] | Callable[[], Effect[Any, Any]] | Agent
Fresh: TypeAlias = Callable[[], Interpreter]

_FAULTY_LIVES = 4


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
    plan = _Plan(*_work_and_world(work, prompt, world, deps, output), rewind, decide, check)
    calls = plan.calls(0, faults) if crashes else 0
    outcomes = []
    for seed in seeds:
        random = Random(seed)
        fuses = [Fuse(random.randint(1, calls), random.random() < 0.5) for _ in range(2) if calls]
        outcomes.append(plan.run(seed, faults, fuses, f"Reproduce it with seeds=[{seed}]."))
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
    plan = _Plan(*_work_and_world(work, prompt, world, deps, output), rewind, decide, check)
    hint = f"It crashed {{}} call {{}}: reproduce it with seed={seed}."
    return [
        plan.run(seed, (), [Fuse(at, when == "after")], hint.format(when, at))
        for at in range(1, max(plan.calls(seed, ()), 1) + 1)
        for when in ("before", "after")
    ]


def _work_and_world(
    work: Work, prompt: str | Fresh, world: Fresh | None, deps: object, output: Any
) -> tuple[Callable[[], Effect[Any, Any]], Fresh]:
    if isinstance(work, Agent) and isinstance(prompt, str):
        work, prompt = work.ask(prompt, session="trial", deps=deps, output=output), ""
    elif deps is not None or output is not None:
        raise TypeError("give deps= and output= to the effect itself, as in agent.ask(...)")
    fresh = prompt or world
    if isinstance(work, Agent) or not callable(fresh):
        raise TypeError("give an effect, and then a function that makes an interpreter for it")
    return (work if callable(work) else lambda: work), fresh


@frozen
class _Plan:
    work: Callable[[], Effect[Any, Any]]
    world: Fresh
    rewind: bool
    decide: Decide | None
    check: Callable[[Story], object] | None

    def calls(self, seed: int, faults: Sequence[Layer]) -> int:
        """How many service calls the first life makes, with those of its rewind."""
        counter = Fuse(0, after=False)
        self.run(seed, faults, [counter], f"It fails with no crash at all, with seeds=[{seed}].")
        return counter.calls

    def run(
        self, seed: int, faults: Sequence[Layer], fuses: list[Fuse], hint: str
    ) -> Result[Any, Any]:
        world, trip = self.world(), None
        if self.rewind:  # It loads the coding agent's undo.
            from effectagent.testing.rewinds import RoundTrip

            world = world.add((trip := RoundTrip(world)).layer)
        decide = None if self.decide is None else effect(self.decide)
        trial = Trial(world, seed, decide, excuses=_FAULTY_LIVES if faults else 0)

        def layers() -> list[Layer]:
            armed = [intercept(fuse) for fuse in fuses if not fuse.blown]
            return [*armed[:1], *(faults if trial.life < _FAULTY_LIVES else ())]

        try:
            outcome = trial.finish(self.work(), layers)
            if trip:
                _travel(trial, trip, layers)
            if self.check:
                self.check(trial.story)
        except lives.Broken as broken:
            raise AssertionError(f"{broken}. {hint}\n{trial.story}") from None
        except Exception as bug:
            bug.add_note(f"{trial.story}\n{hint}".strip())
            raise
        return outcome


def _travel(trial: Trial, trip: RoundTrip, layers: Callable[[], Sequence[Layer]]) -> None:
    """Rewind the first session, and redo it."""
    session = run_pure(trial.store.sessions()).unwrap()[0].id
    while True:
        work = trip.next(Agent(), session, run_pure(trial.store.read(session)).unwrap())
        if work is None or isinstance(work, str):
            lives.check(work is None, str(work))
            return trial.audit()
        faulty = trial.life < _FAULTY_LIVES
        if isinstance(moved := trial.live(work, layers()), Failure):
            injected = faulty and isinstance(moved.failure(), StoreError)
            lives.check(injected, f"A rewind or a redo failed: {moved.failure()}")
