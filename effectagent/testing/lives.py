"""One effect, run over as many process lives as it takes, with the promises checked on the way.

After a crash, a pause or a fault, the effect runs again from its top, as in a restarted process. A
workflow takes itself up. An agent's run is found again by its place, and resumed.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, TypeAlias

from attrs import Factory, define, field, frozen
from returns.result import Failure, Result

from effectagent.backends.runtimes.simulation import run_pure
from effectagent.backends.stores.memory import MemoryStore
from effectagent.core.run.openings import Resuming
from effectagent.core.run.questions import answer
from effectagent.core.run.replies import history_problem, result_id
from effectagent.core.session.fold import fold
from effectagent.domain import (
    Answer,
    CompactionError,
    Message,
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
from effectagent.domain.log import Entry, Prompted, Returned
from effectagent.kernel import (
    Do,
    Effect,
    Interpreter,
    Layer,
    around,
    at_top,
    attempt,
    effect,
    from_result,
    provide,
    service,
)
from effectagent.kernel.effects import T, Y
from effectagent.kernel.places import outermost
from effectagent.services import (
    Approval,
    Loop,
    Model,
    Opening,
    Sessions,
    Store,
    ToolContext,
    ToolOutput,
    Tools,
)
from effectagent.testing.faults import CANCELLED, Crashed
from effectagent.testing.story import Story
from effectagent.testing.virtual import Process

Decide: TypeAlias = Callable[[Question], Ruling]

_MOST_PAUSES = 1000


class Broken(AssertionError):
    """A promise does not hold."""

    _is_mistake = True  # So that no tool's error result stands in for it.


def check(condition: object, problem: str) -> None:
    if not condition:
        raise Broken(problem)


@define
class _Run:
    """An agent's run that the effect has made outside any workflow or tool."""

    opened: Sequence[str] = ()  # The ids of the entries that start it.
    outcome: Result[Answer, RunError] | None = None
    retry: bool = False


@frozen
class _Sent:
    """A request as a key. Hashing its messages would make a run quadratic."""

    summary: tuple[str, str, int]
    messages: Sequence[Message] = field(hash=False)


@define
class Trial:
    world: Interpreter
    seed: int | None
    decide: Callable[[Question], Effect[Ruling]] | None = None
    excuses: int = 0  # How many more failures to put down to a fault, and resume after.
    store: MemoryStore = Factory(MemoryStore)
    story: Story = Factory(Story)
    life: int = 0
    elapsed: float = 0
    _sessions: dict[str, str] = Factory(dict)  # This and `_runs` are by place.
    _runs: dict[str, _Run] = Factory(dict)
    _prompts: dict[str, set[str]] = Factory(dict)
    _stored: set[tuple[str, str]] = Factory(set)
    _starts: Counter[object] = Factory(Counter)
    _answers: dict[object, tuple[int, Any]] = Factory(dict)

    def finish(
        self, work: Effect[T, Y], faults: Callable[[], Sequence[Layer]]
    ) -> Result[T, Y | StoreError]:
        """Run `work` to its end. `faults` gives the layers of each life."""
        if not isinstance(work, Effect):
            raise TypeError(f"expected an effect, such as agent.ask(...), not {work!r:.60}")
        self._sessions, self._runs = {}, {}
        while True:
            outcome = self.live(self._answering(work), faults())
            if outcome is None:
                continue
            if not (self.excuses and isinstance(outcome, Failure) and _may_pass(outcome.failure())):
                self.audit()
                return outcome
            self.excuses -= 1
            self._forget(outcome.failure())

    def live(self, work: Effect[T, Y], faults: Sequence[Layer]) -> Result[T, Y] | None:
        """Run `work` in a new process. None says that it crashed."""
        self.store = self.store.reopened()
        seed = None if self.seed is None else self.seed * 100 + self.life
        process = Process(seed, self.life, self.elapsed)
        inner, outer = self._watchers
        watched = Interpreter(inner, *faults, self.world, provide(Store).value(self.store), outer)
        try:
            return process.run(work, watched)
        except Crashed as crash:
            self.story.tell("crashed", text=str(crash))
            return None
        finally:
            self.life, self.elapsed = self.life + 1, process.elapsed

    @cached_property
    def _watchers(self) -> tuple[Layer, Layer]:
        """The layers that stand inside all others, and those that stand outside."""
        return Interpreter(
            self.story.layer(),
            around(Model.complete)(self._watch_model),
            around(Approval.ask)(self._watch_approval),
            around(Tools.run)(self._watch_tools),
            around(Store.append)(self._watch_store),
        ), Interpreter(
            around(Model.complete)(self._watch_task),
            around(Sessions.create)(self._same_session),
            around(Loop.run)(self._same_run),
        )

    @effect
    def _answering(self, work: Effect[T, Y]) -> Do[T, Y | StoreError]:
        for _ in range(_MOST_PAUSES):
            outcome = yield from attempt(outermost(work))
            paused = outcome.failure() if isinstance(outcome, Failure) else None
            if not (self.decide and isinstance(paused, Paused) and paused.questions):
                return (yield from from_result(outcome))
            self._forget(paused)
            self.story.tell("paused")
            for question in paused.questions:
                ruling = yield from self._remembered(("decide", question), self.decide(question))
                yield from answer(question, ruling)
        raise Broken(f"The run has paused {_MOST_PAUSES:,} times, and has not ended")

    def _forget(self, error: Exception) -> None:
        """Have the run that ended in this error go on, when the effect comes to it again."""
        for run in self._runs.values():
            ended = run.outcome.failure() if isinstance(run.outcome, Failure) else None
            if ended is error or (isinstance(ended, Paused) and isinstance(error, Paused)):
                run.outcome, run.retry = None, True

    def _same_session(
        self,
        inner: Sessions,
        session: str | None = None,
        *,
        title: str = "",
        parent: SessionInfo | None = None,
    ) -> Effect[str, StoreError]:
        @effect
        def create(place: str | None) -> Do[str, StoreError]:
            if place is None:
                return (yield from inner.create(session, title=title, parent=parent))
            if place not in self._sessions:
                self._sessions[place] = yield from inner.create(session, title=title, parent=parent)
            return self._sessions[place]

        return at_top(create)

    def _same_run(
        self, inner: Loop, session: str, opening: Opening | None = None
    ) -> Effect[Answer, RunError]:
        @effect
        def go_on(place: str | None) -> Do[Answer, RunError]:
            if place is None or opening is None:
                return (yield from inner.run(session, opening))
            run = self._runs.setdefault(f"{place} {session}", _Run())

            def starting(view: View) -> Mapping[str, Entry]:
                run.opened = list(entries := opening(view))
                return entries

            if run.outcome is None:
                start: Opening | None = starting
                if any((session, id) in self._stored for id in run.opened):
                    view = yield from service(Sessions).view(session)
                    # A failure that was stored stands. Resuming would start the run anew.
                    stands = view.failure and not run.retry
                    start = None if stands else Resuming(getattr(opening, "profile", view.profile))
                run.outcome = yield from attempt(inner.run(session, start))
            return (yield from from_result(run.outcome))

        return at_top(go_on)

    def _watch_task(self, inner: Model, request: ModelRequest) -> Effect[Reply, ModelError]:
        prompts = self._prompts.get(request.source.session)
        if prompts and request.purpose == "turn":
            kept = any(message.text in prompts for message in request.messages)
            check(kept, "A request has lost the user's task")
        return inner.complete(request)

    def _watch_model(self, inner: Model, request: ModelRequest) -> Do[Reply, ModelError]:
        problem = history_problem(messages := request.messages)
        check(not problem, f"A request is invalid: {problem}")
        key = _Sent((request.source.session, request.system, len(messages)), messages)
        return self._remembered(key, inner.complete(request))

    def _watch_approval(self, inner: Approval, question: Question) -> Do[Ruling | Literal["pause"]]:
        return self._remembered(question, inner.ask(question))

    def _remembered(self, key: object, asking: Effect[T, Y]) -> Do[T, Y]:
        """An answer that died with its process is given again, or a script would get ahead."""
        life, outcome = self._answers.get(key, (self.life, None))
        if life == self.life:
            outcome = yield from attempt(asking)
        self._answers[key] = self.life, outcome
        value: T = yield from from_result(outcome)
        return value

    def _watch_tools(
        self, inner: Tools, call: ToolCall, context: ToolContext
    ) -> Effect[ToolOutput, ToolError | RunError]:
        name, place = call.name, (context.view.info.id, result_id(context.key))
        # A call that paused to ask for a value runs again for each one that it is given.
        answers = (a for c in context.view.calls if c.key == context.key for a in c.answers)
        turn = place, sum(each.question.schema is not None for each in answers)
        self._starts[turn] += 1
        check(place not in self._stored, f"{name} ran again after it had finished, at {place}")
        once = self._starts[turn] == 1 or context.view.briefing.by_name[name].repeatable
        check(once, f"{name} is not safe to repeat, but ran twice, at {place}")
        return inner.run(call, context)

    def _watch_store(
        self, inner: Store, session: str, records: Sequence[Record], after: int, claim: str | None
    ) -> Do[list[Record], StoreError]:
        stored = yield from inner.append(session, records, after, claim)
        for record in records:
            self._stored.add((session, record.id))
            if isinstance(record.entry, Prompted):
                self._prompts.setdefault(session, set()).add(record.entry.message.text)
        return stored

    def audit(self) -> None:
        """The logs hold all that was written, and loading one gives what folding it gives."""
        run_pure(self._audit(), self.world.add(provide(Store).value(self.store))).unwrap()

    @effect
    def _audit(self) -> Do[None, StoreError]:
        found = set()
        for root in (yield from self.store.sessions()):
            for info in (yield from self.store.sessions(root.id)):
                records = yield from self.store.read(info.id)
                found |= {(info.id, record.id) for record in records}
                view = yield from service(Sessions).view(info.id)
                check(view == fold(View(info), records), f"{info.id} loads as another state")
                ends = (r.entry for r in records if isinstance(r.entry, Returned))
                # A workflow's step that failed is tried again.
                keys = Counter(
                    e.key for e in ends if not (view.profile.program and e.result.is_error)
                )
                check(max(keys.values(), default=1) == 1, f"A call of {info.id} has two results")
        check(self._stored <= found, f"Stored entries are lost: {sorted(self._stored - found)}")


def _may_pass(error: Exception) -> bool:
    """Whether a fault can be what ended the run."""
    transient = isinstance(error, ModelError) and error.transient
    ours = error == CANCELLED or "simulated" in str(error)
    return transient or ours or isinstance(error, StoreError | CompactionError)
