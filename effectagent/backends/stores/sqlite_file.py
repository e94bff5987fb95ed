"""Using a SQLite file without holding up the event loop.

Nothing here lets SQLite wait for a lock, since it would wait on the calling thread. A small
transaction runs on that thread, where it takes microseconds. A large one runs in another.
"""

import errno
import functools
import os
import sqlite3
import stat
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from string import Template
from typing import IO, Any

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
_SECONDS = {False: LOCK_SECONDS, True: RUN_SECONDS}
_BEGIN = {False: "BEGIN", True: "BEGIN IMMEDIATE"}
_IDLE_CONNECTIONS = 5
_WRITES_A_FLUSH = 300  # About the 1,000 pages after which SQLite itself would flush.
_SETTINGS = """
PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
PRAGMA secure_delete = ON;  -- What is deleted leaves the file too.
PRAGMA wal_autocheckpoint = 10000;  -- Should a flush of ours never find the lock free.
"""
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
_blocking = service(Scheduler).blocking


@functools.cache
def _worded(query: str) -> str:
    return Template(query).substitute(_WORDS)


class Connection(sqlite3.Connection):
    text = str

    def __init__(self, path: str) -> None:
        super().__init__(path, timeout=0, isolation_level=None, check_same_thread=False)

    def ask(self, query: str, **values: object) -> Any:
        for name, value in values.items():
            if isinstance(value, str) and not value.isascii():
                values[name] = clean(value)
        return self.execute(_worded(query), values)

    def add_terms(self, n: int, rows: Sequence[index.Row]) -> None:
        if self.execute("SELECT 1 FROM sessions WHERE n = ?", (n,)).fetchone():
            values = [((n << 32) + position, *rest) for position, *rest in rows]
            self.executemany("INSERT OR IGNORE INTO terms VALUES (?,?,?,?,?)", values)


class Database(ExitStack):
    """Connects at first use. It is also the stack of all that must be closed with it."""

    def __init__(self, path: str | Path) -> None:
        super().__init__()
        self.path = os.path.realpath(os.path.expanduser(path))
        self._idle: list[Connection] = []
        self._most_idle = self._writes = 0  # It keeps connections only while it is open.
        self._opening = threading.Lock()

    @effect
    def run(
        self, work: Work[Any], *, write: bool = False, vital: bool = False
    ) -> Effect[Any, StoreError]:
        """Run `work` in one transaction, on this thread."""
        try:
            result = self.use(work, _BEGIN[write])
        except Unavailable:
            return patiently(described(self.use)(work, _BEGIN[write]), _SECONDS[vital])
        self._writes += write
        if self._writes < _WRITES_A_FLUSH:
            return succeed(result)
        self._writes = 0
        return self.flush("FULL").map(lambda _: result)

    def aside(
        self, work: Work[T], *, write: bool = False, vital: bool = False
    ) -> Effect[T, StoreError]:
        return patiently(_blocking(lambda: self.use(work, _BEGIN[write])), _SECONDS[vital])

    @effect
    def flush(self, mode: str) -> Do[None]:
        """Move the WAL into the file, unless someone is using it. That waits for the disk."""
        query = f"PRAGMA wal_checkpoint({mode})"
        with suppress(StoreError, Unavailable):
            yield from _blocking(lambda: self.use(lambda db: db.execute(query).fetchall()))

    @effect
    def sync(self) -> Do[None, StoreError]:
        """Put every commit so far on the disk. It takes no lock, so other sessions write on."""
        try:
            if self._most_idle:
                yield from _blocking(functools.partial(os.fsync, self._wal))
        except OSError as error:
            raise self._explained(error) from None

    @functools.cached_property
    def _wal(self) -> IO[bytes]:
        # It lasts as long as a connection does. SQLite has no locks on it, for closing to drop.
        return self.enter_context(open(f"{self.path}-wal", "r+b", buffering=0))

    def use(self, work: Work[T], begin: str = "") -> T:
        """Try `work` on this thread. One statement needs no `begin`."""
        try:
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = self._connect()
            try:
                with connection:
                    if begin:
                        connection.execute(begin)
                    return work(connection)
            finally:
                self._idle.append(connection)
                self._trim()
        except _FAULTS as error:
            raise self._explained(error) from None

    def _trim(self) -> None:
        while len(self._idle) > self._most_idle:
            with suppress(IndexError):  # Another thread was quicker.
                self._idle.pop().close()

    def _connect(self) -> Connection:
        with self._opening, ExitStack() as undo:
            _make_file(Path(self.path))
            db = undo.enter_context(closing(Connection(self.path)))
            version = sqlite_format(db, self.path)  # Before a stranger's file is written to.
            db.executescript(_SETTINGS)
            if version < FORMAT:
                migrate_sqlite(db, self.path)
            undo.pop_all()
            if not self._most_idle:
                self._most_idle = _IDLE_CONNECTIONS
                HELD.append(self.path)
                self.callback(HELD.remove, self.path)
                self.callback(self._trim)
                self.callback(setattr, self, "_most_idle", 0)
        return db

    def _explained(self, error: Exception) -> StoreError | Unavailable:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if isinstance(error, Undecodable):
            advice = _ADVICE[sqlite3.SQLITE_CORRUPT]
        elif isinstance(error, OSError):
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            what = "written" if error.errno == errno.EIO else "opened"
            reason = error.strerror or ""
            advice = _FULL if full else f"cannot be {what}: {reason[:1].lower()}{reason[1:]}"
        elif code in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN) and _is_full(self.path):
            advice = _FULL
        else:
            advice = _ADVICE.get(code, f"cannot be used: {error}")
        kind = Unavailable if code == sqlite3.SQLITE_BUSY else StoreError
        return kind(f"the database {self.path} {advice}")


def _make_file(path: Path) -> None:
    try:
        kind = stat.S_IFMT(path.stat().st_mode)
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)  # Conversations are private.
    else:
        if kind != stat.S_IFREG:
            raise OSError(errno.EINVAL, f"it is {_KINDS.get(kind, 'a device')}, not a file")


def _is_full(path: str) -> bool:
    """SQLite reports a full disk as some other error, if it meets it while opening a file."""
    with suppress(OSError, AttributeError):  # Windows has no `statvfs`.
        disk = os.statvfs(os.path.dirname(path))
        return disk.f_bavail * disk.f_frsize < _LEAST_SPACE or disk.f_files > disk.f_favail == 0
    return False
