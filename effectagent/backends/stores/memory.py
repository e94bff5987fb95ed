"""A store that lasts as long as the object does."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from attrs import Factory, define, evolve

from effectagent.backends.stores import busy, index
from effectagent.domain import Record, SessionInfo, SessionNotFound, StoreError, View
from effectagent.features.recall.search import Matches, Query, matches
from effectagent.kernel import Effect, blocking, effect, fail, succeed
from effectagent.kernel.effects import T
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

    def _with(self, session: str, use: Callable[[_Log], T]) -> Effect[T, StoreError]:
        log = self._logs.get(session)
        return fail(SessionNotFound.of(session)) if log is None else succeed(use(log))

    @effect
    def create(self, info: SessionInfo) -> bool:
        log = _Log(info)
        if self._logs.setdefault(info.id, log) is not log:
            return False
        self._trees.setdefault(info.root, {})[info.id] = log
        return True

    @effect
    def find(self, session: str) -> Effect[SessionInfo, StoreError]:
        return self._with(session, _Log.described)

    @effect
    def sessions(self, root: str | None = None) -> list[SessionInfo]:
        if root is None:
            return [log.described() for log in self._logs.values() if log.info.parent is None]
        return [log.described() for log in self._trees.get(root, {}).values()]

    @effect
    def claim(self, session: str, force: bool = False) -> Effect[str, StoreError]:
        if session not in self._logs:
            return fail(SessionNotFound.of(session))
        if session in self._claims and not force:
            return fail(busy(session))
        claim = self._claims[session] = f"claim-{next(self._serials)}"
        return succeed(claim)

    @effect
    def release(self, session: str, claim: str) -> None:
        if self._claims.get(session) == claim:
            del self._claims[session]

    @effect
    def append(
        self, session: str, records: Sequence[Record], after: int, claim: str | None
    ) -> Effect[list[Record], StoreError]:
        if (log := self._logs.get(session)) is None:
            return fail(SessionNotFound.of(session))
        if claim is not None and claim != self._claims.get(session):
            return fail(busy(session))
        for record in records:
            if record.id not in log.positions:
                log.records.append(record)
                log.positions[record.id] = len(log.records)
        return succeed(log.records[after:])

    @effect
    def read(
        self, session: str, after: int = 0, limit: int | None = None
    ) -> Effect[list[Record], StoreError]:
        if (log := self._logs.get(session)) is None:
            return fail(SessionNotFound.of(session))
        return succeed(log.records[after : None if limit is None else after + limit])

    @effect
    def get(self, session: str, id: str, after: int = 0) -> Effect[Record | None, StoreError]:
        def get(log: _Log) -> Record | None:
            position = log.positions.get(id, 0)
            return log.records[position - 1] if position > after else None

        return self._with(session, get)

    @effect
    def search(
        self, session: str, query: str, after: int, limit: int
    ) -> Effect[list[str], StoreError]:
        log = self._logs.get(session)
        return (
            fail(SessionNotFound.of(session))
            if log is None
            else index.search(log, query, after, limit)
        )

    @effect
    def save(self, view: View) -> Effect[None, StoreError]:
        return self._with(view.info.id, lambda log: setattr(log, "snapshot", view))

    @effect
    def load(self, session: str) -> Effect[View | None, StoreError]:
        return self._with(session, lambda log: log.snapshot)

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
