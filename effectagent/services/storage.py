"""Where sessions and lasting facts are kept."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from effectagent.domain import Record, SessionInfo, StoreError, View
from effectagent.kernel import Do, Effect, effect


class Memory(Protocol):
    """Facts that outlast a session.

    `workspace` is a key: the session's folder, with its owner in front if it has one.
    """

    def remember(self, workspace: str, facts: Sequence[str]) -> Effect[None, StoreError]:
        """Add facts. One that is already there stays where it is."""

    def facts(self, workspace: str, limit: int) -> Effect[list[str], StoreError]:
        """The newest first."""


class Store(Memory, Protocol):
    """Append-only logs. Positions count from 1, with no gaps.

    A session that does not exist is `SessionNotFound`, for every method that names one but
    `release` and `delete`.
    """

    def create(self, info: SessionInfo) -> Effect[bool, StoreError]:
        """False if a session has that id already."""

    def find(self, session: str) -> Effect[SessionInfo, StoreError]:
        """One session."""

    def sessions(self, root: str | None = None) -> Effect[list[SessionInfo], StoreError]:
        """All sessions without a parent, or all in the tree of `root`. The oldest come first."""

    def claim(self, session: str, force: bool = False) -> Effect[str, StoreError]:
        """A new claim. `SessionBusy` if a live writer has one, unless `force` voids that."""

    def release(self, session: str, claim: str) -> Effect[None, StoreError]:
        """End the claim, if it still holds."""

    def append(
        self, session: str, records: Sequence[Record], after: int, claim: str | None
    ) -> Effect[list[Record], StoreError]:
        """Add the records whose ids are new, all or none, and give all records past `after`.

        A claim that no longer holds is `SessionBusy`. A user's message or answer needs none.
        """

    def read(
        self, session: str, after: int = 0, limit: int | None = None
    ) -> Effect[list[Record], StoreError]:
        """The records past position `after`, in order."""

    def get(self, session: str, id: str, after: int = 0) -> Effect[Record | None, StoreError]:
        """The record with this id, if it is past `after`."""

    def search(
        self, session: str, query: str, after: int, limit: int
    ) -> Effect[list[str], StoreError]:
        """Ids of records past `after` that match: those with every term first, then the best."""

    def save(self, view: View) -> Effect[None, StoreError]:
        """Keep a snapshot, so that loading need not fold the log from its start."""

    def load(self, session: str) -> Effect[View | None, StoreError]:
        """The latest snapshot. It is only a cache, so None is always a correct answer."""

    def delete(self, session: str) -> Effect[None, StoreError]:
        """Remove a session, its subagents' sessions, and all that is kept of them.

        `Agent.delete` names the subagents' sessions too, so a store may remove just the one.
        """

    @effect
    def newest(
        self, owner: str | None, limit: int, before: tuple[float, str] | None = None
    ) -> Do[list[SessionInfo], StoreError]:
        """Sessions without a parent, by falling `(created, id)`, from just below `before`.

        They are those of `owner`, or with None, those of everybody. This method is optional:
        the default reads the whole list, so give a large store its own, over an index.
        """
        found = [
            info
            for info in (yield from self.sessions())
            if owner in (None, info.owner) and (before is None or (info.created, info.id) < before)
        ]
        return sorted(found, key=lambda info: (info.created, info.id), reverse=True)[:limit]
