"""The SQLite store. Each append is one transaction; the search index catches up when searched."""

from __future__ import annotations

import functools
import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from attrs import Factory, evolve, frozen

from effectagent.backends import codec
from effectagent.backends.stores import HEAVY_TOKENS, busy, index
from effectagent.backends.stores.sqlite_file import RUN_SECONDS, Database
from effectagent.domain import Record, SessionInfo, SessionNotFound, StoreError, View
from effectagent.domain.log import Configured, Replied
from effectagent.domain.messages import clean
from effectagent.features.recall.search import Matches, Query, matches
from effectagent.kernel import Do, Effect, effect, service, succeed
from effectagent.kernel.calls import Scheduler

_SPAN = 1 << 32
_MANY = 100
_OWN = f"entries.n BETWEEN sessions.n << 32 AND (sessions.n << 32) + {_SPAN - 1}"
_LAST = f"FROM entries WHERE {_OWN} ORDER BY entries.n DESC LIMIT 1"
_DESCRIBE = f"SELECT info, (SELECT time {_LAST}) FROM sessions"
_LOCATE = f"SELECT n << 32, claim, (SELECT entries.n {_LAST}) FROM sessions WHERE id = ?"
_RECORD = "id, CAST(entry AS BLOB), time, tokens"
_INSERT = "INSERT OR IGNORE INTO entries VALUES (?, ?, ?, ?, CAST(? AS TEXT))"
_DELETE = """
DELETE FROM sessions WHERE id = :id OR root = :id OR (id >= :id || '/' AND id < :id || '0'
AND +root = (SELECT root FROM sessions WHERE id = :id)) RETURNING n, root
"""
# A log that has only these kinds of entry, and ends in an answer that needs no check, is done.
_PLAIN = (
    "configured began briefed changed prompted nudged replied started returned asked answered "
    "granted refused marked unmarked hidden summarized spent ended suspended unknown"
)
_PLAINLY_DONE = f"""
WITH kinds AS (
    SELECT n, substr(entry, 10, instr(substr(entry, 10, 30), '"') - 1) AS kind FROM entries
), logs AS (
    SELECT n >> 32 AS n, max(n) AS last, max(iif(kind = 'configured', n, 0)) AS settings,
    sum(kind = 'replied') AS steps FROM kinds GROUP BY n >> 32
    HAVING min(instr(' {_PLAIN} ', ' ' || kind || ' ')))
SELECT s.id, steps, c.entry, e.entry, e.n - (s.n << 32) FROM logs JOIN sessions s USING (n)
JOIN entries c ON c.n = settings JOIN entries e ON e.n = last
WHERE s.root = s.id AND e.entry LIKE '{{"type":"replied"%'
"""


def _range(base: int) -> tuple[int, int]:
    return base, base + _SPAN - 1


def _locate(db: Connection, session: str) -> tuple[int, str | None, int]:
    """The number before the session's first entry, its claim, and its length."""
    if (row := db.execute(_LOCATE, (clean(session),)).fetchone()) is None:
        raise SessionNotFound.of(session)
    return row[0], row[1], (row[2] or row[0]) - row[0]


def _read(db: Connection, base: int, after: int, limit: int | None = None) -> list[Record]:
    query = f"SELECT {_RECORD} FROM entries WHERE n > ? AND n < ? ORDER BY n LIMIT ?"
    rows = db.execute(query, (base + after, base + _SPAN, -1 if limit is None else limit))
    return [_record(row) for row in rows]


def _is_heavy(db: Connection, base: int, after: int, limit: int | None) -> bool:
    """Whether these entries would hold up the loop. One with no text still costs something."""
    query = "SELECT total(tokens + 300) FROM entries WHERE n > ? AND n <= ?"
    end = base + min(_SPAN - 1, _SPAN if limit is None else after + limit)
    return bool(db.execute(query, (base + after, end)).fetchone()[0] > HEAVY_TOKENS)


def _record(row: Any) -> Record:
    return Record(row[0], codec.decode_entry(row[1]), row[2], row[3])


def _info(row: Any) -> SessionInfo:
    info: SessionInfo = codec.decode(row[0], SessionInfo)
    return info if row[1] is None else evolve(info, updated=row[1])


@contextmanager
def open_sqlite(path: str | Path) -> Iterator[SqliteStore]:
    with closing(Database(path)) as database:
        yield SqliteStore(database)


@frozen
class SqliteStore:
    _database: Database
    _unreleased: dict[str, str] = Factory(dict)  # Claims that a lock kept us from ending.

    def create(self, info: SessionInfo) -> Effect[bool, StoreError]:
        query = "INSERT OR IGNORE INTO sessions (id, root, owner, created, info) VALUES (?,?,?,?,?)"
        row = info.id, info.root, info.owner, info.created, codec.encode(info)
        return self._database.transact(lambda db: db.execute(query, row).rowcount == 1, write=True)

    def find(self, session: str) -> Effect[SessionInfo, StoreError]:
        def find(db: Connection) -> SessionInfo:
            row = db.execute(f"{_DESCRIBE} WHERE id = ?", (clean(session),)).fetchone()
            if row is None:
                raise SessionNotFound.of(session)
            return _info(row)

        return self._database.transact(find)

    def sessions(self, root: str | None = None) -> Effect[list[SessionInfo], StoreError]:
        test, values = ("root = id", ()) if root is None else ("root = ?", (clean(root),))
        query = f"{_DESCRIBE} WHERE {test} ORDER BY n"
        run = self._database.aside if root is None else self._database.transact
        return run(lambda db: list(map(_info, db.execute(query, values))))

    def plainly_done(self) -> Effect[dict[str, tuple[str, int]], StoreError]:
        """The model and the count of replies of each session that needs no fold to be listed."""
        decode: Callable[[str, type], Configured] = functools.cache(codec.decode)  # Few differ.

        def find(db: Connection) -> Iterator[tuple[str, tuple[str, int]]]:
            for id, steps, settings, text, length in db.execute(_PLAINLY_DONE):
                last: Replied = codec.decode(text, Replied)
                profile = decode(settings, Configured).profile
                said, waits = last.reply.message, profile.check or profile.reviewed or last.wrap_up
                if said.text.strip() and not (said.calls or waits) and last.seen == length - 1:
                    yield id, (profile.model, steps)

        return self._database.aside(lambda db: dict(find(db)))

    def newest(
        self, owner: str | None, limit: int, before: tuple[float, str] | None = None
    ) -> Effect[list[SessionInfo], StoreError]:
        created, id = before or (math.inf, "")
        whose = "" if owner is None else "AND owner = :owner"
        query = (
            f"{_DESCRIBE} WHERE root = id {whose} AND (created, id) < (:created, :id) "
            "ORDER BY created DESC, id DESC LIMIT :limit"
        )
        values = {"owner": clean(owner or ""), "created": created, "id": clean(id), "limit": limit}
        return self._database.transact(lambda db: list(map(_info, db.execute(query, values))))

    def claim(self, session: str, force: bool = False) -> Effect[str, StoreError]:
        def claim(db: Connection) -> str:
            _, held, _ = _locate(db, session)
            if held and not force and self._database.is_alive(held.partition(":")[0]):
                raise busy(session)
            claim = f"{self._database.writer()}:{secrets.token_hex(4)}"
            db.execute("UPDATE sessions SET claim = ? WHERE id = ?", (claim, session))
            return claim

        return self._database.transact(claim, write=True)

    def release(self, session: str, claim: str) -> Effect[None, StoreError]:
        def release(db: Connection) -> None:
            query = "UPDATE sessions SET claim = NULL WHERE claim = ? AND id = ?"
            db.executemany(query, self._unreleased.items())
            db.commit()
            self._unreleased.clear()

        def begin(_: None) -> Effect[None, StoreError]:
            self._unreleased[claim] = clean(session)
            return self._database.transact(release, write=True)

        return succeed(None).bind(begin)

    def append(
        self, session: str, records: Sequence[Record], after: int, claim: str | None
    ) -> Effect[list[Record], StoreError]:
        def append(db: Connection) -> list[Record]:
            base, held, length = _locate(db, session)
            if claim is not None and claim != held:
                raise busy(session)
            end = length
            for record in records:
                entry = codec.entry_bytes(record.entry)
                row = base + end + 1, record.id, record.time, record.tokens, entry
                end += db.execute(_INSERT, row).rowcount
            alone = length == after and end - length == len(records)
            return list(records) if alone else _read(db, base, after)

        heavy = sum([record.tokens + 300 for record in records]) > HEAVY_TOKENS
        run = self._database.aside if heavy else self._database.transact
        return run(append, write=True, seconds=RUN_SECONDS)

    def sync(self) -> Effect[None, StoreError]:
        return self._database.sync()

    @effect
    def read(
        self, session: str, after: int = 0, limit: int | None = None
    ) -> Do[list[Record], StoreError]:
        def read(db: Connection) -> list[Record]:
            return _read(db, _locate(db, session)[0], after, limit)

        def read_if_light(db: Connection) -> list[Record] | None:
            base, _, _ = _locate(db, session)
            return None if _is_heavy(db, base, after, limit) else _read(db, base, after, limit)

        # Every step asks, and nearly always nothing is new.
        if (yield from self._database.select(lambda db: _locate(db, session)[2])) <= after:
            return []
        records = yield from self._database.transact(read_if_light)
        if records is None:
            return (yield from self._database.aside(read))
        if len(records) >= _MANY:  # Or a caller that reads page after page would never wait.
            yield from service(Scheduler).checkpoint()
        return records

    def get(self, session: str, id: str, after: int = 0) -> Effect[Record | None, StoreError]:
        def get(db: Connection) -> Record | None:
            base, _, _ = _locate(db, session)
            query = f"SELECT {_RECORD}, n FROM entries WHERE n >> 32 = ? AND id = ?"
            row = db.execute(query, (base >> 32, clean(id))).fetchone()
            return _record(row) if row and row[4] > base + after else None

        return self._database.aside(get)

    def search(
        self, session: str, query: str, after: int, limit: int
    ) -> Effect[list[str], StoreError]:
        return self._database.transact(lambda db: _locate(db, session)[0]).bind(
            lambda base: index.search(_Index(self._database, base), query, after, limit)
        )

    def save(self, view: View) -> Effect[None, StoreError]:
        def save(db: Connection) -> None:
            row = _locate(db, view.info.id)[0] >> 32, codec.encode_view(view)
            db.execute("INSERT OR REPLACE INTO snapshots VALUES (?, ?)", row)

        return self._database.transact(save, write=True)

    def load(self, session: str) -> Effect[View | None, StoreError]:
        def load(db: Connection) -> View | None:
            query = "SELECT view FROM snapshots WHERE session = ?"
            row = db.execute(query, (_locate(db, session)[0] >> 32,)).fetchone()
            return codec.decode_view(row[0]) if row else None

        return self._database.transact(load)

    def delete(self, session: str) -> Effect[None, StoreError]:
        def delete(db: Connection) -> bool:
            for n, _ in (rows := db.execute(_DELETE, {"id": clean(session)}).fetchall()):
                db.execute("DELETE FROM entries WHERE n >> 32 = ?", (n,))
                db.execute("DELETE FROM terms WHERE n BETWEEN ? AND ?", _range(n << 32))
                db.execute("DELETE FROM snapshots WHERE session = ?", (n,))
            return any(root == clean(session) for _, root in rows)

        # The WAL has copies. Emptying it waits for the disk, so a tree does it once, with its root.
        flush, deleted = self._database.flush("TRUNCATE"), self._database.aside(delete, write=True)
        return deleted.bind(lambda is_root: flush if is_root else succeed(None))

    def remember(self, workspace: str, facts: Sequence[str]) -> Effect[None, StoreError]:
        def remember(db: Connection) -> None:
            query = "INSERT OR IGNORE INTO facts (workspace, fact) VALUES (?, ?)"
            db.executemany(query, [(workspace, fact) for fact in facts])

        return self._database.transact(remember, write=True)

    def forget(self, workspace: str, facts: Sequence[str]) -> Effect[None, StoreError]:
        query = "DELETE FROM facts WHERE workspace = ? AND fact = ?"
        rows = [(workspace, fact) for fact in facts]
        deleted = self._database.transact(lambda db: db.executemany(query, rows), write=True)
        return deleted.bind(lambda _: self._database.flush("TRUNCATE"))  # The WAL has copies.

    def facts(self, workspace: str, limit: int) -> Effect[list[str], StoreError]:
        query = "SELECT fact FROM facts WHERE workspace = ? ORDER BY n DESC LIMIT ?"
        return self._database.transact(
            lambda db: [fact for (fact,) in db.execute(query, (workspace, limit))]
        )


@frozen
class _Index:
    """It names its session by number, since an id can be deleted and used again meanwhile."""

    database: Database
    base: int

    def unindexed(self) -> Effect[tuple[int, list[Record]], StoreError]:
        def unindexed(db: Connection) -> tuple[int, list[Record]]:
            query = "SELECT max(n) FROM terms WHERE n BETWEEN ? AND ? AND remaining = 0"
            done = db.execute(query, _range(self.base)).fetchone()[0] or self.base
            records: list[Record] = []
            size = 0
            query = f"SELECT {_RECORD} FROM entries WHERE n = ?"
            while size < index.READ_BYTES:
                if not (row := db.execute(query, (done + len(records) + 1,)).fetchone()):
                    break
                records.append(_record(row))
                size += len(row[1])
            return done - self.base, records

        return self.database.aside(unindexed)

    def add(self, rows: Sequence[index.Row]) -> Effect[None, StoreError]:
        def add(db: Connection) -> None:
            if db.execute("SELECT 1 FROM sessions WHERE n = ?", (self.base >> 32,)).fetchone():
                values = [(self.base + position, *rest) for position, *rest in rows]
                db.executemany("INSERT OR IGNORE INTO terms VALUES (?,?,?,?,?)", values)

        return self.database.transact(add, write=True, seconds=RUN_SECONDS)

    def scan(self, low: int, high: int, wanted: Query) -> Effect[Matches, StoreError]:
        query = "SELECT id, size, terms FROM terms WHERE n > ? AND n <= ? ORDER BY n"
        span = self.base + low, self.base + high
        return self.database.aside(lambda db: matches(db.execute(query, span), wanted))
