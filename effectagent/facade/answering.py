"""What a person says to a session that is under way: answers to its questions, and messages."""

from __future__ import annotations

from effectagent.agent import approvals, runs
from effectagent.domain import Question, RunError, StoreError
from effectagent.domain.permissions import Decision
from effectagent.facade.operation import Operation, Operations


class Answering(Operations):
    __slots__ = ()

    def questions(self, session: str) -> Operation[list[Question], StoreError]:
        """What a paused session and its subagents are waiting to be told."""
        return self._operation(approvals.questions(session))

    def decide(self, question: Question, decision: Decision) -> Operation[None, StoreError]:
        """Store a decision, from any process. It acts when the session resumes."""
        return self._operation(approvals.answer(question, decision))

    def send(self, session: str, text: str) -> Operation[None, RunError]:
        """Store a message at once. A run that is under way sees it at its next step."""
        return self._operation(runs.send(session, text))
