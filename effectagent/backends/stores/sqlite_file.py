"""Using a SQLite file without holding up the event loop, and telling a live writer from a dead one.

Nothing here lets SQLite wait for a lock, since it would wait on the calling thread. A small
transaction runs on that thread, where it takes microseconds. A large one runs in another.
"""

import errno
import functools
import os
import secrets
import shutil
import sqlite3
import stat
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from string import Template
from typing import Any

from effectagent.backends.codec import Undecodable
from effectagent.backends.stores import FORMAT, HELD, index
from effectagent.backends.stores.schemas import migrate_sqlite, sqlite_format
from effectagent.backends.stores.sql import LAST, TABLES, Unavailable, Work, patiently
from effectagent.domain import StoreError
from effectagent.domain.messages import clean
from effectagent.kernel import Do, Effect, effect, service, succeed
from effectagent.kernel.calls import Scheduler
from effectagent.kernel.effects import T, described

LOCK_SECONDS = 5
RUN_SECONDS = 30  # For the writes of a run that is under way, which has work to lose.
_SPARE_CONNECTIONS = 4
_WRITES_A_FLUSH = 300  # About the 1,000 pages after which SQLite itself would flush.
_MOST_PAGES = 10_000  # In the WAL, should a flush never find the lock free.
_LEAST_SPACE = 1 << 16
_FULL = "cannot grow, the disk is full: free some space, then try again"
_ADVICE = {
    sqlite3.SQLITE_BUSY: "is locked by another program: close that, and try again",
    sqlite3.SQLITE_FULL: _FULL,
    sqlite3.SQLITE_IOERR: "cannot be written or read: check that the disk is not full, then resume",
    sqlite3.SQLITE_NOTADB: "is damaged or no database: restore it, or choose another file",
    sqlite3.SQLITE_CORRUPT: "is damaged: restore it, or choose another file",
    sqlite3.SQLITE_READONLY: "is read-only: make it writable, with its folder, -shm and -wal",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened: check the path and its permissions",
}
_KINDS = {stat.S_IFDIR: "a folder", stat.S_IFIFO: "a FIFO", stat.S_IFSOCK: "a socket"}
_FAULTS = (sqlite3.Error, OSError, Undecodable, UnicodeError)
_OWN = f"e.n BETWEEN sessions.n << 32 AND (sessions.n << 32) + {LAST}"
_NEWEST = f"FROM entries e WHERE {_OWN} ORDER BY e.n DESC LIMIT 1"
_WORDS = {table: table for table in TABLES} | {
    "entry": "CAST(entry AS BLOB)",
    "bytes": "length(CAST(entry AS BLOB))",
    "session": "n >> 32",
    "position": f"n & {LAST}",
    "span": "n > (:n << 32) + :after AND n <= (:n << 32) + :end",
    "order": "n",
    "length": f"coalesce((SELECT e.n & {LAST} {_NEWEST}), 0)",
    "updated": f"(SELECT time {_NEWEST})",
}


@functools.cache
def _worded(query: str) -> str:
    return Template(query).substitute(_WORDS)


class Connection(sqlite3.Connection):
    text = str

    def __init__(self, path: Path) -> None:
        super().__init__(path, timeout=0, isolation_level=None, check_same_thread=False)

    def ask(self, query: str, **values: object) -> Any:
        for name, value in values.items():
            if isinstance(value, str):
                values[name] = clean(value)
        return self.execute(_worded(query), values)

    def add_terms(self, n: int, rows: Sequence[index.Row]) -> None:
        if self.execute("SELECT 1 FROM sessions WHERE n = ?", (n,)).fetchone():
            values = [((n << 32) + position, *rest) for position, *rest in rows]
            self.executemany("INSERT OR IGNORE INTO terms VALUES (?,?,?,?,?)", values)

    def transact(self, work: Work[T], write: bool) -> T:
        with self:
            self.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            return work(self)


class Database:
    """Connects at first use."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.realpath(os.path.expanduser(path)))
        self._connection: Connection | None = None
        self._spare: list[Connection] = []  # For threads.
        self._sharing = threading.Lock()
        self._writer: tuple[str, Connection] | None = None
        self._writes = 0

    def run(
        self, work: Work[T], *, write: bool = False, vital: bool = False
    ) -> Effect[T, StoreError]:
        """Run `work` in one transaction, on this thread."""
        return self.select(lambda db: db.transact(work, write), write, vital)

    @effect
    def select(
        self, work: Work[Any], write: bool = False, vital: bool = False
    ) -> Effect[Any, StoreError]:
        """Run `work` as it is, for a statement is a transaction by itself."""
        try:
            result = self._here(work)
        except Unavailable:
            return patiently(described(self._here)(work), RUN_SECONDS if vital else LOCK_SECONDS)
        self._writes += write
        if self._writes < _WRITES_A_FLUSH:
            return succeed(result)
        self._writes = 0
        return self.flush("FULL").map(lambda _: result)

    def _here(self, work: Work[Any]) -> Any:
        try:
            return work(self._connection or self._connect())
        except _FAULTS as error:
            raise self._explained(error) from None

    def aside(
        self, work: Work[T], *, write: bool = False, vital: bool = False
    ) -> Effect[T, StoreError]:
        seconds = RUN_SECONDS if vital else LOCK_SECONDS
        return patiently(self._aside(lambda db: db.transact(work, write)), seconds)

    @effect
    def sync(self) -> Do[None, StoreError]:
        """Put every commit so far on the disk. It takes no lock, so other sessions write on."""
        try:  # SQLite has no locks on this file, which closing it would drop.
            with suppress(FileNotFoundError), open(f"{self.path}-wal", "r+b", buffering=0) as wal:
                yield from service(Scheduler).blocking(lambda: os.fsync(wal))
        except OSError as error:
            raise self._explained(error) from None

    @effect
    def flush(self, mode: str) -> Do[None]:
        """Move the WAL into the file, unless someone is using it. That waits for the disk."""
        with suppress(StoreError, Unavailable):
            yield from self._aside(lambda db: db.ask(f"PRAGMA wal_checkpoint({mode})").fetchall())

    @effect
    def _aside(self, work: Work[Any]) -> Do[Any]:
        try:
            if self._connection is None:
                self._connect()
            return (yield from service(Scheduler).blocking(lambda: self._with_spare(work)))
        except _FAULTS as error:
            raise self._explained(error) from None

    def _with_spare(self, work: Work[T]) -> T:
        with self._sharing:
            kept = self._spare.pop() if self._spare else None
        connection = kept or _configured(Connection(self.path))
        try:
            return work(connection)
        finally:
            with self._sharing:  # A cancelled thread may end after `close`.
                if keep := self._connection is not None and len(self._spare) < _SPARE_CONNECTIONS:
                    self._spare.append(connection)
            if not keep:
                connection.close()

    def _explained(self, error: Exception) -> StoreError | Unavailable:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if isinstance(error, Undecodable):
            advice = _ADVICE[sqlite3.SQLITE_CORRUPT]
        elif isinstance(error, OSError):
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            what = "written" if error.errno == errno.EIO else "opened"
            advice = _FULL if full else f"cannot be {what}: {(error.strerror or '').lower()}"
        elif code in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN) and _is_full(self.path.parent):
            advice = _FULL
        else:
            advice = _ADVICE.get(code, f"cannot be used: {error}")
        kind = Unavailable if code == sqlite3.SQLITE_BUSY else StoreError
        return kind(f"the database {self.path} {advice}")

    def _connect(self) -> Connection:
        self._make_file()
        connection = Connection(self.path)
        try:
            version = sqlite_format(connection, str(self.path))  # Before anything is written.
            connection.execute("PRAGMA journal_mode = WAL")
            _configured(connection).execute(f"PRAGMA wal_autocheckpoint = {_MOST_PAGES}")
            if version < FORMAT:
                migrate_sqlite(connection, str(self.path))
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        HELD.append(str(self.path))
        return connection

    def _make_file(self) -> None:
        try:
            mode = self.path.stat().st_mode
        except FileNotFoundError:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            return self.path.touch(0o600)  # Conversations are private.
        if not stat.S_ISREG(mode):
            kind = _KINDS.get(stat.S_IFMT(mode), "a device")
            raise StoreError(f"the database {self.path} cannot be opened: it is {kind}, not a file")
        return None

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
        with self._sharing:
            connection, self._connection = self._connection, None
            while self._spare:
                self._spare.pop().close()
        if connection is not None:
            connection.close()
            HELD.remove(str(self.path))
        if self._writer is not None:
            self._writer[1].close()
            with suppress(OSError):
                self._mark(self._writer[0]).unlink()
        self._writer = None


def _configured(connection: Connection) -> Connection:
    connection.execute("PRAGMA synchronous = NORMAL")
    connection.execute("PRAGMA secure_delete = ON")  # What is deleted leaves the file too.
    return connection


def _is_full(folder: Path) -> bool:
    """SQLite reports a full disk as some other error, if it meets it while opening a file."""
    with suppress(OSError):
        disk = os.statvfs(folder) if hasattr(os, "statvfs") else None
        no_inodes = disk is not None and disk.f_files > 0 and disk.f_favail == 0
        return no_inodes or shutil.disk_usage(folder).free < _LEAST_SPACE
    return False


def _lock(path: Path) -> Connection:
    connection = Connection(path)
    try:
        connection.execute("PRAGMA journal_mode = OFF")
        connection.execute("BEGIN EXCLUSIVE")
    except BaseException:
        connection.close()
        raise
    return connection
