"""The one kind of pause: a question in the log, and then its answer.

The first answer to an open question stands, whoever gives it and from whichever process.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from attrs import evolve

from effectagent.core.session.rulings import grant_of, misfit, plainest, standing
from effectagent.core.session.unfinished import child_id, task_of, unfinished
from effectagent.domain import (
    Approve,
    InvalidAnswer,
    Paused,
    Question,
    QuestionClosed,
    Refuse,
    Ruling,
    RunError,
    SessionNotFound,
    StoreError,
    Supply,
    View,
)
from effectagent.domain.errors import Waiting
from effectagent.domain.log import Answered, Asked
from effectagent.domain.view import OpenCall
from effectagent.kernel import Do, catch, effect, service
from effectagent.services import Approval, Sessions, Store, ToolContext

_CLOSED = "no longer waits for an answer"
_sessions, _store = service(Sessions), service(Store)


@effect
def questions(session: str) -> Do[list[Question], StoreError]:
    """What the session and its subagents are waiting to be told."""
    view = yield from _sessions.view(session)
    return (yield from with_jobs(view, (yield from questions_of(view, unfinished(view)))))


def with_jobs(view: View, found: list[Question]) -> Do[list[Question], StoreError]:
    """Add the questions of the session's background subagents."""
    for child in (child_id(view.info.id, job.task) for job in view.jobs if job.task):
        found = found + [each for each in (yield from questions(child)) if each not in found]
    return found


def questions_of(view: View, calls: Iterable[OpenCall]) -> Do[list[Question], StoreError]:
    found: list[Question] = []
    session, below = view.info.id, {each.key for each in view.delegated}
    for waiting in calls:
        if waiting.question:
            found.append(waiting.question)
        elif not waiting.result and (task := task_of(waiting)):
            child = yield from catch(SessionNotFound)(_sessions.view(child_id(session, task)))
            # The model wrote that id, which may be that of a stranger's session.
            if not isinstance(child, SessionNotFound) and child.info.parent == session:
                found += yield from questions(child.info.id)
        elif waiting.key in below:
            for id in [each.child for each in view.delegated if each.key == waiting.key]:
                more = yield from catch(SessionNotFound)(questions(id))
                found += [] if isinstance(more, SessionNotFound) else more
    return found


@effect
def answer(question: Question, ruling: Ruling) -> Do[None, StoreError]:
    """Store an answer, which acts when the run resumes. Fail unless it is the one that stands."""
    if not is_ruling(ruling):
        kinds = "'once', 'always', 'no', Approve, Refuse or Supply"
        raise ValueError(f"a decision is {kinds}, not {ruling!r:.60}")
    session, ruling = question.session, plainest(ruling)
    if problem := misfit(question, ruling):
        raise InvalidAnswer(problem, session=session)
    view = yield from _sessions.view(session)
    if is_open := any(each.question == question for each in unfinished(view)):
        # A subagent's log does not show that its parent has given up on it.
        if view.info.parent and question not in (yield from questions(view.info.root)):
            raise QuestionClosed(f"`{question}` {_CLOSED}", session=session)
        entry = Answered(question.key, ruling, question.number)
        yield from _sessions.append(session, {_answer_id(question): entry})
    # Another answer, or a new prompt, may have got there first. Only the log's order can tell.
    records = yield from _store.read(session, view.length if is_open else 0)
    if (stands := standing(question, records, is_open)) != ruling:
        why = _CLOSED if stands is None else f"was answered {stands!r:.200}"
        raise QuestionClosed(f"`{question}` {why}", session=session)
    yield from grant(question, ruling, view.info.root)


def is_ruling(value: object) -> bool:
    return value in ("once", "always", "no") or isinstance(value, Approve | Refuse | Supply)


def _answer_id(question: Question) -> str:
    return f"d{question.key}#{question.number}"


def grant(question: Question, ruling: Ruling, root: str) -> Do[None, StoreError]:
    """Keep what an answer allows in the root session, for its whole tree."""
    granted = grant_of(question, ruling)
    if granted and granted not in (yield from _sessions.view(root)).grants:
        id = f"g{question.key}#{question.number}{question.session.removeprefix(root)}"
        yield from _sessions.append(root, {id: granted})


def ruling_on(question: Question) -> Do[Ruling | None]:
    """What `Approval` says. None leaves the question open, as does an answer of the wrong kind."""
    said = yield from service(Approval).ask(question)
    if said == "pause" or (question.schema is not None and said in ("once", "always")):
        return None
    ruling = plainest(said) if is_ruling(said) else "no"
    return None if misfit(question, ruling) else ruling


def consult(draft: Question, view: View) -> Do[View | Question, StoreError]:
    """Put a question to `Approval`. Gives the view that holds its answer, or else the question."""
    question, is_open = _numbered(draft, view)
    if (ruling := (yield from ruling_on(question))) is None:
        return question
    entry = Answered(question.key, ruling, question.number, None if is_open else question)
    return (yield from _sessions.append(question.session, {_answer_id(question): entry}))


def post(question: Question, view: View) -> Do[Question, StoreError]:
    """Leave a question in the log, unless it is there already, for anyone to answer."""
    question = evolve(question, session=view.info.id)  # A recording has another session's id.
    now = yield from _sessions.view(question.session)
    if (asking := now.turn.call(question.key)) and asking.asked <= question.number:
        entry = {f"q{question.key}#{question.number}": Asked(question)}
        yield from _sessions.append(question.session, entry)
    return question


def _numbered(draft: Question, view: View) -> tuple[Question, bool]:
    """The question with its number, and whether the log holds it as open."""
    if not (asking := view.turn.call(draft.key)):
        return draft, False
    if asking.question and asking.question == evolve(draft, number=asking.question.number):
        return asking.question, True
    return evolve(draft, number=asking.asked), False


class LoggedQuestions:
    @effect
    def put(self, draft: Question, consulting: bool = True) -> Do[Ruling, RunError]:
        view = yield from _sessions.view(draft.session)
        outcome = (yield from consult(draft, view)) if consulting else _numbered(draft, view)[0]
        if isinstance(outcome, Question):
            raise Paused("", ((yield from post(outcome, view)),))
        return next(each.answers[-1].ruling for each in outcome.calls if each.key == draft.key)

    @effect
    def ask(
        self, context: ToolContext, message: str, schema: Mapping[str, Any], number: int = 0
    ) -> Do[Supply | Refuse, RunError]:
        view = yield from _sessions.view(context.view.info.id)
        if not (open_call := view.turn.call(context.key)):
            return Refuse("the call that asked has ended")
        draft = Question(
            view.info.id, context.key, view.profile.name, open_call.call, (), message, schema
        )
        if given := _given(view, draft, number):
            return given
        outcome = yield from consult(draft, view)
        if isinstance(outcome, Question):  # It is posted once the tool has stopped.
            raise Waiting(f"waiting for {outcome}", (outcome,))
        return _given(outcome, draft, 0, latest=True) or Refuse()


def _given(view: View, draft: Question, skip: int, latest: bool = False) -> Supply | Refuse | None:
    """The stored answer to a tool's question. A tool that runs again may ask in another order."""
    answers = [a for c in view.calls if c.key == draft.key for a in c.answers]
    values = [each for each in answers if each.question.schema is not None][skip:]
    for each in reversed(values) if latest else values:
        if (each.question.message, each.question.schema) == (draft.message, draft.schema):
            return each.ruling if isinstance(each.ruling, Supply | Refuse) else Refuse()
    return None
