"""What a person says to a session that is under way: answers to its questions, and messages."""

from __future__ import annotations

from effectagent.core.agent.operation import Operation, Operations
from effectagent.core.run import questions as approvals
from effectagent.core.run import runs
from effectagent.core.session.owners import as_owner
from effectagent.core.session.rulings import edited
from effectagent.domain import InvalidAnswer, Question, Ruling, RunError, StoreError, Supply
from effectagent.features.function_tools.external import ExternalTool
from effectagent.kernel import Do, effect, fail, locally, service
from effectagent.services import Catalog
from effectagent.services.helpers import check_owner


class Answering(Operations):
    __slots__ = ()

    def questions(
        self, session: str, *, owner: str | None = None
    ) -> Operation[list[Question], StoreError]:
        """List the open questions of a session and of its subagents."""
        return self._operation(as_owner(owner, session, approvals.questions(session)))

    def decide(
        self, question: Question | str, decision: Ruling, *, owner: str | None = None
    ) -> Operation[None, StoreError]:
        """Store an answer to a question, from any process. It acts when the session resumes.

        ```py
        for question in await agent.questions(session):
            await agent.decide(question, Approve())
        answer = await agent.resume(session)
        ```

        The first answer stands, and giving the same one again succeeds. Any other fails with
        `QuestionClosed`. One that does not fit the question fails with `InvalidAnswer`.

        Args:
            question: A `Question`, or its `id`.
            decision: An `Approve`, a `Refuse` or a `Supply`.
        """
        if isinstance(question, str):
            check_owner(owner)
            found = approvals.named(question, owner)
            return self._operation(found.bind(lambda it: self.decide(it, decision)))
        vetted = locally(_vetted(question, decision), self.layer)
        answering = vetted.bind(lambda _: approvals.answer(question, decision))
        return self._operation(as_owner(owner, question.session, answering))

    def send(
        self, session: str, text: str, *, owner: str | None = None
    ) -> Operation[bool, RunError]:
        """Add a message from the user to a session, even while it runs.

        It gives True if an unfinished run will see the message. After False the message is still
        stored, and `resume` has it answered.
        """
        return self._operation(as_owner(owner, session, runs.send(session, text)))


@effect
def _vetted(question: Question, decision: Ruling) -> Do[None, InvalidAnswer]:
    """Check now what the tool would find wrong later, while the person can still mend it."""
    tool = (yield from service(Catalog).tools()).get(question.call.name)
    problem = None
    if tool and tool.check and (call := edited(question.call, decision)):
        problem = tool.check(call.arguments)
    elif isinstance(tool, ExternalTool) and isinstance(decision, Supply):
        problem = tool.problem(decision.value)
    if problem:
        yield from fail(InvalidAnswer(problem, session=question.session))
