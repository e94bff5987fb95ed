"""The Postgres store. A session's row orders its writers; the index catches up when searched."""

from __future__ import annotations

import hashlib
import json
import secrets
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from attrs import evolve, frozen

from effectagent.adapters import codec
from effectagent.adapters.stores import busy, not_found
from effectagent.adapters.stores.postgres_pool import Connection, Pool
from effectagent.domain import Record, SessionInfo, StoreError, View
from effectagent.domain.messages import clean
from effectagent.kernel import Do, Effect, effect, shield
from effectagent.rules.search import query_terms, searchable, terms

_INDEX_BATCH = 200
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
    SELECT * FROM json_to_recordset(%(rows)s::json)
    AS (number integer, id text, entry text, time double precision, tokens integer)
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
# BM25, with the constants of SQLite's. The planner has no statistics of a fresh index, so it is
# left no join that it could make quadratic.
_SEARCH = """
WITH totals AS MATERIALIZED (
    SELECT count(*) AS entries, avg(size)::float AS average
    FROM effectagent_terms WHERE session = %(n)s
), hits AS (
    SELECT position, size, (counts -> term)::float AS times,
        count(*) OVER (PARTITION BY term) AS places
    FROM effectagent_terms, unnest(%(terms)s::text[]) term
    WHERE session = %(n)s AND counts ?| %(terms)s::text[] AND counts ? term
), best AS (
    SELECT position, count(*) < cardinality(%(terms)s::text[]) AS lacking, sum(
        ln(1 + (entries - places + 0.5) / (places + 0.5)::float)
        * times / (times + 1.2 * (0.25 + 0.75 * size / average))) AS score
    FROM hits, totals WHERE position > %(after)s GROUP BY position
    ORDER BY lacking, score DESC, position LIMIT %(limit)s
)
SELECT (SELECT id FROM effectagent_entries WHERE session = %(n)s AND position = best.position)
FROM best ORDER BY lacking, score DESC, position
"""


def _escape(text: str) -> str:
    """As inside a JSON string, since Postgres text cannot hold NUL."""
    return json.dumps(clean(text), ensure_ascii=False)[1:-1]


def _unescape(text: str) -> str:
    return codec.decode(f'"{text}"', str)


def _locate(db: Connection, session: str, lock: str = "") -> Any:
    """The session's number, claim and length."""
    query = f"SELECT n, claim, length FROM effectagent_sessions WHERE id = %s {lock}"
    if (row := db.one(query, (_escape(session),))) is None:
        raise not_found(session)
    return row


def _records(db: Connection, query: str, session: str, after: int, value: object) -> list[Record]:
    if not (rows := db.execute(query, (after, value, _escape(session))).fetchall()):
        raise not_found(session)
    return [
        Record(_unescape(id), codec.decode_entry(entry), time, tokens)
        for id, entry, time, tokens, position in rows
        if position
    ]


def _insert(
    db: Connection, session: str, records: Sequence[Record], length: int, claim: str | None
) -> bool:
    if not records or len({record.id for record in records}) < len(records):
        return False
    rows = [
        {"number": number, "id": _escape(r.id), "time": r.time, "tokens": r.tokens}
        | {"entry": codec.encode_entry(r.entry)}
        for number, r in enumerate(records, 1)
    ]
    values = {"rows": json.dumps(rows, ensure_ascii=False), "count": len(rows), "length": length}
    values |= {"session": _escape(session), "claim": claim, "time": records[-1].time}
    return db.execute(_APPEND, values).rowcount > 0


def _info(row: Any) -> SessionInfo:
    info: SessionInfo = codec.decode(row[0], SessionInfo)
    return info if row[1] is None else evolve(info, updated=row[1])


@contextmanager
def open_postgres(url: str) -> Iterator[PostgresStore]:
    with closing(Pool(url)) as pool:
        yield PostgresStore(pool)


@frozen
class PostgresStore:
    _pool: Pool

    def create(self, info: SessionInfo) -> Effect[bool, StoreError]:
        query = (
            "INSERT INTO effectagent_sessions (id, root, info) VALUES (%s, %s, %s) "
            "ON CONFLICT DO NOTHING"
        )
        row = _escape(info.id), _escape(info.root), codec.encode(info)
        return self._pool.run(lambda db: db.execute(query, row).rowcount == 1)

    def find(self, session: str) -> Effect[SessionInfo, StoreError]:
        def find(db: Connection) -> SessionInfo:
            if (row := db.one(f"{_DESCRIBE} WHERE id = %s", (_escape(session),))) is None:
                raise not_found(session)
            return _info(row)

        return self._pool.run(find)

    def sessions(self, root: str | None = None) -> Effect[list[SessionInfo], StoreError]:
        test, values = ("root = id", ()) if root is None else ("root = %s", (_escape(root),))
        query = f"{_DESCRIBE} WHERE {test} ORDER BY n"
        return self._pool.run(lambda db: list(map(_info, db.execute(query, values))))

    def claim(self, session: str, force: bool = False) -> Effect[str, StoreError]:
        def claim(db: Connection) -> str:
            n, held, _ = _locate(db, session)
            if held and not force and db.is_alive(int(held.partition(":")[0])):
                raise busy(session)
            claim = f"{db.writer}:{secrets.token_hex(4)}"
            query = (
                "UPDATE effectagent_sessions SET claim = %s "
                "WHERE n = %s AND (%s OR claim IS NULL OR claim = %s)"
            )
            if not db.execute(query, (claim, n, force, held)).rowcount:
                raise busy(session)
            return claim

        return shield(self._pool.run(claim))  # Abandoned, it would leave a claim that nobody ends.

    def release(self, session: str, claim: str) -> Effect[None, StoreError]:
        query = "UPDATE effectagent_sessions SET claim = NULL WHERE id = %s AND claim = %s"
        return self._execute(query, _escape(session), claim)

    def append(
        self, session: str, records: Sequence[Record], after: int, claim: str | None
    ) -> Effect[list[Record], StoreError]:
        def append(db: Connection) -> list[Record]:
            if _insert(db, session, records, after, claim):  # Nearly always: one round trip.
                return list(records)
            with db.transaction():
                n, held, length = _locate(db, session, "FOR NO KEY UPDATE")
                if claim is not None and claim != held:
                    raise busy(session)
                new: dict[str, Record] = {}
                for record in records:
                    new.setdefault(_escape(record.id), record)
                query = "SELECT id FROM effectagent_entries WHERE session = %s AND id = ANY(%s)"
                for (id,) in db.execute(query, (n, list(new))):
                    del new[id]
                _insert(db, session, list(new.values()), length, claim)
            return _records(db, _READ, session, after, None)

        return self._pool.run(append)

    def read(
        self, session: str, after: int = 0, limit: int | None = None
    ) -> Effect[list[Record], StoreError]:
        return self._pool.run(lambda db: _records(db, _READ, session, after, limit))

    def get(self, session: str, id: str, after: int = 0) -> Effect[Record | None, StoreError]:
        found = self._pool.run(lambda db: _records(db, _GET, session, after, _escape(id)))
        return found.map(lambda records: records[0] if records else None)

    @effect
    def search(self, session: str, query: str, after: int, limit: int) -> Do[list[str], StoreError]:
        def index(db: Connection) -> bool:
            n, _, _ = _locate(db, session)
            last = "SELECT coalesce(max(position), 0) FROM effectagent_terms WHERE session = %s"
            (done,) = db.one(last, (n,))
            records = _records(db, _READ, session, done, _INDEX_BATCH)
            counts = [Counter(terms(searchable(record.entry))) for record in records]
            db.cursor().executemany(
                "INSERT INTO effectagent_terms VALUES (%s, %s, %s, %s) ON CONFLICT DO NOTHING",
                [
                    (n, position, found.total(), json.dumps(found, ensure_ascii=False))
                    for position, found in enumerate(counts, done + 1)
                ],
            )
            return len(records) == _INDEX_BATCH

        def search(db: Connection) -> list[str]:
            values = {"n": _locate(db, session)[0], "terms": query_terms(query)}
            rows = db.execute(_SEARCH, values | {"after": after, "limit": limit})
            return [_unescape(id) for (id,) in rows]

        while (yield from self._pool.run(index)):
            pass
        return (yield from self._pool.run(search))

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
        return self._execute("DELETE FROM effectagent_sessions WHERE id = %s", _escape(session))

    def remember(self, workspace: str, facts: Sequence[str]) -> Effect[None, StoreError]:
        # Unique by digest, since an index refuses a long value. One fact a transaction, since two
        # writers with the same facts in another order would deadlock.
        def remember(db: Connection) -> None:
            for fact in facts:
                row = _escape(workspace), _escape(fact)
                db.execute(
                    "INSERT INTO effectagent_facts (workspace, fact, digest) VALUES (%s, %s, %s) "
                    "ON CONFLICT DO NOTHING",
                    (*row, hashlib.sha256("\0".join(row).encode()).digest()),
                )

        return self._pool.run(remember)

    def facts(self, workspace: str, limit: int) -> Effect[list[str], StoreError]:
        query = "SELECT fact FROM effectagent_facts WHERE workspace = %s ORDER BY n DESC LIMIT %s"
        values = _escape(workspace), limit
        return self._pool.run(lambda db: [_unescape(fact) for (fact,) in db.execute(query, values)])

    def _execute(self, query: str, *values: object) -> Effect[None, StoreError]:
        return self._pool.run(lambda db: db.execute(query, values).close())
