"""Connections to Postgres, which outlast a restart of the server.

psycopg_pool is not used: it connects in the background, where a wrong password becomes a log line
and, for the caller, a timeout with no cause.
"""

import json
import os
import re
import secrets
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeAlias

import anyio
import psycopg
from psycopg.conninfo import conninfo_to_dict

from effectagent.backends.codec import Undecodable
from effectagent.backends.runtimes.live import in_thread
from effectagent.backends.stores import Unavailable, patiently
from effectagent.backends.stores.postgres_schema import prepare
from effectagent.domain import StoreError
from effectagent.domain.messages import clean
from effectagent.kernel import Effect, effect, fail
from effectagent.kernel.effects import T

OUTAGE_SECONDS = 30
LOCK_SECONDS = 20
FIRST_SECONDS = 2  # A server that has never answered is more likely a mistake than an outage.
_REACHED: set[str] = set()  # By any pool of this process, since a run may open one of its own.
# An error in connecting has no code. One that neither of these knows is waited out, briefly.
_RESTARTING = re.compile("the database system is|terminating connection|too many|connection slots")
_MISTAKEN = re.compile("password|authentication|does not exist|pg_hba|permi|timeout expired")
_THREADS = 7  # With the one that keeps claims alive, that makes 8 connections.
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
SET lock_timeout = '{lock}s'; SET idle_in_transaction_session_timeout = '15s';
SET default_transaction_isolation = 'read committed';
SELECT set_config(name, '0', false) FROM pg_settings WHERE name = 'idle_session_timeout'
"""
_MALFORMED = (
    "the Postgres URL is not valid: write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
    "with any @ / ? or % in the password percent-encoded"
)
_POOLED = (
    "is behind a pooler in transaction mode, where a crashed run would keep its session for ever: "
    "connect directly, or through a pool in session mode"
)


def escape(text: str) -> str:
    """As inside a JSON string, since Postgres text cannot hold NUL."""
    return json.dumps(clean(text), ensure_ascii=False)[1:-1]


class Connection(psycopg.Connection[Any]):
    outages: int  # How many its pool had seen when it was made.

    def one(self, query: str, values: Any = None) -> Any:
        return self.execute(query, values).fetchone()


Work: TypeAlias = Callable[[Connection], T]


class Pool:
    """Connects at first use. Statements run in threads, so it serves asyncio and trio alike."""

    def __init__(self, url: str) -> None:
        self.writer = secrets.randbits(63)  # Each connection holds an advisory lock on this.
        self.outages = 0
        self._url = url
        self._lock = threading.Lock()
        self._idle: list[Connection] = []
        self._closed = False
        # Its own, or tools that block would hold up the writes.
        self._threads = anyio.CapacityLimiter(_THREADS)

    def run(self, work: Work[T]) -> Effect[T, StoreError]:
        """Run `work`, which must be safe to repeat. It may raise a `StoreError` to fail with it."""
        return patiently(self._run(work), OUTAGE_SECONDS)

    @effect
    async def _run(self, work: Work[Any]) -> Any:
        failure: StoreError | Unavailable
        try:
            return await in_thread(lambda: self.use(work), self._threads)
        except (StoreError, Unavailable) as error:
            failure = error
        except Undecodable:
            failure = StoreError(f"{self._name} is damaged: restore it, or choose another")
        except (psycopg.Error, UnicodeError) as error:
            failure = StoreError(self._explained(error))
        return await fail(failure)

    def use(self, work: Work[T]) -> T:
        """Try `work` on this thread. It raises `Unavailable` if the server has gone away."""
        with self._lock:
            kept = self._idle.pop() if self._idle else None
        connection = kept or self._connect()
        try:
            return work(connection)
        except psycopg.Error as error:
            if not connection.broken:
                raise
            self._drop_all(connection.outages)  # The rest have most likely gone with it.
            if kept is None:
                raise Unavailable(self._explained(error)) from None
        finally:
            with self._lock:
                if connection.outages == self.outages and not (connection.closed or self._closed):
                    self._idle.append(connection)
                else:
                    connection.close()
        return self.use(work)  # It may have died long ago, with the server back since.

    def _drop_all(self, outages: int) -> None:
        with self._lock:
            if outages == self.outages:
                self.outages += 1
                while self._idle:
                    self._idle.pop().close()

    def close(self) -> None:
        """End this writer. Connections in use close as they come back."""
        self._closed = True
        self._drop_all(self.outages)

    def _explained(self, error: Exception) -> str:
        reason = str(error).strip().partition("\n")[0].rpartition("failed: ")[2]
        return f"{self._name} cannot be used: {' '.join(reason.removeprefix('FATAL:').split())}"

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
        outages = self.outages
        try:
            connection = Connection.connect(autocommit=True, **self._options)
        except psycopg.OperationalError as error:
            away = Unavailable(self._explained(error))
            if _RESTARTING.search(str(error)):
                _REACHED.add(self._url)
            if self._url not in _REACHED:
                if _MISTAKEN.search(str(error)):
                    raise
                away.seconds = FIRST_SECONDS
            raise away from None
        try:
            connection.outages = outages
            if self._shares_backends(connection):
                raise StoreError(f"{self._name} {_POOLED}")
            settings = _SETTINGS.format(lock=LOCK_SECONDS)
            connection.execute(f"{settings}; SELECT pg_advisory_lock_shared({self.writer})")
            encoding = connection.info.parameter_status("server_encoding")
            if encoding not in ("UTF8", "SQL_ASCII"):
                raise StoreError(f"{self._name} is in {encoding}: create one in UTF8")
            prepare(connection, self._name)
        except BaseException as error:
            broken = connection.broken
            connection.close()
            if broken and isinstance(error, psycopg.Error):
                raise Unavailable(self._explained(error)) from None
            raise
        _REACHED.add(self._url)
        return connection

    def _shares_backends(self, ours: Connection) -> bool:
        """Whether a pooler lends our backend to others, so that its lock says nothing of us."""
        if ours.one("SELECT pg_backend_pid()")[0] == ours.info.backend_pid:
            return False  # A pooler makes that number up.
        token, read = secrets.token_hex(8), "SELECT current_setting('effectagent.probe', true)"
        ours.execute(f"SET effectagent.probe = '{token}'")
        # The other client either gets the backend that we had, or we get another after it.
        with Connection.connect(**self._options) as other:
            return bool(other.one(read)[0] == token or ours.one(read)[0] != token)
