"""Using a SQLite file without holding up the event loop, and telling a live writer from a dead one.

Nothing here lets SQLite wait for a lock, since it would wait on the calling thread. A small
transaction runs on that thread, where it takes microseconds. A large one runs in another.
"""

import errno
import os
import secrets
import shutil
import sqlite3
import stat
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from effectagent.backends.codec import Undecodable
from effectagent.backends.stores import FORMAT, HELD, Unavailable, patiently
from effectagent.backends.stores.sqlite_schema import format_of, migrate
from effectagent.domain import StoreError
from effectagent.kernel import Do, Effect, attempt, blocking, effect, fail, succeed
from effectagent.kernel.effects import T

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
_FAULTS = (StoreError, sqlite3.Error, OSError, Undecodable, UnicodeError)

Work: TypeAlias = Callable[[sqlite3.Connection], T]


class Database:
    """Connects at first use. Work may raise a `StoreError` to fail with it, and may run again."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.realpath(os.path.expanduser(path)))
        self._connection: sqlite3.Connection | None = None
        self._spare: list[sqlite3.Connection] = []  # For threads.
        self._sharing = threading.Lock()
        self._writer: tuple[str, sqlite3.Connection] | None = None
        self._writes = 0

    def transact(
        self, work: Work[T], *, write: bool = False, seconds: float = LOCK_SECONDS
    ) -> Effect[T, StoreError]:
        """Run `work` in one transaction, on this thread."""
        return self._here(partial(_run, work, write), write, seconds)

    def select(self, work: Work[T]) -> Effect[T, StoreError]:
        """Run `work` that is one SELECT, which is a transaction by itself."""
        return self._here(work, False, LOCK_SECONDS)

    @effect
    def _here(self, work: Work[Any], write: bool, seconds: float) -> Effect[Any, StoreError]:
        try:
            result = work(self._connection or self._connect())
        except _FAULTS as error:
            if not isinstance(failure := self._explained(error), Unavailable):
                return fail(failure)
            return patiently(self._attempt(work), seconds)
        self._writes += write
        if self._writes < _WRITES_A_FLUSH:
            return succeed(result)
        self._writes = 0
        return self.flush("FULL").map(lambda _: result)

    @effect
    def _attempt(self, work: Work[Any]) -> Effect[Any, StoreError | Unavailable]:
        try:
            return succeed(work(self._connection or self._connect()))
        except _FAULTS as error:
            return fail(self._explained(error))

    def aside(
        self, work: Work[T], *, write: bool = False, seconds: float = LOCK_SECONDS
    ) -> Effect[T, StoreError]:
        """`transact` in another thread, for work that may take long."""
        return patiently(self._aside(partial(_run, work, write)), seconds)

    def sync(self) -> Effect[None, StoreError]:
        """Put every commit so far on the disk. It takes no lock, so other sessions write on."""

        def sync(_: sqlite3.Connection) -> None:
            # SQLite has no locks on this file, which closing it would drop.
            with suppress(FileNotFoundError), open(f"{self.path}-wal", "r+b") as wal:
                os.fsync(wal)

        return patiently(self._aside(sync), LOCK_SECONDS)

    def flush(self, mode: str) -> Effect[None]:
        """Move the WAL into the file, unless someone is using it. That waits for the disk."""
        flushing = self._aside(lambda db: db.execute(f"PRAGMA wal_checkpoint({mode})").fetchall())
        return attempt(flushing).map(lambda _: None)

    @effect
    def _aside(self, work: Work[Any]) -> Do[Any, StoreError | Unavailable]:
        try:
            if self._connection is None:
                self._connect()
            return (yield from blocking(lambda: self._with_spare(work)))
        except _FAULTS as error:
            return (yield from fail(self._explained(error)))

    def _with_spare(self, work: Work[T]) -> T:
        with self._sharing:
            kept = self._spare.pop() if self._spare else None
        connection = kept or _configured(_open(self.path))
        try:
            return work(connection)
        finally:
            with self._sharing:  # A cancelled thread may end after `close`.
                if keep := self._connection is not None and len(self._spare) < _SPARE_CONNECTIONS:
                    self._spare.append(connection)
            if not keep:
                connection.close()

    def _explained(self, error: Exception) -> StoreError | Unavailable:
        if isinstance(error, StoreError):
            return error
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

    def _connect(self) -> sqlite3.Connection:
        self._make_file()
        connection = _open(self.path)
        try:
            version = format_of(connection, self.path)  # Before a stranger's file is written to.
            connection.execute("PRAGMA journal_mode = WAL")
            _configured(connection).execute(f"PRAGMA wal_autocheckpoint = {_MOST_PAGES}")
            if version < FORMAT:
                migrate(connection, self.path)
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


def _run(work: Work[T], write: bool, connection: sqlite3.Connection) -> T:
    with connection:
        connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        return work(connection)


def _open(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)


def _configured(connection: sqlite3.Connection) -> sqlite3.Connection:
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


def _lock(path: Path) -> sqlite3.Connection:
    connection = _open(path)
    try:
        connection.execute("PRAGMA journal_mode = OFF")
        connection.execute("BEGIN EXCLUSIVE")
    except BaseException:
        connection.close()
        raise
    return connection
