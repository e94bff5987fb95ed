"""A store that lasts as long as the object does."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from attrs import Factory, define, evolve

from effectagent.backends.stores import busy, index
from effectagent.domain import Record, SessionInfo, SessionNotFound, StoreError, View
from effectagent.features.recall.search import Matches, Query, matches
from effectagent.kernel import Effect, blocking, effect
from effectagent.services import Store


@define
class _Log:
    info: SessionInfo
    records: list[Record] = Factory(list)
    positions: dict[str, int] = Factory(dict)
    snapshot: View | None = None
    rows: dict[int, dict[int, index.Row]] = Factory(dict)  # By position, and then by piece.
    indexed: int = 0

    def described(self) -> SessionInfo:
        return evolve(self.info, updated=self.records[-1].time) if self.records else self.info

    @effect
    def unindexed(self) -> tuple[int, list[Record]]:
        return self.indexed, self.records[self.indexed :]

    @effect
    def add(self, rows: Sequence[index.Row]) -> None:
        for row in rows:
            self.rows.setdefault(row.position, {})[row.remaining] = row
            if not row.remaining:
                self.indexed = max(self.indexed, row.position)

    def scan(self, low: int, high: int, wanted: Query) -> Effect[Matches]:
        entries = (self.rows.get(position, {}) for position in range(low + 1, high + 1))
        rows = [(row.id, row.size, row.terms) for entry in entries for row in entry.values()]
        return blocking(lambda: matches(rows, wanted))


@define
class MemoryStore(Store):
    """A `Store` in this process's memory, for tests and for runs that need not last."""

    _logs: dict[str, _Log] = Factory(dict)
    _facts: dict[str, dict[str, None]] = Factory(dict)
    _claims: dict[str, str] = Factory(dict)
    _serials: itertools.count[int] = Factory(itertools.count)
    _trees: dict[str, dict[str, _Log]] = Factory(dict)

    def reopened(self) -> MemoryStore:
        """The same data as a new process would find it: every earlier writer is dead."""
        return MemoryStore(self._logs, self._facts, {}, self._serials, self._trees)

    def _log(self, session: str) -> _Log:
        if (log := self._logs.get(session)) is None:
            raise SessionNotFound.of(session)
        return log

    @effect
    def create(self, info: SessionInfo) -> bool:
        log = _Log(info)
        if self._logs.setdefault(info.id, log) is not log:
            return False
        self._trees.setdefault(info.root, {})[info.id] = log
        return True

    @effect
    def find(self, session: str) -> SessionInfo:
        return self._log(session).described()

    @effect
    def sessions(self, root: str | None = None) -> list[SessionInfo]:
        if root is None:
            return [log.described() for log in self._logs.values() if log.info.parent is None]
        return [log.described() for log in self._trees.get(root, {}).values()]

    @effect
    def claim(self, session: str, force: bool = False) -> str:
        if self._log(session) and session in self._claims and not force:
            raise busy(session)
        claim = self._claims[session] = f"claim-{next(self._serials)}"
        return claim

    @effect
    def release(self, session: str, claim: str) -> None:
        if self._claims.get(session) == claim:
            del self._claims[session]

    @effect
    def append(
        self, session: str, records: Sequence[Record], after: int, claim: str | None
    ) -> list[Record]:
        log = self._log(session)
        if claim is not None and claim != self._claims.get(session):
            raise busy(session)
        for record in records:
            if record.id not in log.positions:
                log.records.append(record)
                log.positions[record.id] = len(log.records)
        return log.records[after:]

    @effect
    def read(self, session: str, after: int = 0, limit: int | None = None) -> list[Record]:
        return self._log(session).records[after : None if limit is None else after + limit]

    @effect
    def get(self, session: str, id: str, after: int = 0) -> Record | None:
        position = (log := self._log(session)).positions.get(id, 0)
        return log.records[position - 1] if position > after else None

    @effect
    def search(
        self, session: str, query: str, after: int, limit: int
    ) -> Effect[list[str], StoreError]:
        return index.search(self._log(session), query, after, limit)

    @effect
    def save(self, view: View) -> None:
        self._log(view.info.id).snapshot = view

    @effect
    def load(self, session: str) -> View | None:
        return self._log(session).snapshot

    @effect
    def delete(self, session: str) -> None:
        if (top := self._logs.get(session)) is None:
            return
        for id in list(self._trees[top.info.root]):
            if session in (id, top.info.root) or id.startswith(f"{session}/"):
                del self._logs[id], self._trees[top.info.root][id]
                self._claims.pop(id, None)
        if not self._trees[top.info.root]:
            del self._trees[top.info.root]

    @effect
    def remember(self, workspace: str, facts: Sequence[str]) -> None:
        self._facts.setdefault(workspace, {}).update(dict.fromkeys(facts))

    @effect
    def facts(self, workspace: str, limit: int) -> list[str]:
        return list(itertools.islice(reversed(self._facts.get(workspace, {})), limit))

    @effect
    def forget(self, workspace: str, facts: Sequence[str]) -> None:
        for fact in facts:
            self._facts.get(workspace, {}).pop(fact, None)
