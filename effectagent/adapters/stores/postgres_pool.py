"""Connections to Postgres, and telling a live writer from a dead one.

Every connection of a writer holds a shared advisory lock on the writer's number. The server drops
those when the process dies, so no claim needs a lease.

psycopg_pool is not used: it connects in the background, where a wrong password becomes a log line
and, for the caller, a timeout with no cause.
"""

from __future__ import annotations

import os
import secrets
import threading
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeAlias

import anyio
import anyio.to_thread
import psycopg
from psycopg.conninfo import conninfo_to_dict

from effectagent.adapters.codec import Undecodable
from effectagent.adapters.stores import FORMAT
from effectagent.domain import StoreError
from effectagent.kernel import Effect, effect, fail
from effectagent.kernel.effects import T

_SIZE = 8
_SCHEMA_LOCK = 0x45464147
_DEFAULTS = {
    "fallback_application_name": "effectagent",
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 4,
    "tcp_user_timeout": 30_000,
}
# The keepalives let the server notice a machine that vanished, and so free its claims.
_SETTINGS = """
SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 4;
SET lock_timeout = '20s'; SET idle_in_transaction_session_timeout = '15s';
SET default_transaction_isolation = 'read committed'
"""
_SCHEMA = f"""
CREATE TABLE effectagent_format AS SELECT {FORMAT} AS version;
CREATE TABLE effectagent_sessions (
    n bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, id text NOT NULL UNIQUE, root text NOT NULL,
    info text NOT NULL, claim text, length integer NOT NULL DEFAULT 0, updated double precision);
CREATE INDEX ON effectagent_sessions (root);
CREATE TABLE effectagent_entries (
    session bigint REFERENCES effectagent_sessions ON DELETE CASCADE, position integer,
    id text NOT NULL, entry text NOT NULL, time double precision NOT NULL, tokens integer NOT NULL,
    PRIMARY KEY (session, position), UNIQUE (id, session));
CREATE TABLE effectagent_terms (
    session bigint REFERENCES effectagent_sessions ON DELETE CASCADE, position integer,
    size integer NOT NULL, counts jsonb NOT NULL, PRIMARY KEY (session, position));
CREATE TABLE effectagent_snapshots (
    session bigint PRIMARY KEY REFERENCES effectagent_sessions ON DELETE CASCADE,
    view text NOT NULL);
CREATE TABLE effectagent_facts (
    n bigint GENERATED ALWAYS AS IDENTITY, workspace text NOT NULL, fact text NOT NULL,
    digest bytea PRIMARY KEY);
CREATE INDEX ON effectagent_facts USING hash (workspace);
"""
_MALFORMED = (
    "the Postgres URL is not valid: write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
    "with any @ / ? or % in the password percent-encoded"
)


class Connection(psycopg.Connection[Any]):
    writer: int

    def one(self, query: str, values: Any = None) -> Any:
        return self.execute(query, values).fetchone()

    def is_alive(self, writer: int) -> bool:
        if writer == self.writer:
            return True
        for _ in range(10):  # The server takes a moment to clear up after a process that ended.
            if self.one("SELECT pg_try_advisory_xact_lock(%s)", (writer,))[0]:
                return False
            time.sleep(0.05)
        return True


Work: TypeAlias = Callable[[Connection], T]


class Pool:
    """Connects at first use. Statements run in threads, so it serves asyncio and trio alike."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._lock = threading.Lock()
        self._idle: list[Connection] = []
        self._writer = secrets.randbits(63)
        # Its own, or tools that block would hold up the writes.
        self._threads = anyio.CapacityLimiter(_SIZE)

    def run(self, work: Work[T]) -> Effect[T, StoreError]:
        """Run `work`, which must be safe to repeat. It may raise a `StoreError` to fail with it."""
        return self._run(work)

    @effect
    async def _run(self, work: Work[Any]) -> Any:
        try:
            return await anyio.to_thread.run_sync(
                self._use, work, abandon_on_cancel=True, limiter=self._threads
            )
        except StoreError as error:
            failure = error
        except Undecodable:
            failure = StoreError(f"{self._name} is damaged: restore it, or choose another")
        except (psycopg.Error, UnicodeError) as error:
            reason = str(error).strip().partition("\n")[0].rpartition("failed: ")[2]
            reason = " ".join(reason.removeprefix("FATAL:").split())
            failure = StoreError(f"{self._name} cannot be used: {reason}")
        return await fail(failure)

    def _use(self, work: Work[T]) -> T:
        with self._lock:
            kept = self._idle.pop() if self._idle else None
        connection = kept or self._connect()
        try:
            return work(connection)
        except psycopg.Error:
            if not connection.broken:
                raise
            if connection.writer == self._writer:
                self.close()  # The rest have most likely gone with it.
            if kept is None:
                raise
        finally:
            with self._lock:
                if connection.writer == self._writer and not connection.closed:
                    self._idle.append(connection)
                else:
                    connection.close()
        return self._use(work)  # It had died while idle, as in a restart of the server.

    def close(self) -> None:
        """End this writer. Connections in use close as they come back."""
        with self._lock:
            self._writer = secrets.randbits(63)
            while self._idle:
                self._idle.pop().close()

    @cached_property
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
        connection = Connection.connect(autocommit=True, **self._options)
        try:
            connection.writer = self._writer
            connection.execute(f"{_SETTINGS}; SELECT pg_advisory_lock_shared({connection.writer})")
            self._prepare(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _prepare(self, db: Connection) -> None:
        if (encoding := db.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
            raise StoreError(f"{self._name} is in {encoding}: create one in UTF8")
        missing = "SELECT to_regclass('effectagent_format') IS NULL"
        if db.one(missing)[0]:
            # Not a transaction's lock: only a later transaction is sure to see new tables.
            db.execute("SELECT pg_advisory_lock(%s)", (_SCHEMA_LOCK,))
            if db.one(missing)[0]:
                db.execute(_SCHEMA)  # Statements sent together are one transaction.
            db.execute("SELECT pg_advisory_unlock(%s)", (_SCHEMA_LOCK,))
        (version,) = db.one("SELECT coalesce(max(version), 0) FROM effectagent_format")
        if version > FORMAT:
            raise StoreError(
                f"{self._name} has the newer format {version}, and this version "
                f"reads format {FORMAT}: upgrade effectagent"
            )
