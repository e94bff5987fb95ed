"""Connections to Postgres, which outlast a restart of the server.

psycopg_pool is not used: it connects in the background, where a wrong password becomes a log line
and, for the caller, a timeout with no cause.
"""

import functools
import os
import re
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from json.encoder import encode_basestring
from string import Template
from typing import Any

import anyio
import psycopg
from psycopg import errors, generators
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult

from effectagent.backends.codec import Undecodable, decode
from effectagent.backends.runtimes.live import in_thread
from effectagent.backends.stores import index
from effectagent.backends.stores.schemas import migrate_postgres
from effectagent.backends.stores.sql import TABLES, Unavailable, Work, patiently
from effectagent.domain import StoreError
from effectagent.domain.messages import clean
from effectagent.kernel import Effect, effect
from effectagent.kernel.effects import Program, T

OUTAGE_SECONDS = 30
LOCK_SECONDS = 20
FIRST_SECONDS = 2  # A server that has never answered is more likely a mistake than an outage.
_REACHED: set[str] = set()  # By any pool of this process, since a run may open one of its own.
# An error in connecting has no code. One that neither of these knows is waited out, briefly.
_RESTARTING = re.compile("the database system is|terminating connection|too many|connection slots")
_MISTAKEN = re.compile("password|authentication|does not exist|pg_hba|permi|timeout expired")
_TURNS = 7  # With the one that keeps claims alive, that makes 8 connections.
_DEFAULTS = conninfo_to_dict(
    "fallback_application_name=effectagent tcp_user_timeout=30000 "
    "keepalives_idle=10 keepalives_interval=5 keepalives_count=4"
)
# The keepalives let the server notice a machine that vanished, and so free its claims.
_SETTINGS = """
SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 4;
SET lock_timeout = '{lock}s'; SET idle_in_transaction_session_timeout = '15s';
SET default_transaction_isolation = 'read committed';
SELECT set_config(name, '0', false) FROM pg_settings WHERE name = 'idle_session_timeout';
SELECT pg_advisory_lock_shared({writer})
"""
_MALFORMED = (
    "the Postgres URL is not valid: write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
    "with any @ / ? or % in the password percent-encoded"
)
_POOLED = (
    "is behind a pooler in transaction mode, where a crashed run would keep its session for ever: "
    "connect directly, or through a pool in session mode"
)
_WORDS = {table: f"effectagent_{table}" for table in TABLES} | {
    **{column: column for column in ("entry", "session", "position", "length", "updated")},
    "bytes": "octet_length(entry)",  # This does not read a large value.
    "span": "session = :n AND position > :after AND position <= :end",
    "order": "position",
}
_ADD_TERMS = """
INSERT INTO effectagent_terms SELECT n, new.* FROM effectagent_sessions, unnest(
    %b::integer[], %b::integer[], %b::text[], %b::integer[], %b::text[]) new
WHERE n = %s FOR KEY SHARE OF effectagent_sessions ON CONFLICT DO NOTHING
"""


def escape(text: str) -> str:
    """As inside a JSON string, since Postgres text cannot hold NUL."""
    return encode_basestring(clean(text))[1:-1]


@functools.cache
def _worded(query: str) -> str:
    return re.sub(r"(?<![:\w']):(\w+)", r"%(\1)s", Template(query).substitute(_WORDS))


class Connection(psycopg.Connection[Any]):
    outages = -1  # How many its pool had seen when it was made. Until it is set up, it is not kept.
    statements: dict[bytes, bytes]  # The name under which `exchange` has prepared each query.

    def ask(self, query: str, **values: object) -> Any:
        json = values.pop("json", None)
        kept = {name: escape(it) if isinstance(it, str) else it for name, it in values.items()}
        return self.execute(_worded(query), kept | {"json": json})

    def one(self, query: str) -> Any:
        return self.execute(query).fetchone()

    def text(self, kept: str) -> str:
        return decode(f'"{kept}"', str) if "\\" in kept else kept

    def add_terms(self, n: int, rows: Sequence[index.Row]) -> None:
        columns = zip(*(row._replace(id=escape(row.id)) for row in rows), strict=True)
        self.execute(_ADD_TERMS, (*map(list, columns), n))

    def is_busy(self) -> bool:
        """Whether a cancelled `exchange` has left its answer unread. Closing could cost a claim."""
        return self.pgconn.transaction_status == TransactionStatus.ACTIVE

    async def exchange(self, query: bytes, values: Sequence[bytes | None]) -> PGresult | None:
        """One statement through libpq alone, at a fraction of what a thread and a cursor cost."""
        if self.is_busy():
            return None
        if not (name := self.statements.get(query)):
            name = self.statements[query] = secrets.token_hex(8).encode()
            self.pgconn.send_prepare(name, query)
            await self._result()
        self.pgconn.send_query_prepared(name, list(values))
        try:
            return await self._result()
        except errors.InvalidSqlStatementName:  # psycopg drops them all when it rolls back.
            self.statements.clear()
            return None

    async def _result(self) -> PGresult:
        link, results = self.pgconn, []
        while link.flush():
            await anyio.wait_writable(link.socket)
        while True:
            while link.is_busy():
                await anyio.wait_readable(link.socket)
                link.consume_input()
            if (result := link.get_result()) is None:
                break
            results.append(result)
        if results[0].status == ExecStatus.FATAL_ERROR:
            raise errors.error_from_result(results[0])
        return results[0]


class Pool:
    """Connects at first use. It serves asyncio and trio alike."""

    def __init__(self, url: str) -> None:
        self.writer = secrets.randbits(63)  # Each connection holds an advisory lock on this.
        self.outages, self.heard = 0, 0.0  # When the server last answered.
        self.closed = threading.Event()
        self._url = url
        self._lock = threading.Lock()
        self._idle: list[Connection] = []
        # Its own, or tools that block would hold up the writes.
        self._turns = anyio.CapacityLimiter(_TURNS)

    def run(self, work: Work[T], **_: bool) -> Effect[T, StoreError]:
        once: Effect[T] = Program(in_thread, (lambda: self.use(work), self._turns), {})
        return patiently(once, OUTAGE_SECONDS)

    aside = run

    @effect
    async def quickly(self, query: bytes, *values: bytes | None) -> PGresult | None:
        """Try a small statement on the event loop. None leaves it to `run`, which can connect."""
        try:
            self._turns.acquire_nowait()  # Far cheaper than `acquire`.
        except Exception:  # `WouldBlock`, which anyio 4.11 leaves as trio's own.
            await self._turns.acquire()
        try:
            if kept := self._take():
                with suppress(Unavailable), self._using(kept):
                    return await kept.exchange(query, values)
            return None
        finally:
            self._turns.release()

    def use(self, work: Work[T]) -> T:
        """Try `work` on this thread. It raises `Unavailable` if the server has gone away."""
        if kept := self._take():  # It may have died long ago, with the server back since.
            with suppress(Unavailable), self._using(kept):
                if kept.is_busy():
                    kept.wait(generators.execute(kept.pgconn))
                return work(kept)
        outages = self.outages
        with self._using(new := self._connect()):
            self._set_up(new)
            new.outages = outages
            return work(new)

    def _take(self) -> Connection | None:
        with self._lock:
            return self._idle.pop() if self._idle else None

    @contextmanager
    def _using(self, connection: Connection) -> Iterator[None]:
        lost = False
        try:
            yield
            self.heard = time.monotonic()
        except Undecodable:
            raise StoreError(f"{self._name} is damaged: restore it, or choose another") from None
        except (psycopg.Error, UnicodeError) as error:
            # What the server reports has a code. libpq may not yet know that the link is down.
            unreported = isinstance(error, psycopg.OperationalError) and not error.sqlstate
            lost = unreported or connection.broken
            raise (Unavailable if lost else StoreError)(self._explained(error)) from None
        finally:
            with self._lock:
                if connection.outages == self.outages and not self.closed.is_set():
                    self._idle.append(connection)
                    if lost:  # The rest have most likely gone with it.
                        self._drop_all()
                else:
                    connection.close()

    def _drop_all(self) -> None:
        self.outages += 1
        while self._idle:
            self._idle.pop().close()

    def close(self) -> None:
        """End this writer. Connections in use close as they come back."""
        with self._lock:
            self.closed.set()
            self._drop_all()

    def _explained(self, error: Exception) -> str:
        reason = str(error).strip().partition("\n")[0].rpartition("failed: ")[2]
        return f"{self._name} cannot be used: {' '.join(reason.removeprefix('FATAL:').split())}"

    @functools.cached_property
    def _options(self) -> dict[str, Any]:
        # What libpq says of a malformed URL quotes it, and an @ or / that was not encoded moves
        # part of the password into the host or the name.
        try:
            given: dict[str, Any] = conninfo_to_dict(self._url)
        except (psycopg.Error, ValueError):
            raise StoreError(_MALFORMED) from None
        place = f"{given.get('host', '')}{given.get('dbname', '')}"
        if "@" in place or given.get("port", "").strip("0123456789,"):
            raise StoreError(_MALFORMED)
        patience = {"connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", 5)}
        return _DEFAULTS | patience | given | {"client_encoding": "UTF8"}

    @property
    def _name(self) -> str:
        host, port, name = (self._options.get(key) for key in ("host", "port", "dbname"))
        place = f"{host or 'localhost'}{f':{port}' if port else ''}{f'/{name}' if name else ''}"
        return f"the Postgres database at {place}"

    def _connect(self) -> Connection:
        try:
            connection = Connection.connect(autocommit=True, **self._options)
        except (psycopg.Error, UnicodeError) as error:
            away = Unavailable(self._explained(error))
            if _RESTARTING.search(str(error)):
                _REACHED.add(self._url)
            if self._url not in _REACHED:
                if _MISTAKEN.search(str(error)) or not isinstance(error, psycopg.OperationalError):
                    raise StoreError(str(away)) from None
                away.seconds = FIRST_SECONDS
            raise away from None
        _REACHED.add(self._url)
        connection.statements = {}
        return connection

    def _set_up(self, connection: Connection) -> None:
        if self._shares_backends(connection):
            raise StoreError(f"{self._name} {_POOLED}")
        connection.execute(_SETTINGS.format(lock=LOCK_SECONDS, writer=self.writer))
        encoding = connection.info.parameter_status("server_encoding")
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise StoreError(f"{self._name} is in {encoding}: create one in UTF8")
        migrate_postgres(connection, self._name)

    def _shares_backends(self, ours: Connection) -> bool:
        """Whether a pooler lends our backend to others, so that its lock says nothing of us."""
        if ours.one("SELECT pg_backend_pid()")[0] == ours.info.backend_pid:
            return False  # A pooler makes that number up.
        token, read = secrets.token_hex(8), "SELECT current_setting('effectagent.probe', true)"
        ours.execute(f"SET effectagent.probe = '{token}'")
        # The other client either gets the backend that we had, or we get another after it.
        with Connection.connect(**self._options) as other:
            return bool(other.one(read)[0] == token or ours.one(read)[0] != token)
