"""The Postgres store. A session's row orders its writers; the index catches up when searched."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from attrs import evolve, frozen

from effectagent.backends import codec
from effectagent.backends.stores import busy, index
from effectagent.backends.stores.postgres_claims import Claims
from effectagent.backends.stores.postgres_pool import Connection, Pool, escape
from effectagent.domain import Record, SessionInfo, SessionNotFound, StoreError, View
from effectagent.features.recall.search import Matches, Query, matches
from effectagent.kernel import Effect, effect, shield, succeed

_DESCRIBE = "SELECT info, updated FROM effectagent_sessions"
# No row means no session, and a row of nulls no entry.
_ENTRIES = """
SELECT e.* FROM effectagent_sessions s LEFT JOIN LATERAL (
    SELECT id, entry, time, tokens, position FROM effectagent_entries
    WHERE session = s.n AND position > %s::bigint {}) e ON true
WHERE s.id = %s ORDER BY position
"""
_READ = _ENTRIES.format("ORDER BY position LIMIT %s")
_GET = _ENTRIES.format("AND id = %s")
# Adds nothing unless the log is as long as expected, the claim holds, and every id is new.
_APPEND = """
WITH new AS (
    SELECT * FROM unnest(
        %(ids)b::text[], %(entries)b::text[], %(times)b::float[], %(tokens)b::integer[]
    ) WITH ORDINALITY AS new (id, entry, time, tokens, number)
), grown AS (
    UPDATE effectagent_sessions s SET length = length + %(count)s, updated = %(time)s
    WHERE id = %(session)s AND length = %(length)s::bigint
    AND (%(claim)s::text IS NULL OR claim = %(claim)s)
    AND NOT EXISTS (SELECT FROM new, LATERAL (
        SELECT FROM effectagent_entries WHERE id = new.id AND session = s.n LIMIT 1) known)
    RETURNING n
)
INSERT INTO effectagent_entries
SELECT n, %(length)s::bigint + number, id, entry, time, tokens FROM grown, new
"""
_DELETE = """
DELETE FROM effectagent_sessions
WHERE root = (SELECT root FROM effectagent_sessions WHERE id = %(id)s)
AND (%(id)s IN (id, root) OR starts_with(id, %(id)s || '/'))
"""
# The entries that start within so many bytes. `octet_length` does not read a large value.
_UNINDEXED = """
SELECT id, entry, time, tokens FROM (
    SELECT *, sum(octet_length(entry)) OVER (ORDER BY position) - octet_length(entry) AS start
    FROM effectagent_entries WHERE session = %(n)s AND position BETWEEN %(next)s AND %(next)s + 999
) sized WHERE start < %(bytes)s ORDER BY position
"""


def _unescape(text: str) -> str:
    return codec.decode(f'"{text}"', str) if "\\" in text else text


def _locate(db: Connection, session: str, lock: str = "") -> Any:
    """The session's number, claim and length."""
    query = f"SELECT n, claim, length FROM effectagent_sessions WHERE id = %s {lock}"
    if (row := db.one(query, (escape(session),))) is None:
        raise SessionNotFound.of(session)
    return row


def _records(db: Connection, query: str, session: str, after: int, value: object) -> list[Record]:
    if not (rows := db.execute(query, (after, value, escape(session))).fetchall()):
        raise SessionNotFound.of(session)
    return [_record(*row) for *row, position in rows if position]


def _record(id: str, entry: str, time: float, tokens: int) -> Record:
    return Record(_unescape(id), codec.decode_entry(entry), time, tokens)


def _insert(
    db: Connection, session: str, records: Sequence[Record], length: int, claim: str | None
) -> bool:
    if not records or len({record.id for record in records}) < len(records):
        return False
    values = {
        "ids": [escape(record.id) for record in records],
        "entries": [codec.encode_entry(record.entry) for record in records],
        "times": [float(record.time) for record in records],
        "tokens": [record.tokens for record in records],
        "count": len(records),
        "length": length,
        "session": escape(session),
        "claim": claim,
        "time": records[-1].time,
    }
    return db.execute(_APPEND, values).rowcount > 0


def _info(row: Any) -> SessionInfo:
    info: SessionInfo = codec.decode(row[0], SessionInfo)
    return info if row[1] is None else evolve(info, updated=row[1])


@contextmanager
def open_postgres(url: str) -> Iterator[PostgresStore]:
    with closing(Pool(url)) as pool, closing(Claims(pool)) as claims:
        yield PostgresStore(pool, claims)


@frozen
class PostgresStore:
    _pool: Pool
    _claims: Claims

    @effect
    def create(self, info: SessionInfo) -> Effect[bool, StoreError]:
        query = (
            "INSERT INTO effectagent_sessions (id, root, info, owner, created) "
            "VALUES (%s, %s, %s, %s, %s) ON CONFLICT DO NOTHING"
        )
        id, text = escape(info.id), codec.encode(info)
        row = id, escape(info.root), text, info.owner and escape(info.owner), info.created
        tries = itertools.count()

        def create(db: Connection) -> bool:
            again = next(tries) > 0  # The first try may have worked, with its answer lost.
            if db.execute(query, row).rowcount:
                return True
            ours = "SELECT FROM effectagent_sessions WHERE id = %s AND info = %s"
            return again and db.one(ours, (id, text)) is not None

        return self._pool.run(create)

    def find(self, session: str) -> Effect[SessionInfo, StoreError]:
        def find(db: Connection) -> SessionInfo:
            if (row := db.one(f"{_DESCRIBE} WHERE id = %s", (escape(session),))) is None:
                raise SessionNotFound.of(session)
            return _info(row)

        return self._pool.run(find)

    def sessions(self, root: str | None = None) -> Effect[list[SessionInfo], StoreError]:
        test, values = ("root = id", ()) if root is None else ("root = %s", (escape(root),))
        query = f"{_DESCRIBE} WHERE {test} ORDER BY n"
        return self._pool.run(lambda db: list(map(_info, db.execute(query, values))))

    def newest(
        self, owner: str | None, limit: int, before: tuple[float, str] | None = None
    ) -> Effect[list[SessionInfo], StoreError]:
        created, id = before or (math.inf, "")
        whose = "" if owner is None else "AND owner = %(owner)s"
        query = (
            f"{_DESCRIBE} WHERE root = id {whose} AND (created, id) < (%(created)s, %(id)s) "
            "ORDER BY created DESC, id DESC LIMIT %(n)s"
        )
        values = {"owner": escape(owner or ""), "created": created, "id": escape(id), "n": limit}
        return self._pool.run(lambda db: list(map(_info, db.execute(query, values))))

    def claim(self, session: str, force: bool = False) -> Effect[str, StoreError]:
        # Abandoned, it would leave a claim that nobody ends.
        return shield(self._claims.take(session, force))

    def release(self, session: str, claim: str) -> Effect[None, StoreError]:
        return self._claims.end(session, claim)

    def append(
        self, session: str, records: Sequence[Record], after: int, claim: str | None
    ) -> Effect[list[Record], StoreError]:
        def append(db: Connection) -> list[Record]:
            if _insert(db, session, records, after, claim):  # Nearly always: one round trip.
                return list(records)
            with db.transaction():
                n, held, length = _locate(db, session, "FOR NO KEY UPDATE")
                if claim is not None and length < after:  # As after a failover to a late replica.
                    raise StoreError(f"the database has lost the end of {session}: resume it")
                if claim is not None and claim != held:
                    # Someone took us for dead. If they have left, and wrote nothing, we go on.
                    if held or length > after or not self._claims.was_cut_off(claim, n):
                        raise busy(session)
                    db.execute(
                        "UPDATE effectagent_sessions SET claim = %s WHERE n = %s", (claim, n)
                    )
                new: dict[str, Record] = {}
                for record in records:
                    new.setdefault(escape(record.id), record)
                query = "SELECT id FROM effectagent_entries WHERE session = %s AND id = ANY(%s)"
                for (id,) in db.execute(query, (n, list(new))):
                    del new[id]
                _insert(db, session, list(new.values()), length, claim)
            return _records(db, _READ, session, after, None)

        return self._pool.run(append)

    def sync(self) -> Effect[None, StoreError]:
        return succeed(None)  # A commit has waited for the disk.

    def read(
        self, session: str, after: int = 0, limit: int | None = None
    ) -> Effect[list[Record], StoreError]:
        return self._pool.run(lambda db: _records(db, _READ, session, after, limit))

    def get(self, session: str, id: str, after: int = 0) -> Effect[Record | None, StoreError]:
        found = self._pool.run(lambda db: _records(db, _GET, session, after, escape(id)))
        return found.map(lambda records: records[0] if records else None)

    def search(
        self, session: str, query: str, after: int, limit: int
    ) -> Effect[list[str], StoreError]:
        return self._pool.run(lambda db: _locate(db, session)[0]).bind(
            lambda n: index.search(_Index(self._pool, n), query, after, limit)
        )

    def save(self, view: View) -> Effect[None, StoreError]:
        def save(db: Connection) -> None:
            db.execute(
                "INSERT INTO effectagent_snapshots VALUES (%s, %s) "
                "ON CONFLICT (session) DO UPDATE SET view = excluded.view",
                (_locate(db, view.info.id)[0], codec.encode_view(view)),
            )

        return self._pool.run(save)

    def load(self, session: str) -> Effect[View | None, StoreError]:
        def load(db: Connection) -> View | None:
            query = "SELECT view FROM effectagent_snapshots WHERE session = %s"
            row = db.one(query, (_locate(db, session)[0],))
            return codec.decode_view(row[0]) if row else None

        return self._pool.run(load)

    def delete(self, session: str) -> Effect[None, StoreError]:
        return self._pool.run(lambda db: db.execute(_DELETE, {"id": escape(session)}).close())

    def remember(self, workspace: str, facts: Sequence[str]) -> Effect[None, StoreError]:
        # Unique by digest, since an index refuses a long value. One fact a transaction, since two
        # writers with the same facts in another order would deadlock.
        def remember(db: Connection) -> None:
            for fact in facts:
                row = escape(workspace), escape(fact)
                db.execute(
                    "INSERT INTO effectagent_facts (workspace, fact, digest) VALUES (%s, %s, %s) "
                    "ON CONFLICT DO NOTHING",
                    (*row, hashlib.sha256("\0".join(row).encode()).digest()),
                )

        return self._pool.run(remember)

    def forget(self, workspace: str, facts: Sequence[str]) -> Effect[None, StoreError]:
        query = "DELETE FROM effectagent_facts WHERE workspace = %s AND fact = ANY(%s)"
        values = escape(workspace), list(map(escape, facts))
        return self._pool.run(lambda db: db.execute(query, values).close())

    def facts(self, workspace: str, limit: int) -> Effect[list[str], StoreError]:
        query = "SELECT fact FROM effectagent_facts WHERE workspace = %s ORDER BY n DESC LIMIT %s"
        values = escape(workspace), limit
        return self._pool.run(lambda db: [_unescape(fact) for (fact,) in db.execute(query, values)])


@frozen
class _Index:
    """It names its session by number, since an id can be deleted and used again meanwhile."""

    pool: Pool
    n: int

    def unindexed(self) -> Effect[tuple[int, list[Record]], StoreError]:
        def unindexed(db: Connection) -> tuple[int, list[Record]]:
            query = (
                "SELECT max(position) FROM effectagent_terms WHERE session = %s AND remaining = 0"
            )
            done = db.one(query, (self.n,))[0] or 0
            values = {"n": self.n, "next": done + 1, "bytes": index.READ_BYTES}
            return done, [_record(*row) for row in db.execute(_UNINDEXED, values)]

        return self.pool.run(unindexed)

    def add(self, rows: Sequence[index.Row]) -> Effect[None, StoreError]:
        query = """
        INSERT INTO effectagent_terms SELECT n, new.* FROM effectagent_sessions, unnest(
            %b::integer[], %b::integer[], %b::text[], %b::integer[], %b::text[]) new
        WHERE n = %s ON CONFLICT DO NOTHING
        """
        columns = zip(*(row._replace(id=escape(row.id)) for row in rows), strict=True)
        values = (*map(list, columns), self.n)
        return self.pool.run(lambda db: db.execute(query, values).close())

    def scan(self, low: int, high: int, wanted: Query) -> Effect[Matches, StoreError]:
        def scan(db: Connection) -> Matches:
            query = (
                "SELECT id, size, terms FROM effectagent_terms "
                "WHERE session = %s AND position > %s AND position <= %s ORDER BY position"
            )
            rows = db.execute(query, (self.n, low, high))
            return matches(((_unescape(id), n, terms) for id, n, terms in rows), wanted)

        return self.pool.run(scan)
