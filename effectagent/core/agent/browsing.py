"""The operations on stored sessions that call no model: listing, reading, copying and deleting."""

from __future__ import annotations

from effectagent.core.agent.operation import Operation, Operations
from effectagent.core.session import owners
from effectagent.domain import ChatMessage, SessionPage, StoreError
from effectagent.domain.policy import whole
from effectagent.kernel import service
from effectagent.services import Sessions
from effectagent.services.helpers import check_owner


class Browsing(Operations):
    __slots__ = ()

    def sessions(
        self, *, owner: str | None = None, limit: int = 50, after: str | None = None
    ) -> Operation[SessionPage, StoreError]:
        """List sessions, the newest first. Their subagents' sessions are left out.

        Args:
            owner: List only this owner's. Without it, everybody's are listed.
            limit: The most sessions on the page, from 1 to 1,000.
            after: The `next` of the page before.
        """
        check_owner(owner)
        if (limit := whole("limit", limit, 1)) > owners.MAX_PAGE:
            raise ValueError(f"limit must be at most {owners.MAX_PAGE:,}, not {limit:,}")
        return self._operation(owners.page(owner, limit, after))

    def history(
        self, session: str, *, owner: str | None = None, tools: bool = False
    ) -> Operation[list[ChatMessage], StoreError]:
        """What the user and the agent have said to each other, the oldest first.

        It is whole, whatever was compacted. It has none of the runtime's own words to the model,
        and no answer that was sent back for repair.

        Args:
            tools: Include the tool calls and their results.
        """
        return self._operation(owners.as_owner(owner, session, owners.history(session, tools)))

    def fork(self, session: str, *, owner: str | None = None) -> Operation[str, StoreError]:
        """Copy a session with its subagents', and give the copy's id. It has the same owner."""
        return self._operation(owners.as_owner(owner, session, service(Sessions).fork(session)))

    def delete(self, session: str, *, owner: str | None = None) -> Operation[None, StoreError]:
        """Remove a session for good, with its subagents' sessions and its search index.

        It fails with `SessionBusy` while the session runs.
        """
        check_owner(owner)
        return self._operation(owners.delete(session, owner))
