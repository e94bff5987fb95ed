"""Claims on Postgres: telling a live writer from a dead one, also across a restart of the server.

Every connection of a writer holds a shared advisory lock on the writer's number. The server drops
those when the process dies, so no claim needs a lease. It also drops them when it restarts or
ends a connection. So a writer with a claim keeps a connection open, and opens another at once
if it loses it, and a rival takes a writer for dead only after it has stayed away for a while.

That is all a courtesy. Safety rests on the claim in the session's row, which every append checks.
"""

import secrets
import threading
import time
from contextlib import suppress

import psycopg
from attrs import frozen

from effectagent.backends.stores import Unavailable, busy
from effectagent.backends.stores.postgres_pool import Connection, Pool, escape
from effectagent.domain import SessionNotFound, StoreError
from effectagent.kernel import Do, effect, fail, sleep

BEAT_SECONDS = 0.2
GRACE_SECONDS = 1.0  # How long a writer must be away to count as dead.
CLEARING_SECONDS = 0.5  # The server takes a moment to clear up after a process that ended.
_POLL_SECONDS = 0.05
_HOLDER = """
SELECT n, claim, CASE WHEN claim IS NOT NULL THEN EXISTS (
    SELECT FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 1
    AND (classid::bigint << 32 | objid::bigint)::text = split_part(claim, ':', 1)) END
FROM effectagent_sessions WHERE id = %s
"""
_TAKE = """
UPDATE effectagent_sessions SET claim = %(new)s
WHERE n = %(n)s AND (%(force)s OR claim IS NULL OR claim IN (%(old)s, %(new)s))
"""
_END = "UPDATE effectagent_sessions SET claim = NULL WHERE id = %s AND claim = %s"


@frozen
class _Held:
    n: int  # The session's number, since its id can be deleted and used again.
    outages: int  # How many the pool had seen when the claim was made.


class Claims:
    """The claims of one writer."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._held: dict[str, _Held] = {}
        self._unreleased: dict[str, str] = {}  # The session of each claim that is still to end.
        self._away: dict[tuple[int, str], float] = {}  # Since when each rival has been missed.
        self._closed = threading.Event()
        self._keeper: threading.Thread | None = None

    @effect
    def take(self, session: str, force: bool) -> Do[str, StoreError]:
        n, old = yield from self._when_free(session, force)
        claim, outages = f"{self._pool.writer}:{secrets.token_hex(4)}", self._pool.outages
        values = {"n": n, "new": claim, "old": old, "force": force}
        self._keep()
        try:
            taken = yield from self._pool.run(lambda db: db.execute(_TAKE, values).rowcount)
        except BaseException:
            self._unreleased[claim] = session  # The server may have made it, and not told us.
            raise
        if not taken:
            return (yield from fail(busy(session)))
        self._held[claim] = _Held(n, outages)
        return claim

    def _when_free(self, session: str, force: bool) -> Do[tuple[int, str | None], StoreError]:
        began = time.monotonic()
        while True:
            row = yield from self._pool.run(lambda db: db.one(_HOLDER, (escape(session),)))
            if row is None:
                return (yield from fail(SessionNotFound.of(session)))
            n, claim, connected = row
            if claim is None or force or claim in self._unreleased:
                return n, claim
            # An absence that we saw before an outage of our own proves nothing after it.
            rival, now = (self._pool.outages, claim.partition(":")[0]), time.monotonic()
            if connected:
                self._away.pop(rival, None)
                if claim in self._held or now - began >= CLEARING_SECONDS:
                    return (yield from fail(busy(session)))
            elif now - self._away.setdefault(rival, now) >= GRACE_SECONDS:
                return n, claim
            yield from sleep(_POLL_SECONDS)

    @effect
    def end(self, session: str, claim: str) -> Do[None, StoreError]:
        self._held.pop(claim, None)
        values = escape(session), claim
        try:
            yield from self._pool.run(lambda db: db.execute(_END, values).close())
        except BaseException:
            self._unreleased[claim] = session  # The keeper ends it when the server is back.
            raise

    def was_cut_off(self, claim: str, n: int) -> bool:
        """Whether we still mean to hold this claim on this session, and an outage came between."""
        held = self._held.get(claim)
        return held is not None and held.n == n and held.outages < self._pool.outages

    def _keep(self) -> None:
        """It is a thread, so that a busy or blocked event loop does not look like a dead one."""
        if self._keeper is None:
            self._keeper = threading.Thread(target=self._beat, name="effectagent", daemon=True)
            self._keeper.start()

    def _beat(self) -> None:
        while not self._closed.wait(BEAT_SECONDS):
            if self._held or self._unreleased:
                with suppress(psycopg.Error, StoreError, Unavailable):
                    self._pool.use(self._show_life)

    def _show_life(self, db: Connection) -> None:
        db.execute("SELECT")
        for claim, session in list(self._unreleased.items()):
            db.execute(_END, (escape(session), claim))
            del self._unreleased[claim]

    def close(self) -> None:
        self._closed.set()
