"""One run of a workflow, from its top until it ends or can only wait.

The program gets outcomes one at a time, in the order of the log. New work starts only when the log
has nothing more to give, so by then the program must have reached every place that the log holds.
"""

import itertools
import math
from collections import deque
from heapq import heappop, heappush
from typing import Any, Protocol

from effectagent import kernel
from effectagent.domain import Paused, Question, RunError, SessionBusy, StoreError, View
from effectagent.domain.log import Accepted, Ended, Entry
from effectagent.features.workflows import journal
from effectagent.features.workflows.journal import Journal, Slot, StepFailed, Work, WorkflowChanged
from effectagent.features.workflows.steps import RAISED_BY, Scope
from effectagent.features.workflows.strands import Slots, Strand, Strands
from effectagent.kernel import Clock, Do, Effect, Scheduler, effect, service, starter
from effectagent.rules import seen_by
from effectagent.services import Bugs, Sessions, ToolContext

MAX_SLEEP_BESIDE_QUESTION = 60
_SHORT_SECONDS = 1  # No alarm is worth setting for less.
_CANCELLED = RunError("Cancelled: the workflow went on without it.")


class Alarms(Protocol):
    """Provided where something else can wake a run, so that no process need wait for it."""

    def set(self, when: float) -> None:
        """Have the run resumed at this time."""

    def is_leaving(self) -> bool:
        """Whether this process is stopping, so that new work is better left to the next."""


_clock, _scheduler = service(Clock), service(Scheduler)


class Run:
    def __init__(self, view: View) -> None:
        self._journal, self._slots = Journal(view), Slots()
        self._strands = Strands(self._asked, self._dropped)
        # From its slot, work moves to a later one of these.
        self._running: dict[Work, Any] = {}
        self._timers: dict[Work, None] = {}  # Those among the running.
        self._done: deque[tuple[Work, str | BaseException]] = deque()
        self._paused: dict[Work, tuple[Question, ...]] = {}
        self._ripe: list[tuple[float, int, Work]] = []  # Answers and timers from between two runs.
        self._stored: list[tuple[int, int, Work]] = []
        self._needless: list[Work] = []
        self._order = itertools.count()
        self._bell: Any = None

    @effect
    def carry_out(self, program: Effect[str, Any]) -> Do[Paused | None, Any]:
        """Run `program`, and store how it ends. A run that can only wait gives what for."""
        yield from self._journal.load()
        self._began = yield from _clock.now()
        self._alarms = yield from kernel.provided(Alarms)
        try:
            return (yield from kernel.ensuring(self._drive(program), self._stop()))
        except WorkflowChanged as changed:
            if self._journal.view.failure is None:
                yield from self._journal.write(_ending(changed, []))
            raise
        finally:
            self._strands.abandon()

    @effect
    def _drive(self, program: Effect[str, Any]) -> Do[Paused | None, Any]:
        self._strands.wake(Strand((yield from starter())(Scope(self._strands).around(program))))
        heard, last = itertools.count(1), None
        while (end := self._strands.end) is None:
            if not self._stored:
                if paused := (yield from self._move()):
                    return paused
            elif (work := heappop(self._stored)[2]).is_wanted:
                self._strands.wake((last := work).strand)
                if next(heard) % 1000 == 0:  # Let other sessions in, during a long replay.
                    yield from _scheduler.checkpoint()
        yield from self._stop()
        if not isinstance(end, StopIteration):
            raise (yield from self._fail(end, last))
        self._check_claimed()
        yield from self._journal.write([*self._forgotten(), Accepted(end.value)])
        return None

    def _move(self) -> Do[Paused | None, Any]:
        """Do the next thing that the log cannot answer."""
        self._check_claimed()
        is_busy = len(self._running) > len(self._timers)
        if self._needless or self._done:
            if self._paused and any(work in self._timers for work, _ in self._done):
                yield from self._hear_answers()
            yield from self._store(forgetting=True)
        elif self._ripe:
            if (work := heappop(self._ripe)[2]).is_wanted:
                yield from self._attempt(work)
        elif self._alarms and self._alarms.is_leaving():
            if not is_busy:
                self._alarms.set(0)
                return Paused("")
            yield from self._wait()
        elif starting := self._slots.admit():
            yield from self._start(starting)
        elif is_busy or self._is_worth_waiting((yield from _clock.now())):
            yield from self._wait()
        else:
            if self._alarms and self._timers:
                self._alarms.set(min(timer.due for timer in self._timers))
            return Paused("", tuple(each for asked in self._paused.values() for each in asked))
        return None

    # What the program asks for.

    def _asked(self, work: Work) -> None:
        slot, call = self._journal.unclaimed.pop(work.key, work.slot), work.call
        work.slot = slot
        # A sleep may change its length.
        is_same = work.seconds is not None or slot.arguments in ("", call.arguments)
        if slot.name != call.name or not is_same:
            raise self._changed(slot, f"the code now has {_shown(call)} in its place")
        if work.seconds is not None and slot.time is not None:
            # A finalizer's time limit must not run out while no process is there to finish it.
            anew = work.sort == "deadline" and any(join.strand.shields for join in work.strand.path)
            work.due = math.inf if anew else slot.time + work.seconds
        when = slot.answered if work.sort == "question" else work.due
        if slot.position:
            heappush(self._stored, (slot.position, next(self._order), work))
        elif when is not None and when <= self._began:
            heappush(self._ripe, (when, next(self._order), work))
        else:
            self._slots.new.append(work)

    def _dropped(self, work: Work) -> None:
        self._paused.pop(work, None)
        self._timers.pop(work, None)
        if task := self._running.get(work):
            task.cancel()
        self._needless.append(work)

    def _check_claimed(self) -> None:
        for slot in self._journal.unclaimed.values():
            raise self._changed(slot, "the code no longer comes to it")

    def _changed(self, slot: Slot, problem: str) -> WorkflowChanged:
        what = f"the workflow {self._journal.view.profile.name} has changed"
        advice = "Go on with the code that began it, or start a new run"
        message = f"{what}: its log has {_shown(slot)}, but {problem}. {advice}"
        return WorkflowChanged(message, slot.name)

    # New work.

    def _start(self, starting: list[Work]) -> Do[None, Any]:
        # Work that nothing can come between needs no task.
        alone = len(starting) == 1 and not self._running and starting[0].seconds is None
        if not (alone and starting[0].brief):
            yield from self._journal.write([entry for work in starting for entry in work.opening()])
        for work in starting:
            self._running[work] = None
            if work.seconds is not None:
                self._timers[work] = None
                work.due = min(work.due, (yield from _clock.now()) + work.seconds)
            if alone or work.sort == "value":
                yield from self._attempt(work)
            else:
                self._running[work] = yield from _spawned(effect(self._attempt)(work))

    def _attempt(self, work: Work) -> Do[None, Any]:
        """Leave the work's outcome for the driver, which alone stores outcomes."""
        outcome: str | BaseException = _CANCELLED
        try:
            view = yield from seen_by(work.key, self._journal.view, self._journal.view)
            outcome = yield from work.start(work.body(work, ToolContext(view, work.key)))
        except GeneratorExit:
            raise
        except BaseException as error:
            if (yield from _scheduler.is_cancellation(error)):
                raise
            outcome = kernel.mistake(error) if (yield from _scheduler.lacks(error)) else error
        finally:
            self._done.append((work, outcome))
            if self._bell:
                self._bell.cancel()

    def _hear_answers(self) -> Do[None, Any]:
        """An answer that came while other work ran goes ahead of a timer that may race it."""
        view = yield from service(Sessions).view(self._journal.view.info.id)
        answered = {each.key for each in view.calls if not each.question}
        for work in [w for w in self._paused if w.sort == "question" and w.key in answered]:
            del self._paused[work]
            yield from self._attempt(work)
            self._done.rotate()

    def _store(self, forgetting: bool) -> Do[None, Any]:
        entries: list[Entry] = []
        fatal, finished = None, []
        while self._done:
            work, outcome = self._done.popleft()
            self._running.pop(work, None)
            self._timers.pop(work, None)
            self._slots.leave(work)
            if outcome is _CANCELLED or work.slot.text:
                continue
            if isinstance(outcome, str):
                entries += work.closing(outcome)
                finished.append(work)
            elif isinstance(outcome, Paused):
                entries += work.opening()
                self._paused.update({work: outcome.questions} if work.is_wanted else {})
            elif isinstance(outcome, Exception) and not _is_fatal(work, outcome):
                entries += work.closing(_words(outcome), outcome)
                finished.append(work)
            else:
                fatal = fatal or outcome
        yield from self._journal.write(entries + (self._forgotten() if forgetting else []))
        if fatal:
            raise fatal
        for work in finished:
            heappush(self._stored, (self._journal.view.length, next(self._order), work))

    def _forgotten(self) -> list[Entry]:
        """Close the calls that the program has left behind, with their questions."""
        needless, self._needless = self._needless, []
        left = [work for work in needless if work.slot.is_open and work.sort != "deadline"]
        return [entry for work in left for entry in work.closing(str(_CANCELLED), _CANCELLED)]

    # Waiting and stopping.

    def _is_worth_waiting(self, now: float) -> bool:
        """Whether to keep this process for timers alone."""
        soon = now + (_SHORT_SECONDS if self._alarms else MAX_SLEEP_BESIDE_QUESTION)
        # A timer that races a question is its deadline, which only the next run has to look at.
        races = {join for work in self._paused for join in work.strand.path if join.is_race}
        near = (each.due <= soon and races.isdisjoint(each.strand.path) for each in self._timers)
        return not (self._paused or self._alarms) or any(near)

    def _wait(self) -> Do[None]:
        """Until some work is done. That cancels the bell, which is a task that does nothing."""
        self._bell = yield from _spawned(_scheduler.sleep(math.inf))
        if self._done:
            self._bell.cancel()
        yield from self._bell.wait()
        self._bell = None

    @effect
    def _stop(self) -> Do[None, Any]:
        """End what still runs, and keep what was finished even so."""
        tasks = [task for task in (*self._running.values(), self._bell) if task]
        for task in tasks:
            task.cancel()
        for task in tasks:
            yield from task.wait()
        yield from self._store(forgetting=False)

    def _fail(self, error: Any, last: Work | None) -> Do[Exception, Any]:
        """A failure that the program has done nothing about is to be tried again, by `resume`."""
        unheard = [work for *_, work in self._stored] + ([last] if last else [])
        again, entries = [work.key for work in unheard if work.slot.error], list[Entry]()
        if last and last.sort == "deadline":
            if any(work.sort == "question" for work in self._needless):
                entries = self._forgotten()  # An answer that comes late must stay late.
            else:
                again.append(last.key)
        failure: Exception = error
        if name := vars(error).pop(RAISED_BY, None):
            yield from service(Bugs).report(f"the step {name} raised", error)
            failure = StepFailed(f"the step {name} raised {_words(error)}", name)
        yield from self._journal.write(entries + _ending(failure, again))
        return failure


def _spawned(work: Effect[None]) -> Do[Any]:
    return (yield from _scheduler.spawn((yield from starter())(work)))


def _ending(error: Exception, again: list[str]) -> list[Entry]:
    """The log keeps only the core's own errors, so the real one goes just before."""
    stored = error if isinstance(error, RunError) else RunError(_words(error))
    return [journal.note("", failure=journal.dump_error(error), again=again), Ended(stored)]


def _is_fatal(work: Work, error: Exception) -> bool:
    """Whether the error says nothing of the work itself, and so stops the run as a crash does."""
    is_bug = work.sort != "step" and not kernel.is_failure(error)
    return is_bug or kernel.is_mistake(error) or type(error) in (StoreError, SessionBusy)


def _words(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _shown(call: Any) -> str:
    return f"{call.name} {call.arguments:.200}".strip()
