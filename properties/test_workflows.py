"""Generated workflows, crashed at every effect, give what a plain run of the same program gives."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from effectagent import Agent, Supply, ToolError, ask_for, run_pure, step, workflow
from effectagent.domain import Paused
from effectagent.kernel import (
    Clock,
    Do,
    Entropy,
    attempt,
    effect,
    ensuring,
    gather,
    intercept,
    race,
    service,
    sleep,
    timeout,
)
from effectagent.services import Sessions, Store
from effectagent.testing import Crashed, FunctionModel, MemoryStore, doubles
from effectagent.testing.faults import Fuse

LEAVES = ["once", "again", "failing", "agent", "question", "sleep", "clock"]
programs = st.recursive(
    st.sampled_from(LEAVES).map(lambda kind: (kind,)),
    lambda inner: st.one_of(
        st.tuples(st.sampled_from(["then", "gather", "limited", "nested"]), inner, inner, inner),
        st.tuples(st.sampled_from(["race", "timeout", "ensuring"]), inner, inner),
        st.tuples(st.sampled_from(["attempt", "expired"]), inner),
    ),
    max_leaves=6,
)
NEVER = 1e7  # No other work takes as long, so each race has one right winner.
agent = Agent()
WORLD = doubles(FunctionModel(lambda request: request.messages[0].text))


class Run:
    """One program, on a store that outlives its processes."""

    def __init__(self, program, durable=True):
        self.store, self.started, self.now, self.durable = MemoryStore(), Counter(), 0, durable
        self.once, self.again = step(self.act, name="once"), step(self.act, repeatable=True)
        self.root = workflow(lambda: attempt(self.do(program, "")).map(repr), name="root")

    def act(self, name: str, fails: bool = False, seconds: float = 1) -> Do[str]:
        self.started[name] += 1
        yield from sleep(seconds * (1 + len(name) % 3))
        if fails:
            raise ToolError("no")
        return name

    @effect
    def do(self, program, at):
        kind, *parts = program
        parts = [self.do(part, f"{at}{n}") for n, part in enumerate(parts)]
        match kind:
            case "once" | "again":
                return (yield from getattr(self, kind)(f"{kind}{at}"))
            case "failing":
                return (yield from self.again(f"failing{at}", True))
            case "agent":
                return (yield from agent.ask(f"agent{at}")).text
            case "question":
                return (yield from ask_for(f"q{at}", str)) if self.durable else f"q{at}"
            case "sleep":
                return (yield from sleep(5))
            case "clock":  # A value that differed on a later run would not fit the step's log.
                now, random = yield from gather(service(Clock).now(), service(Entropy).random())
                return len((yield from self.again(f"clock{at}", False, now % 2 + random)))
            case "then":
                return [(yield from parts[0]), (yield from parts[1]), (yield from parts[2])]
            case "gather" | "limited":
                return (yield from gather(parts, 2 if kind == "limited" else None))
            case "nested":
                return (
                    yield from workflow(lambda: gather(parts), name="inner")()
                    if self.durable
                    else gather(parts)
                )
            case "race":
                loser = attempt(parts[1]).bind(lambda _: sleep(NEVER))
                return (yield from race(parts[0], loser))
            case "timeout":
                return (yield from timeout(gather(parts), NEVER))
            case "expired":
                return (yield from timeout(attempt(parts[0]).bind(lambda _: sleep(NEVER)), 3))
            case "ensuring":
                return (yield from ensuring(parts[0], attempt(parts[1]), NEVER))
        return (yield from attempt(parts[0])).value_or("failed")

    def live(self, work, seed, *layers):
        self.store = self.store.reopened()
        world = WORLD.provide(Store, self.store)
        self.now += 100
        return run_pure(sleep(self.now).bind(lambda _: work), world.add(*layers), seed=seed)

    def finish(self, seed, fuse):
        for life in range(50):
            finished = self.finished()
            try:
                armed = [] if fuse.blown else [intercept(fuse)]
                outcome = self.live(self.root.start("w"), seed + life, *armed)
            except Crashed:
                continue
            finally:
                assert {name: self.started[name] for name in finished} == finished
            if not isinstance(paused := outcome.lash(lambda error: error), Paused):
                return outcome.unwrap()
            for each in paused.questions:
                given = each.arguments.get("name", each.message)
                self.live(self.root.decide(each, Supply(given)), 0).unwrap()
        raise AssertionError("it never ends")

    def finished(self):
        """How often each step with a stored result has started."""
        records = run_pure(self.store.read("w")).value_or([])
        results = [r.entry.result for r in records if hasattr(r.entry, "result")]
        return {name: self.started[name] for name in (each.text.strip('"') for each in results)}


def has_one_failure(program):
    """With two kinds of failure side by side, either may come first."""
    return not ("expired" in str(program) and "failing" in str(program))


@settings(max_examples=settings().max_examples // 16, deadline=None)
@given(programs.filter(has_one_failure), st.integers(0, 1000))
def test_a_crash_at_any_effect_changes_nothing(program, seed):
    plain = Run(program, durable=False)
    expected = plain.live(attempt(plain.do(program, "")).map(repr), seed).unwrap()
    counter = Fuse(0, after=False)
    assert Run(program).finish(seed, counter) == expected
    for at in range(1, counter.calls + 1):
        run = Run(program)
        assert run.finish(seed, Fuse(at, after=bool((at + seed) % 2))) == expected
        assert all(count == 1 for name, count in run.started.items() if name.startswith("once"))
        assert not run.live(service(Sessions).view("w"), 0).unwrap().calls
