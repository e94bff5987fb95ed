"""Where sessions and lasting facts are kept."""

from collections.abc import Sequence
from typing import Protocol

from effectagent.domain import Record, SessionInfo, StoreError, View
from effectagent.kernel import Do, Effect, effect, fail, succeed


class Memory(Protocol):
    """Keeps facts that outlast a session. By default they are in the `Store`.

    `workspace` is a key. It is made of a session's owner, or its folder, or both.

    Laws:

    - A fact is kept once for each key, and is never given for another key.

    `effectagent.testing.contracts.StoreContract` tests a store's methods.
    """

    def remember(self, workspace: str, facts: Sequence[str]) -> Effect[None, StoreError]:
        """Add facts. One that is already there stays where it is."""

    def facts(self, workspace: str, limit: int) -> Effect[list[str], StoreError]:
        """Give at most `limit` facts, the newest first."""

    def forget(self, workspace: str, facts: Sequence[str]) -> Effect[None, StoreError]:
        """Remove those of the facts that are there. Without this method, none can be deleted."""
        return fail(StoreError("this store cannot delete facts: give it a `forget` method"))


class Store(Memory, Protocol):
    """Keeps each session's log. The `store` layer gives one in memory, SQLite or Postgres.

    Laws:

    - A log only grows. Its positions count from 1, with no gaps, in one order for every reader.
    - An append stores all of its records or none. The first record with an id stands.
    - A session has one live claim at a time. A writer that has lost its claim changes nothing.
    - Any text comes back exactly as it went in.
    - A session that does not exist is `SessionNotFound`. That holds for every method that names
      one, apart from `release` and `delete`.

    `effectagent.testing.contracts.StoreContract` tests an implementation against these laws.
    """

    def create(self, info: SessionInfo) -> Effect[bool, StoreError]:
        """Make a session with an empty log. Give False if a session has that id already."""

    def find(self, session: str) -> Effect[SessionInfo, StoreError]:
        """Give what is known of one session."""

    def sessions(self, root: str | None = None) -> Effect[list[SessionInfo], StoreError]:
        """List the sessions that have no parent, or all in the tree of `root`, the oldest first."""

    def claim(self, session: str, force: bool = False) -> Effect[str, StoreError]:
        """Become the session's writer, and give a token to pass to `append` and `release`.

        It fails with `SessionBusy` if a live writer has a claim. `force` voids that claim.
        """

    def release(self, session: str, claim: str) -> Effect[None, StoreError]:
        """End the claim, if it still holds."""

    def append(
        self, session: str, records: Sequence[Record], after: int, claim: str | None
    ) -> Effect[list[Record], StoreError]:
        """Add the records whose ids are new, and give all records past position `after`.

        It fails with `SessionBusy` if `claim` no longer holds. A user's message or answer needs no
        claim, and comes with None.
        """

    def sync(self) -> Effect[None, StoreError]:
        """Wait until all that was appended would survive a power cut.

        It comes between the mark of work that must not run twice and that work. A store whose
        appends wait for the disk anyway needs no method of its own.
        """
        return succeed(None)

    def read(
        self, session: str, after: int = 0, limit: int | None = None
    ) -> Effect[list[Record], StoreError]:
        """Give the records past position `after`, in order, and at most `limit` of them."""

    def get(self, session: str, id: str, after: int = 0) -> Effect[Record | None, StoreError]:
        """Give the record with this id, if it is past position `after`."""

    def search(
        self, session: str, query: str, after: int, limit: int
    ) -> Effect[list[str], StoreError]:
        """Give the ids of the records past position `after` that match `query`.

        Those that hold every term come first, and then the best of the rest.
        """

    def save(self, view: View) -> Effect[None, StoreError]:
        """Keep a snapshot, so that loading need not fold the log from its start."""

    def load(self, session: str) -> Effect[View | None, StoreError]:
        """Give the latest snapshot. It is only a cache, so None is always a correct answer."""

    def delete(self, session: str) -> Effect[None, StoreError]:
        """Remove a session, its subagents' sessions, and all that is kept of them.

        `Agent.delete` names the subagents' sessions too, so a store may remove just the one.
        """

    @effect
    def newest(
        self, owner: str | None, limit: int, before: tuple[float, str] | None = None
    ) -> Do[list[SessionInfo], StoreError]:
        """Give one page of the sessions that have no parent, the newest first.

        This method is optional. The default reads the whole list, so give a large store its own,
        over an index.

        Args:
            owner: List only this owner's sessions. None lists everybody's.
            limit: The most sessions to give.
            before: Start just below this `(created, id)`, which is also the order of the list.
        """
        found = [
            info
            for info in (yield from self.sessions())
            if owner in (None, info.owner) and (before is None or (info.created, info.id) < before)
        ]
        return sorted(found, key=lambda info: (info.created, info.id), reverse=True)[:limit]
