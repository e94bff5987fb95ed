"""`Loop.run` on a fleet: open the run in the store, start its workflow, and watch the store."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from attrs import define, evolve

from effectagent import domain, kernel
from effectagent.backends.runtimes.runtime import Starter
from effectagent.backends.temporal.client import ANOTHER_STORE, Workflows
from effectagent.backends.temporal.worker import check_store
from effectagent.core.run import questions as approvals
from effectagent.core.run.openings import Resuming
from effectagent.core.run.progress import answer_of
from effectagent.core.session.reader import Reader
from effectagent.core.session.rulings import is_granted, waiting_for
from effectagent.domain import Answer, Paused, Question, RunError, SessionBusy, StoreError, View
from effectagent.domain.log import Answered, Entry, Prompted
from effectagent.kernel import Do, Effect, Layer, around, attempt, effect, race, service, sleep
from effectagent.services import Events, Loop, Opening, Sessions, Store, holding

_POLL_SECONDS = 0.25
_WARN_SECONDS = 5
_CANCEL_SECONDS = 8
_sessions, _workflows, _events = service(Sessions), service(Workflows), service(Events)


def dispatching(address: str, lost_after: float) -> Layer:
    workflows = kernel.provide(Workflows).using(lambda: Workflows(address, lost_after))
    return kernel.Interpreter(workflows, _running, _waking, _claiming, _deleting)


@around(Loop.run)
def _running(inner: Loop, session: str, opening: Opening | None = None) -> Effect[Answer, RunError]:
    return _run(session, opening).alt(lambda error: evolve(error, session=session))


@around(Sessions.append)
def _waking(inner: Sessions, session: str, entries: Mapping[str, Entry]) -> Do[View, StoreError]:
    view = yield from inner.append(session, entries)
    kinds = set(map(type, entries.values()))
    # A message that no unfinished run will see waits for `resume`, as it does in one process.
    if kinds == {Answered} or (kinds == {Prompted} and not view.reopened):
        woken = _workflows.tell(view.info.root, "signal", "wake")
        yield from woken.alt(lambda error: StoreError(f"that is stored, but {error}"))
    return view


def _refuse_if_running(session: str, change: str) -> Do[None, StoreError]:
    """A claim cannot tell whether a workflow is at work, since it is free between activities."""
    view = yield from _sessions.view((yield from service(Store).find(session)).root)
    if view.history and view.answer is None and view.failure is None:
        state = _workflows.state(view.info.id)
        if (yield from state.alt(lambda error: StoreError(f"{session} is not {change}: {error}"))):
            raise SessionBusy(f"session {view.info.id} is running: wait, or cancel it")


@around(Sessions.claim)
def _claiming(inner: Sessions, session: str, *, force: bool = False) -> Do[None, StoreError]:
    """So that nobody rewinds or compacts a session under its workers."""
    if not force:
        yield from _refuse_if_running(session, "changed")
    yield from inner.claim(session, force=force)


@around(Store.delete)
def _deleting(inner: Store, session: str) -> Do[None, StoreError]:
    """A workflow that waits would otherwise wait for ever."""
    with suppress(domain.SessionNotFound):
        yield from _refuse_if_running(session, "deleted")
        ending = _workflows.tell(session, "terminate")
        yield from ending.alt(lambda error: StoreError(f"{session} is not deleted: {error}"))
    yield from inner.delete(session)


@effect
def _run(session: str, opening: Opening | None) -> Do[Answer, RunError]:
    yield from check_store()
    follower = _Follower((yield from _open(session, opening)))
    left: set[Question] = set()
    while True:
        before = follower.view
        paused = yield from _attend(follower)
        view = yield from _sessions.view(session)
        if view.answer is not None:
            return answer_of(view)
        if view.failure is not None:
            raise view.failure
        if view.draft is not None:  # No worker has the class of the output, so check it here.
            checked = yield from holding(_sessions, session, service(Loop).step(session))
            if isinstance(checked, Paused):
                raise checked
            follower.view = yield from _sessions.view(session)
            continue
        if not paused and view.length == before.length:
            raise RunError(ANOTHER_STORE)
        # Otherwise it has questions, or a message came just as it ended.
        own = yield from approvals.questions_of(view, view.calls)  # None that were set aside.
        questions = yield from approvals.with_jobs(view, own)
        if paused and questions and not (yield from _consult(session, questions, left)):
            raise Paused(waiting_for(questions), tuple(questions))


def _open(session: str, opening: Opening | None) -> Do[View, RunError]:
    @effect
    def begin() -> Do[View, StoreError]:
        view = yield from _sessions.view(session)
        entries = opening(view) if opening else {}
        return (yield from _sessions.append(session, entries)) if entries else view

    while (state := (yield from _workflows.state(session))) == "stopping":
        yield from race(_workflows.ending(session), _sessions.view(session).bind(_explaining))
    if state == "running":
        view = yield from _sessions.view(session)
        # An answer may have woken the run. A turn that is set aside is then taken up after it.
        joining = evolve(opening, take=None) if isinstance(opening, Resuming) else opening
        if not (joining and joining(view)):
            return view
        # The claim is free between activities, so it cannot tell whether a run is under way.
        if view.status in ("open", "paused"):
            advice = "resume with the same options to wait for it, or fork it"
            raise SessionBusy(f"session {session} is running: {advice}")
    return (yield from holding(_sessions, session, begin()))


def _attend(follower: "_Follower") -> Do[bool, RunError]:
    """Run the workflow until it ends, or waits for answers, which gives True."""
    session = follower.view.info.id
    if follower.view.answer is not None:
        yield from follower.catch_up()  # A message may have come since, which needs a workflow.
        return False
    watching = race(follower.until_paused(), _explaining(follower.view))
    starter = yield from kernel.provided(Starter)
    try:
        yield from _workflows.start(session)
        if starter:
            yield from starter.under_way()
        outcome = yield from race(_workflows.ending(session), watching)
    except (RunError, GeneratorExit):  # Losing sight of a run is no reason to stop it.
        raise
    except BaseException:
        if starter and not starter.is_cancelled():  # A started run outlives this process.
            raise
        stopping = _workflows.tell(session, "cancel").bind(lambda _: _workflows.ending(session))
        yield from kernel.ensuring(kernel.succeed(None), attempt(stopping), _CANCEL_SECONDS)
        raise
    yield from follower.catch_up()
    if isinstance(outcome, str):
        raise RunError(outcome)
    return outcome is True


@effect
def _explaining(view: View) -> Do[None, RunError]:
    """Never ends. A run waits for its workers however long that takes, so say why."""
    said: set[str] = set()
    while True:
        yield from sleep(_WARN_SECONDS)
        obstacle = (yield from attempt(_workflows.obstacle(view.info.id))).value_or(None)
        if obstacle and obstacle not in said:
            said.add(obstacle)
            yield from _events.emit(domain.Warned(view.source, obstacle))


def _consult(session: str, questions: list[Question], left: set[Question]) -> Do[bool, RunError]:
    """Whether `Approval` answered any. Those that it leaves go in `left`, not to be asked twice."""
    for question in [question for question in questions if question not in left]:
        granted = partial(is_granted, (yield from _sessions.view(session)).grants, question.call)
        covered = question.schema is None and all(map(granted, question.accesses))
        if ruling := "once" if covered else (yield from approvals.ruling_on(question)):
            # Someone else may have answered, or a worker gone on under an earlier "always".
            yield from kernel.catch(domain.QuestionClosed)(approvals.answer(question, ruling))
        else:
            left.add(question)
    return not left.issuperset(questions)


@define
class _Follower:
    """Tells this process's listeners of what workers add to the main agent's log."""

    view: View

    @effect
    def catch_up(self) -> Do[None, StoreError]:
        reader = Reader(self.view)
        while moments := (yield from reader.read()):
            for moment in moments:
                before, self.view = moment.before, moment.after
                for event in moment.events:
                    # Live events stay on the worker, so a reply comes as one piece of text.
                    if isinstance(event, domain.StepFinished):
                        size = before.steps + 1, before.tokens, before.window
                        yield from _events.emit(domain.StepStarted(before.source, *size))
                        if text := event.reply.message.text:
                            yield from _events.emit(domain.TextDelta(before.source, text))
                    yield from _events.emit(event)

    @effect
    def until_paused(self) -> Do[bool, RunError]:
        session = self.view.info.id
        while True:
            with suppress(RunError):  # The run outlasts an outage.
                yield from self.catch_up()
                # A query takes a worker's time, so it is made only when the store has a question.
                asks = yield from approvals.questions(session)
                if asks and (yield from _workflows.tell(session, "query", "waiting")):
                    return True
            yield from sleep(_POLL_SECONDS)
