"""The Postgres store. A session's row orders its writers, and holds the claim that appends check.

Safety rests on that check. The rest is a courtesy, to tell a live writer from a dead one:

Every connection of a writer holds a shared advisory lock on the writer's number. The server drops
those when the process dies, so no claim needs a lease. It also drops them when it restarts or
ends a connection. So a writer with a claim keeps a connection open, and opens another at once
if it loses it, and a rival takes a writer for dead only after it has stayed away for a while.
"""

import secrets
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from psycopg import RawCursor

from effectagent.backends import codec
from effectagent.backends.stores import busy, sql
from effectagent.backends.stores.postgres_pool import Connection, Pool, escape
from effectagent.domain import Record, StoreError
from effectagent.kernel import Do, Effect, effect, shield, sleep

BEAT_SECONDS = 0.2
GRACE_SECONDS = 1.0  # How long a writer must be away to count as dead.
CLEARING_SECONDS = 0.5  # The server takes a moment to clear up after a process that ended.
_POLL_SECONDS = 0.05
_HOLDER = """n, claim, CASE WHEN claim IS NOT NULL THEN EXISTS (
    SELECT FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 1
    AND (classid::bigint << 32 | objid::bigint)::text = split_part(claim, ':', 1)) END
"""
_TAKE = """
UPDATE $sessions SET claim = :claim
WHERE n = :n AND (:force OR claim IS NULL OR claim IN (:old, :claim))
"""
_UNCHANGED = b"SELECT FROM effectagent_sessions WHERE id = $1 AND length <= $2::bigint"
# Adds nothing unless the log is as long as expected, the claim holds, and every id is new.
# A column of the records is one text with a line for each, which costs far less than an array.
_APPEND = b"""
WITH new AS (
    SELECT * FROM unnest(
        string_to_array($4 || chr(10), chr(10)), string_to_array($5, chr(10)),
        string_to_array($6, chr(10))::float[], string_to_array($7, chr(10))::integer[]
    ) WITH ORDINALITY AS new (id, entry, time, tokens, number) WHERE entry IS NOT NULL
), grown AS (
    UPDATE effectagent_sessions s SET length = length + (SELECT count(*) FROM new),
    updated = (SELECT time FROM new ORDER BY number DESC LIMIT 1)
    WHERE id = $1 AND length = $2::bigint AND ($3::text IS NULL OR claim = $3)
    AND NOT EXISTS (SELECT FROM new, LATERAL (
        SELECT FROM effectagent_entries WHERE id = new.id AND session = s.n LIMIT 1) known)
    RETURNING n
)
INSERT INTO effectagent_entries SELECT n, $2 + number, id, entry, time, tokens FROM grown, new
"""
_DELETE = """
DELETE FROM $sessions WHERE root = (SELECT root FROM $sessions WHERE id = :id)
AND (:id IN (id, root) OR starts_with(id, :id || '/'))
"""
# Unique by digest, since an index refuses a long value.
_REMEMBER = r"""
INSERT INTO $facts (workspace, fact, digest) VALUES (:key, :fact, sha256(
    convert_to(:key, 'UTF8') || '\x00'::bytea || convert_to(:fact, 'UTF8'))) ON CONFLICT DO NOTHING
"""


def _values(session: str, records: Sequence[Record], length: int, claim: str | None) -> list[Any]:
    """Those of `_APPEND`."""
    rows = [
        (escape(r.id).encode(), codec.entry_bytes(r.entry), b"%r" % float(r.time), b"%d" % r.tokens)
        for r in records
    ]
    head = escape(session).encode(), b"%d" % length, None if claim is None else claim.encode()
    return [*head, *map(b"\n".join, zip(*rows, strict=True))]


class PostgresStore(sql.SqlStore):
    _database: Pool
    _remember = _REMEMBER

    def __init__(self, url: str) -> None:
        self._database = Pool(url)
        # Each claim's session by number, and the outages that the pool had seen when it was made.
        self._held: dict[str, tuple[int, int]] = {}
        self._unreleased: dict[str, str] = {}  # The session of each claim that is still to end.
        self._away: dict[tuple[int, str], float] = {}  # Since when each rival has been missed.
        # A thread, so that a busy or blocked event loop does not look like a dead one.
        self._keeper = threading.Thread(target=self._keep, name="effectagent", daemon=True)

    @effect
    def append(
        self, session: str, records: Sequence[Record], after: int, claim: str | None
    ) -> Do[list[Record], StoreError]:
        def append(db: Connection) -> list[Record]:
            with db.transaction():
                n, held, length = sql.locate(db, session, "n, claim, length", "FOR NO KEY UPDATE")
                if claim is not None and length < after:  # As after a failover to a late replica.
                    raise StoreError(f"the database has lost the end of {session}: resume it")
                if claim is not None and claim != held:
                    # Someone took us for dead. If they have left, and wrote nothing, we go on.
                    ours, outages = self._held.get(claim, (0, 0))
                    if held or length > after or ours != n or outages == self._database.outages:
                        raise busy(session)
                    db.ask(_TAKE, n=n, claim=claim, old=None, force=True)
                unique: dict[str, Record] = {}
                for record in records:
                    unique.setdefault(escape(record.id), record)
                query = "SELECT id FROM $entries WHERE session = :n AND id = ANY(:ids)"
                known = {id for (id,) in db.ask(query, n=n, ids=list(unique))}
                if new := [record for id, record in unique.items() if id not in known]:
                    values = _values(session, new, length, claim)
                    RawCursor(db).execute(_APPEND, [value and value.decode() for value in values])
            alone = length == after and len(new) == len(records)
            return new if alone else sql.records_in(db, sql.span(n, after))

        if 0 < len(records) == len({each.id for each in records}) and not sql.is_heavy(records):
            values = _values(session, records, after, claim)
            result = yield from self._database.quickly(_APPEND, *values)
            if result and result.command_tuples:  # Nearly always.
                return list(records)
        return (yield from self._database.run(append))

    @effect
    def read(
        self, session: str, after: int = 0, limit: int | None = None
    ) -> Do[list[Record], StoreError]:
        # Every step asks, and nearly always nothing is new.
        values = escape(session).encode(), b"%d" % after
        same = yield from self._database.quickly(_UNCHANGED, *values)
        return [] if same and same.ntuples else (yield from super().read(session, after, limit))

    def delete(self, session: str) -> Effect[None, StoreError]:
        return self._database.run(lambda db: db.ask(_DELETE, id=session).close())

    def claim(self, session: str, force: bool = False) -> Effect[str, StoreError]:
        return shield(self._claim(session, force))  # Abandoned, it would leave a claim for ever.

    @effect
    def _claim(self, session: str, force: bool) -> Do[str, StoreError]:
        pool, began = self._database, time.monotonic()
        while True:
            n, old, connected = yield from pool.run(lambda db: sql.locate(db, session, _HOLDER))
            if old is None or force or old in self._unreleased:
                break
            # An absence that we saw before an outage of our own proves nothing after it.
            rival, now = (pool.outages, old.partition(":")[0]), time.monotonic()
            if connected:
                self._away.pop(rival, None)
                if old in self._held or now - began >= CLEARING_SECONDS:
                    raise busy(session)
            elif now - self._away.setdefault(rival, now) >= GRACE_SECONDS:
                break
            yield from sleep(_POLL_SECONDS)
        new, outages = f"{pool.writer}:{secrets.token_hex(4)}", pool.outages
        if not self._keeper.ident:
            self._keeper.start()
        if not (yield from self._change(_TAKE, session, new, n=n, old=old, force=force)):
            raise busy(session)
        self._held[new] = n, outages
        return new

    @effect
    def release(self, session: str, claim: str) -> Do[None, StoreError]:
        self._held.pop(claim, None)
        yield from self._change(sql.RELEASE, session, claim)

    def _change(self, query: str, id: str, claim: str, **values: object) -> Do[int, StoreError]:
        """Make or end a claim. If we never learn the outcome, the keeper ends it when it can."""
        try:
            changing = self._database.run(lambda db: db.ask(query, id=id, claim=claim, **values))
            return int((yield from changing).rowcount)
        except BaseException:
            self._unreleased[claim] = id
            raise

    def _keep(self) -> None:
        def show_life(db: Connection) -> None:
            db.execute("SELECT")
            for claim, session in list(self._unreleased.items()):
                db.ask(sql.RELEASE, id=session, claim=claim)
                del self._unreleased[claim]

        pool, quiet = self._database, 0.0  # A writer that is at work shows life by that.
        while not pool.closed.wait(BEAT_SECONDS - quiet if quiet < BEAT_SECONDS else BEAT_SECONDS):
            quiet = time.monotonic() - pool.heard
            if self._unreleased or (self._held and quiet >= BEAT_SECONDS):
                with suppress(StoreError, sql.Unavailable):
                    pool.use(show_life)
