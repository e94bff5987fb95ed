"""A store that lasts as long as the object does."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence

from attrs import Factory, define, evolve

from effectagent.adapters.stores import busy, not_found
from effectagent.domain import Record, SessionInfo, StoreError, View
from effectagent.kernel import Effect, effect, fail, succeed
from effectagent.kernel.effects import T
from effectagent.rules.search import query_terms, searchable, terms


@define
class _Log:
    info: SessionInfo
    records: list[Record] = Factory(list)
    positions: dict[str, int] = Factory(dict)
    snapshot: View | None = None
    # Built at the first search: for each term, how often each position has it.
    postings: dict[str, dict[int, int]] = Factory(dict)
    lengths: list[int] = Factory(list)

    def described(self) -> SessionInfo:
        return evolve(self.info, updated=self.records[-1].time) if self.records else self.info

    def search(self, query: str, after: int, limit: int) -> list[str]:
        for record in self.records[len(self.lengths) :]:
            found = terms(searchable(record.entry))
            self.lengths.append(len(found))
            for term, count in Counter(found).items():
                self.postings.setdefault(term, {})[len(self.lengths)] = count
        wanted = query_terms(query)
        average = sum(self.lengths) / max(len(self.lengths), 1)
        scores: dict[int, float] = {}
        matched: Counter[int] = Counter()
        for term in wanted:  # BM25, with the constants of SQLite's.
            places = self.postings.get(term, {})
            rarity = math.log(1 + (len(self.lengths) - len(places) + 0.5) / (len(places) + 0.5))
            for at, count in places.items():
                if at > after:
                    norm = count + 1.2 * (0.25 + 0.75 * self.lengths[at - 1] / average)
                    scores[at] = scores.get(at, 0) + rarity * count / norm
                    matched[at] += 1
        best = sorted(scores, key=lambda at: (matched[at] < len(wanted), -scores[at]))
        return [self.records[at - 1].id for at in best[:limit]]


@define
class MemoryStore:
    _logs: dict[str, _Log] = Factory(dict)
    _facts: dict[str, dict[str, None]] = Factory(dict)
    _claims: dict[str, str] = Factory(dict)
    _serials: itertools.count[int] = Factory(itertools.count)

    def reopened(self) -> MemoryStore:
        """The same data as a new process would find it: every earlier writer is dead."""
        return MemoryStore(self._logs, self._facts, {}, self._serials)

    def _with(self, session: str, use: Callable[[_Log], T]) -> Effect[T, StoreError]:
        log = self._logs.get(session)
        return fail(not_found(session)) if log is None else succeed(use(log))

    @effect
    def create(self, info: SessionInfo) -> bool:
        log = _Log(info)
        return self._logs.setdefault(info.id, log) is log

    @effect
    def find(self, session: str) -> Effect[SessionInfo, StoreError]:
        return self._with(session, _Log.described)

    @effect
    def sessions(self, root: str | None = None) -> list[SessionInfo]:
        logs = self._logs.values()
        if root is None:
            return [log.described() for log in logs if log.info.parent is None]
        return [log.described() for log in logs if log.info.root == root]

    @effect
    def claim(self, session: str, force: bool = False) -> Effect[str, StoreError]:
        if session not in self._logs:
            return fail(not_found(session))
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
            return fail(not_found(session))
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
            return fail(not_found(session))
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
        return self._with(session, lambda log: log.search(query, after, limit))

    @effect
    def save(self, view: View) -> Effect[None, StoreError]:
        return self._with(view.info.id, lambda log: setattr(log, "snapshot", view))

    @effect
    def load(self, session: str) -> Effect[View | None, StoreError]:
        return self._with(session, lambda log: log.snapshot)

    @effect
    def delete(self, session: str) -> None:
        self._logs.pop(session, None)
        self._claims.pop(session, None)

    @effect
    def remember(self, workspace: str, facts: Sequence[str]) -> None:
        self._facts.setdefault(workspace, {}).update(dict.fromkeys(facts))

    @effect
    def facts(self, workspace: str, limit: int) -> list[str]:
        return list(itertools.islice(reversed(self._facts.get(workspace, {})), limit))
