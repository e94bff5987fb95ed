"""The SQLite store. Each append is one transaction; the search index catches up when searched."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from attrs import evolve, frozen

from effectagent.adapters import codec
from effectagent.adapters.stores import busy, not_found
from effectagent.adapters.stores.sqlite_file import Database
from effectagent.domain import Record, SessionInfo, StoreError, View
from effectagent.domain.messages import clean
from effectagent.kernel import Do, Effect, effect, sleep
from effectagent.rules.search import query_terms, searchable, terms

_SPAN = 1 << 32
_INDEX_BATCH = 200
_OWN = f"entries.n BETWEEN sessions.n << 32 AND (sessions.n << 32) + {_SPAN - 1}"
_LAST = f"FROM entries WHERE {_OWN} ORDER BY entries.n DESC LIMIT 1"
_DESCRIBE = f"SELECT info, (SELECT time {_LAST}) FROM sessions"
_LOCATE = f"SELECT n << 32, claim, (SELECT entries.n {_LAST}) FROM sessions WHERE id = ?"


def _locate(db: Connection, session: str) -> tuple[int, str | None, int]:
    """The number before the session's first entry, its claim, and its length."""
    if (row := db.execute(_LOCATE, (clean(session),)).fetchone()) is None:
        raise not_found(session)
    return row[0], row[1], (row[2] or row[0]) - row[0]


def _read(db: Connection, base: int, after: int, limit: int | None = None) -> list[Record]:
    query = "SELECT id, entry, time, tokens FROM entries WHERE n > ? AND n < ? ORDER BY n LIMIT ?"
    rows = db.execute(query, (base + after, base + _SPAN, -1 if limit is None else limit))
    return [_record(row) for row in rows]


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

    def create(self, info: SessionInfo) -> Effect[bool, StoreError]:
        query = "INSERT OR IGNORE INTO sessions (id, root, info) VALUES (?, ?, ?)"
        row = info.id, info.root, codec.encode(info)
        return self._database.transact(lambda db: db.execute(query, row).rowcount == 1, write=True)

    def find(self, session: str) -> Effect[SessionInfo, StoreError]:
        def find(db: Connection) -> SessionInfo:
            _locate(db, session)
            return _info(db.execute(f"{_DESCRIBE} WHERE id = ?", (session,)).fetchone())

        return self._database.transact(find)

    def sessions(self, root: str | None = None) -> Effect[list[SessionInfo], StoreError]:
        test, values = ("root = id", ()) if root is None else ("root = ?", (clean(root),))
        query = f"{_DESCRIBE} WHERE {test} ORDER BY n"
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
            query = "UPDATE sessions SET claim = NULL WHERE id = ? AND claim = ?"
            db.execute(query, (clean(session), claim))

        return self._database.transact(release, write=True)

    def append(
        self, session: str, records: Sequence[Record], after: int, claim: str | None
    ) -> Effect[list[Record], StoreError]:
        def append(db: Connection) -> list[Record]:
            base, held, length = _locate(db, session)
            if claim is not None and claim != held:
                raise busy(session)
            end = length
            for record in records:
                entry = codec.encode_entry(record.entry)
                row = base + end + 1, record.id, record.time, record.tokens, entry
                end += db.execute("INSERT OR IGNORE INTO entries VALUES (?,?,?,?,?)", row).rowcount
            alone = length == after and end - length == len(records)
            return list(records) if alone else _read(db, base, after)

        return self._database.transact(append, write=True)

    def read(
        self, session: str, after: int = 0, limit: int | None = None
    ) -> Effect[list[Record], StoreError]:
        def read(db: Connection) -> list[Record]:
            base, _, length = _locate(db, session)
            return _read(db, base, after, limit) if length > after else []

        return self._database.transact(read)

    def get(self, session: str, id: str, after: int = 0) -> Effect[Record | None, StoreError]:
        def get(db: Connection) -> Record | None:
            base, _, _ = _locate(db, session)
            query = "SELECT id, entry, time, tokens, n FROM entries WHERE n >> 32 = ? AND id = ?"
            row = db.execute(query, (base >> 32, clean(id))).fetchone()
            return _record(row) if row and row[4] > base + after else None

        return self._database.transact(get)

    @effect
    def search(self, session: str, query: str, after: int, limit: int) -> Do[list[str], StoreError]:
        def index(db: Connection) -> bool:
            base, _, _ = _locate(db, session)
            (done,) = db.execute("SELECT indexed FROM sessions WHERE id = ?", (session,)).fetchone()
            records = _read(db, base, done, _INDEX_BATCH)
            texts = enumerate((" ".join(terms(searchable(r.entry))) for r in records), done + 1)
            rows = [(base + position, text) for position, text in texts if text]
            db.executemany("INSERT INTO search (rowid, terms) VALUES (?, ?)", rows)
            db.execute(
                "UPDATE sessions SET indexed = ? WHERE id = ?", (done + len(records), session)
            )
            return len(records) == _INDEX_BATCH

        def search(db: Connection) -> list[str]:
            base, _, _ = _locate(db, session)
            quoted = [f'"{term}"' for term in query_terms(query)]  # No term holds a quote.
            statement = (
                "SELECT id FROM search JOIN entries ON n = search.rowid WHERE search MATCH ? "
                "AND search.rowid > ? AND search.rowid < ? ORDER BY bm25(search) LIMIT ?"
            )
            found: dict[str, None] = {}
            for match in dict.fromkeys((" AND ".join(quoted), " OR ".join(quoted))):
                if match and len(found) < limit:
                    rows = db.execute(statement, (match, base + after, base + _SPAN, limit))
                    found |= dict.fromkeys(id for (id,) in rows)
            return list(found)[:limit]

        while (yield from self._database.transact(index, write=True)):
            yield from sleep(0)
        return (yield from self._database.transact(search))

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
        def delete(db: Connection) -> None:
            query = "DELETE FROM sessions WHERE id = ? RETURNING n, indexed"
            for n, indexed in db.execute(query, (clean(session),)).fetchall():
                db.execute("DELETE FROM entries WHERE n >> 32 = ?", (n,))
                db.execute("DELETE FROM snapshots WHERE session = ?", (n,))
                if indexed:  # An index with no content cannot drop single rows. It will catch up.
                    db.execute("INSERT INTO search (search) VALUES ('delete-all')")
                    db.execute("UPDATE sessions SET indexed = 0")

        return self._database.transact(delete, write=True)

    def remember(self, workspace: str, facts: Sequence[str]) -> Effect[None, StoreError]:
        def remember(db: Connection) -> None:
            query = "INSERT OR IGNORE INTO facts (workspace, fact) VALUES (?, ?)"
            db.executemany(query, [(workspace, fact) for fact in facts])

        return self._database.transact(remember, write=True)

    def facts(self, workspace: str, limit: int) -> Effect[list[str], StoreError]:
        query = "SELECT fact FROM facts WHERE workspace = ? ORDER BY n DESC LIMIT ?"
        return self._database.transact(
            lambda db: [fact for (fact,) in db.execute(query, (workspace, limit))]
        )
