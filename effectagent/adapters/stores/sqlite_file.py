"""Opening a SQLite database safely, and telling a live writer from a dead one."""

from __future__ import annotations

import os
import secrets
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from effectagent.adapters.codec import Undecodable
from effectagent.adapters.held import HELD
from effectagent.adapters.stores import FORMAT
from effectagent.domain import StoreError
from effectagent.kernel import Do, effect, fail, sleep
from effectagent.kernel.effects import T

_APPLICATION = 0x45464147
_LOCK_SECONDS = 5
_POLL_SECONDS = 0.01
_SCHEMA = (
    """CREATE TABLE sessions (n INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE,
        root TEXT NOT NULL, info TEXT NOT NULL, claim TEXT, indexed INTEGER NOT NULL DEFAULT 0)""",
    "CREATE INDEX trees ON sessions (root)",
    # An entry's n is its session's n shifted left by 32 bits, plus its position.
    """CREATE TABLE entries (n INTEGER PRIMARY KEY, id TEXT NOT NULL, time REAL NOT NULL,
        tokens INTEGER NOT NULL, entry TEXT NOT NULL)""",
    "CREATE UNIQUE INDEX ids ON entries (n >> 32, id)",
    "CREATE TABLE snapshots (session INTEGER PRIMARY KEY, view TEXT NOT NULL)",
    """CREATE TABLE facts (n INTEGER PRIMARY KEY, workspace TEXT NOT NULL, fact TEXT NOT NULL,
        UNIQUE (workspace, fact))""",
    """CREATE VIRTUAL TABLE search USING fts5 (terms, content='',
        tokenize="ascii tokenchars '_'")""",
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {FORMAT}",
)
_ADVICE = {
    sqlite3.SQLITE_BUSY: "is locked by another program: close that, and try again",
    sqlite3.SQLITE_FULL: "cannot grow, the disk is full: free some space, then resume",
    sqlite3.SQLITE_IOERR: "cannot be written or read: check that the disk is not full, then resume",
    sqlite3.SQLITE_NOTADB: "is damaged or no database: restore it, or choose another file",
    sqlite3.SQLITE_CORRUPT: "is damaged: restore it, or choose another file",
    sqlite3.SQLITE_READONLY: "is read-only: make it writable, with its folder, -shm and -wal",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened: check the path and its permissions",
}


class Database:
    """Connects at first use. Statements run on the caller's thread: they take microseconds."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.expanduser(path)).resolve()
        self._connection: sqlite3.Connection | None = None
        self._writer: tuple[str, sqlite3.Connection] | None = None

    @effect
    def transact(
        self, work: Callable[[sqlite3.Connection], T], *, write: bool = False
    ) -> Do[T, StoreError]:
        """Run `work` in one transaction. It may raise a `StoreError` to fail with it."""
        waited = 0.0
        while True:
            try:
                connection = self._connection or self._connect()
                with connection:
                    connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                    return work(connection)
            except StoreError as error:
                return (yield from fail(error))
            except (sqlite3.Error, OSError, Undecodable, UnicodeError) as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                if code != sqlite3.SQLITE_BUSY or waited >= _LOCK_SECONDS:
                    code = sqlite3.SQLITE_CORRUPT if isinstance(error, Undecodable) else code
                    advice = _ADVICE.get(code, f"cannot be used: {error}")
                    return (yield from fail(StoreError(f"the database {self.path} {advice}")))
            waited += 2 * _POLL_SECONDS
            yield from sleep(_POLL_SECONDS)  # Not SQLite's own wait, which would stall the loop.

    def _connect(self) -> sqlite3.Connection:
        if not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch(0o600)  # Conversations are private.
        connection = sqlite3.connect(self.path, timeout=_POLL_SECONDS, isolation_level=None)
        try:
            fresh = self._is_fresh(connection)  # Before anything is written to a stranger's file.
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = NORMAL")
            if fresh:
                with connection:
                    connection.execute("BEGIN IMMEDIATE")
                    for statement in _SCHEMA if self._is_fresh(connection) else ():
                        connection.execute(statement)
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        HELD.append(str(self.path))
        return connection

    def _is_fresh(self, connection: sqlite3.Connection) -> bool:
        application, version, tables = connection.execute(
            "SELECT a.*, v.*, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id a, pragma_user_version v"
        ).fetchone()
        if tables and application != _APPLICATION:
            raise StoreError(f"{self.path} is another program's database: choose another file")
        if version > FORMAT:
            raise StoreError(
                f"the database {self.path} has the newer format {version}, and this version "
                f"reads format {FORMAT}: upgrade effectagent"
            )
        return not tables

    # A writer keeps a small database of its own locked. The system drops that lock when the
    # process dies, so no claim needs a lease, and SQLite makes it portable.

    def writer(self) -> str:
        """This connection's name as a writer."""
        if self._writer is None:
            name = secrets.token_hex(6)
            self._writer = name, _lock(self._mark(name))
        return self._writer[0]

    def is_alive(self, writer: str) -> bool:
        try:
            with closing(_lock(self._mark(writer))):
                pass
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY:
                return True
            raise
        self._mark(writer).unlink(missing_ok=True)
        return False

    def _mark(self, writer: str) -> Path:
        return self.path.with_name(f"{self.path.name}-writer-{writer}")

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            HELD.remove(str(self.path))
        if self._writer is not None:
            self._writer[1].close()
            with suppress(OSError):
                self._mark(self._writer[0]).unlink()
        self._connection = self._writer = None


def _lock(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=0, isolation_level=None)
    try:
        connection.execute("PRAGMA journal_mode = OFF")
        connection.execute("BEGIN EXCLUSIVE")
    except BaseException:
        connection.close()
        raise
    return connection
