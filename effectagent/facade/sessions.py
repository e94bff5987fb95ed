"""The operations on stored sessions that call no model."""

from effectagent.core.run import questions as approvals
from effectagent.core.run import runs
from effectagent.domain import (
    ChatMessage,
    Question,
    Rewind,
    Ruling,
    RunError,
    SessionPage,
    StoreError,
)
from effectagent.domain.policy import whole
from effectagent.facade.operation import Operation, Operations
from effectagent.features import asking, memory, rewinds
from effectagent.features import history as chats
from effectagent.kernel import Effect, locally, service
from effectagent.kernel.effects import T, Y
from effectagent.services import OPERATOR, Sessions, owned, owner_of


def as_owner(owner: str, session: str, work: Effect[T, Y]) -> Effect[T, Y | StoreError]:
    """Do `work`, unless the session is somebody else's."""
    return work if owner_of(owner) is None else owned(session, owner).bind(lambda _: work)


class OnSessions(Operations):
    __slots__ = ()

    def questions(
        self, session: str, *, owner: str = OPERATOR
    ) -> Operation[list[Question], StoreError]:
        """List the open questions of a session and of its subagents."""
        return self._operation(as_owner(owner, session, approvals.questions(session)))

    def decide(
        self, question: Question | str, decision: Ruling, *, owner: str = OPERATOR
    ) -> Operation[None, StoreError]:
        """Store an answer to a question, from any process. It acts when the session resumes.

        ```py
        for question in await agent.questions(session):
            await agent.decide(question, Approve())
        answer = await agent.resume(session)
        ```

        The first answer stands, and giving the same one again succeeds. Any other fails with
        `QuestionClosed`. One that does not fit the question fails with `InvalidAnswer`. `question`
        may also be a question's id.
        """
        if isinstance(question, str):
            found = asking.named(question, owner_of(owner))
            return self._operation(found.bind(lambda it: self.decide(it, decision)))
        vetted = locally(asking.vetted(question, decision), self._family.layer)
        answering = vetted.bind(lambda _: approvals.answer(question, decision))
        return self._operation(as_owner(owner, question.session, answering))

    def send(self, session: str, text: str, *, owner: str = OPERATOR) -> Operation[bool, RunError]:
        """Add a message from the user to a session, even while it runs.

        It gives True if an unfinished run will see the message. After False the message is still
        stored, and `resume` has it answered.
        """
        return self._operation(as_owner(owner, session, asking.send(session, text)))

    def sessions(
        self, *, owner: str = OPERATOR, limit: int = 50, after: str | None = None
    ) -> Operation[SessionPage, StoreError]:
        """List sessions, the newest first. Their subagents' sessions are left out.

        Args:
            owner: List only this owner's. Without it, everybody's are listed.
            limit: The most sessions on the page, from 1 to 1,000.
            after: The `next` of the page before.
        """
        if (limit := whole("limit", limit, 1)) > chats.MAX_PAGE:
            raise ValueError(f"limit must be at most {chats.MAX_PAGE:,}, not {limit:,}")
        return self._operation(chats.page(owner_of(owner), limit, after))

    def facts(self, *, owner: str = OPERATOR) -> Operation[list[str], StoreError]:
        """List `owner`'s facts, the newest first. Without one, those of unowned sessions."""
        return self._operation(memory.all_keys(owner_of(owner)).bind(memory.known))

    def remember(self, fact: str, *, owner: str = OPERATOR) -> Operation[bool, StoreError]:
        """Add a fact for `owner`'s later runs. It gives False if that was already known."""
        return self._operation(memory.remember(owner_of(owner), memory.as_fact(fact)))

    def forget(self, fact: str, *, owner: str = OPERATOR) -> Operation[bool, StoreError]:
        """Delete one of `owner`'s facts. It gives False if there was no such fact."""
        return self._operation(memory.forget(owner_of(owner), fact))

    def history(
        self, session: str, *, owner: str = OPERATOR, tools: bool = False
    ) -> Operation[list[ChatMessage], StoreError]:
        """What the user and the agent have said to each other, the oldest first.

        It is whole, whatever was compacted. It has none of the runtime's own words to the model,
        and no answer that was sent back for repair. With `tools`, it includes calls and results.
        """
        return self._operation(as_owner(owner, session, chats.history(session, tools)))

    def fork(self, session: str, *, owner: str = OPERATOR) -> Operation[str, StoreError]:
        """Copy a session with its subagents', and give the copy's id. It has the same owner."""
        return self._operation(as_owner(owner, session, service(Sessions).fork(session)))

    def delete(self, session: str, *, owner: str = OPERATOR) -> Operation[None, StoreError]:
        """Remove a session for good, with its subagents' sessions and its search index.

        It fails with `SessionBusy` while the session runs.
        """
        return self._operation(runs.delete(session, owner_of(owner)))

    def rewind(
        self,
        session: str,
        turn: int | None = None,
        *,
        keep_files: bool = False,
        force: bool = False,
        owner: str = OPERATOR,
    ) -> Operation[Rewind, RunError]:
        """Go back to just before a prompt. The `checkpoints` layer takes the files back too.

        It fails with a `RewindError`, and changes nothing, if a file that the run touched has
        changed since.

        Args:
            turn: Which prompt, counted from 1. The default is the last.
            keep_files: Rewind the conversation alone.
            force: Overwrite such files. `redo` can still bring them back.
        """
        if turn is not None and type(turn) is not int:
            raise TypeError(f"turn is a whole number, not {turn!r:.60}")
        work = rewinds.rewind(session, turn, keep_files=keep_files, force=force)
        return self._operation(as_owner(owner, session, work))

    def redo(
        self, session: str, *, force: bool = False, owner: str = OPERATOR
    ) -> Operation[Rewind, RunError]:
        """Take back the latest rewind, unless the conversation has gone on since."""
        return self._operation(as_owner(owner, session, rewinds.redo(session, force=force)))
