"""The SQLite store. Each append is one transaction; the search index catches up when searched."""

import functools
import os
import secrets
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from effectagent.backends import codec
from effectagent.backends.stores import busy, sql
from effectagent.backends.stores.sqlite_file import Connection, Database
from effectagent.domain import Record, StoreError
from effectagent.domain.log import Configured, Replied
from effectagent.kernel import Do, Effect, effect, service
from effectagent.kernel.calls import Scheduler

_MANY = 100
_INSERT = "INSERT OR IGNORE INTO entries VALUES (?, ?, ?, ?, CAST(? AS TEXT))"
_WEIGH = f"SELECT total(tokens + {sql.ENTRY_TOKENS}) FROM entries WHERE $span"
_DELETE = """
DELETE FROM sessions WHERE id = :id OR root = :id OR (id >= :id || '/' AND id < :id || '0'
AND +root = (SELECT root FROM sessions WHERE id = :id)) RETURNING n, root = :id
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


class SqliteStore(sql.SqlStore):
    _database: Database
    _remember = "INSERT OR IGNORE INTO facts (workspace, fact) VALUES (:key, :fact)"

    def __init__(self, path: str | Path) -> None:
        self._database = Database(path)
        self._unreleased: dict[str, str] = {}  # Claims that a lock kept us from ending.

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

    def claim(self, session: str, force: bool = False) -> Effect[str, StoreError]:
        def claim(db: Connection) -> str:
            n, held = sql.locate(db, session, "n, claim")
            if held and not force and self._is_alive(held.partition(":")[0]):
                raise busy(session)
            claim = f"{self._writer}:{secrets.token_hex(4)}"
            db.execute("UPDATE sessions SET claim = ? WHERE n = ?", (claim, n))
            return claim

        return self._database.run(claim, write=True)

    @functools.cached_property
    def _writer(self) -> str:
        self._database.enter_context(self._living(name := secrets.token_hex(6)))
        return name

    @contextmanager
    def _living(self, writer: str) -> Iterator[None]:
        """A writer keeps a small database of its own locked, which is portable.

        The system drops that lock when the process dies, so no claim needs a lease.
        """
        with closing(Connection(mark := f"{self._database.path}-writer-{writer}")) as db:
            db.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
            yield
        with suppress(OSError):
            os.remove(mark)

    def _is_alive(self, writer: str) -> bool:
        try:
            with self._living(writer):
                return False
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                raise
            return True

    @effect
    def release(self, session: str, claim: str) -> Effect[None, StoreError]:
        def release(db: Connection) -> None:
            for old, id in self._unreleased.items():
                db.ask(sql.RELEASE, id=id, claim=old)
            db.commit()
            self._unreleased.clear()

        self._unreleased[claim] = session
        return self._database.run(release, write=True)

    def append(
        self, session: str, records: Sequence[Record], after: int, claim: str | None
    ) -> Effect[list[Record], StoreError]:
        def append(db: Connection) -> list[Record]:
            n, held, length = sql.locate(db, session, "n, claim, $length")
            if claim is not None and claim != held:
                raise busy(session)
            end = length
            for record in records:
                entry = codec.entry_bytes(record.entry)
                row = (n << 32) + end + 1, record.id, record.time, record.tokens, entry
                end += db.execute(_INSERT, row).rowcount
            alone = length == after and end - length == len(records)
            return list(records) if alone else sql.records_in(db, sql.span(n, after))

        run = self._database.aside if sql.is_heavy(records) else self._database.run
        return run(append, write=True, vital=True)

    def sync(self) -> Effect[None, StoreError]:
        return self._database.sync()

    @effect
    def read(
        self, session: str, after: int = 0, limit: int | None = None
    ) -> Do[list[Record], StoreError]:
        def read_if_light(db: Connection) -> list[Record] | None:
            span = sql.span(sql.locate(db, session)[0], after, limit)
            heavy = db.ask(_WEIGH, **span).fetchone()[0] > sql.HEAVY_TOKENS
            return None if heavy else sql.records_in(db, span)

        with suppress(sql.Unavailable):  # Every step asks, and nearly always nothing is new.
            if self._database.use(lambda db: sql.locate(db, session, "$length"))[0] <= after:
                return []
        records: list[Record] | None = yield from self._database.run(read_if_light)
        if records is None:
            return (yield from super().read(session, after, limit))
        if len(records) >= _MANY:  # Or a caller that reads page after page would never wait.
            yield from service(Scheduler).checkpoint()
        return records

    @effect
    def delete(self, session: str) -> Do[None, StoreError]:
        def delete(db: Connection) -> bool:
            for n, _ in (rows := db.ask(_DELETE, id=session).fetchall()):
                db.execute("DELETE FROM entries WHERE n >> 32 = ?", (n,))
                db.ask("DELETE FROM terms WHERE $span", **sql.span(n, 0))
                db.execute("DELETE FROM snapshots WHERE session = ?", (n,))
            return any(is_root for _, is_root in rows)

        # The WAL has copies. Emptying it waits for the disk, so a tree does it once, with its root.
        if (yield from self._database.aside(delete, write=True)):
            yield from self._database.flush("TRUNCATE")

    def forget(self, workspace: str, facts: Sequence[str]) -> Effect[None, StoreError]:
        flush = self._database.flush("TRUNCATE")  # The WAL has copies.
        return super().forget(workspace, facts).bind(lambda _: flush)
