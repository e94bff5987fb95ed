"""Finding and answering the questions that a paused run waits on, from any process."""

from __future__ import annotations

from effectagent.domain import Question, SessionNotFound, StoreError
from effectagent.domain.log import Answered
from effectagent.domain.permissions import Decision
from effectagent.kernel import Do, catch, effect, service
from effectagent.rules.profiles import child_id, task_of
from effectagent.services import Sessions

_sessions = service(Sessions)


@effect
def questions(session: str) -> Do[list[Question], StoreError]:
    """What the session and its subagents are waiting to be told."""
    found: list[Question] = []
    for waiting in (yield from _sessions.view(session)).calls:
        if waiting.question and not waiting.decision:
            found.append(waiting.question)
        elif not waiting.result and (task := task_of(waiting)):
            below = yield from catch(SessionNotFound)(questions(child_id(session, task)))
            found += [] if isinstance(below, SessionNotFound) else below
    return found


@effect
def answer(question: Question, decision: Decision) -> Do[None, StoreError]:
    """Store a decision, which acts when the run resumes. The first answer stands."""
    if decision not in ("once", "always", "no"):
        raise ValueError(f"a decision is 'once', 'always' or 'no', not {decision!r}")
    view = yield from _sessions.view(question.session)
    if any(call.question == question and not call.decision for call in view.calls):
        entry = {f"d{question.key}-{view.length}": Answered(question.key, decision)}
        yield from _sessions.append(question.session, entry)
