"""What the SQLite and Postgres stores share, which is all but appending and claiming.

A query has `:name` for a value, and `$name` for words that its database fills in: a table, or

- `$entry`, `$bytes`, `$session` and `$position`: an entry's JSON, its size, and where it is.
- `$span`: the rows of session `:n` past position `:after` and up to `:end`, which `$order` sorts.
- `$length` and `$updated`: the count of a session's entries, and the time of its last.
"""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from attrs import evolve, frozen

from effectagent.backends import codec
from effectagent.backends.stores import index
from effectagent.domain import Record, SessionInfo, SessionNotFound, StoreError, View
from effectagent.features.recall.search import Matches, Query, matches
from effectagent.kernel import Clock, Do, Effect, effect, service, sleep
from effectagent.kernel.effects import T
from effectagent.services import Store

TABLES = "sessions", "entries", "terms", "snapshots", "facts"
LAST = (1 << 32) - 1  # No position is higher.
# So many tokens take milliseconds to store or to load, which the event loop cannot spare.
HEAVY_TOKENS = 100_000
ENTRY_TOKENS = 300  # What an entry costs beside its text.
RELEASE = "UPDATE $sessions SET claim = NULL WHERE id = :id AND claim = :claim"
_IN_ORDER = "$span ORDER BY $order"
_INDEX_BYTES = 1 << 18  # Of entries to index at a time, but always at least one entry.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.2


class Connection(Protocol):
    def ask(self, query: str, **values: object) -> Any:
        """Give a cursor. Text is put in the form that the database keeps, apart from `json`."""

    def text(self, kept: str) -> str:
        """The text that `ask` put in this form."""

    def add_terms(self, n: int, rows: Sequence[index.Row]) -> None:
        """Keep the rows that are new, if the session still exists."""


Work: TypeAlias = Callable[[Any], T]
"""It takes a `Connection`, may raise a `StoreError`, and must be safe to repeat."""


class Database(Protocol):
    def run(self, work: Work[T], *, write: bool = ..., vital: bool = ...) -> Effect[T, StoreError]:
        """Run work that is brief. It is `vital` to a run under way, which has work to lose."""

    def aside(self, work: Work[T]) -> Effect[T, StoreError]:
        """Run work that may take long, so in another thread."""

    def close(self) -> None: ...


class Unavailable(Exception):
    """The database may well answer later. The message is for the case that it never does."""

    seconds = math.inf  # A shorter limit than the caller's, if there is less reason to hope.


@effect
def patiently(work: Effect[Any, Any], seconds: float) -> Do[Any, StoreError]:
    """Run `work` again and again, for as long as the database is unavailable, up to `seconds`."""
    began, waited, pause = math.inf, 0.0, _FIRST_PAUSE
    while True:
        try:
            return (yield from work)
        except Unavailable as error:
            problem, limit = str(error), min(seconds, error.seconds)
        now = yield from service(Clock).now()
        began = min(began, now)
        if (waited := max(waited, now - began)) >= limit:  # A clock may be set back.
            raise StoreError(f"{problem} (waited {limit:g} s)")
        # The pauses differ, or all the sessions that wait would wake in one turn of the loop.
        nap = pause * random.uniform(0.5, 1)
        yield from sleep(nap)
        waited, pause = waited + nap, min(2 * pause, _LONGEST_PAUSE)


def is_heavy(records: Sequence[Record]) -> bool:
    return sum([record.tokens + ENTRY_TOKENS for record in records]) > HEAVY_TOKENS


def locate(db: Connection, session: str, what: str = "n", lock: str = "") -> Any:
    """Columns of a session's row. Its number `n`, unlike its id, is never used again."""
    row = db.ask(f"SELECT {what} FROM $sessions WHERE id = :id {lock}", id=session).fetchone()
    if row is None:
        raise SessionNotFound.of(session)
    return row


def span(n: int, after: int, limit: int | None = None) -> dict[str, Any]:
    return {"n": n, "after": after, "end": LAST if limit is None else min(after + limit, LAST)}


def records_in(db: Connection, values: dict[str, Any], test: str = _IN_ORDER) -> list[Record]:
    rows = db.ask(f"SELECT id, $entry, time, tokens FROM $entries WHERE {test}", **values)
    return [Record(db.text(id), codec.decode_entry(entry), *rest) for id, entry, *rest in rows]


def _info(row: Any) -> SessionInfo:
    info: SessionInfo = codec.decode(row[0], SessionInfo)
    return info if row[1] is None else evolve(info, updated=row[1])


def _listing(test: str, **values: object) -> Work[list[SessionInfo]]:
    query = f"SELECT info, $updated FROM $sessions WHERE {test}"
    return lambda db: list(map(_info, db.ask(query, **values)))


class SqlStore(Store):
    _database: Database
    _remember: str  # The query that adds a fact, unless it is there.

    def close(self) -> None:
        self._database.close()

    @effect
    def create(self, info: SessionInfo) -> Effect[bool, StoreError]:
        query = (
            "INSERT INTO $sessions (id, root, owner, created, info) "
            "VALUES (:id, :root, :owner, :created, :json) ON CONFLICT DO NOTHING"
        )
        row = {name: getattr(info, name) for name in ("id", "root", "owner", "created")}
        text, tries = codec.encode(info), itertools.count()

        def create(db: Connection) -> bool:
            again = next(tries) > 0  # The first try may have worked, with its answer lost.
            made = db.ask(query, json=text, **row).rowcount
            return bool(made or (again and locate(db, info.id, "info")[0] == text))

        return self._database.run(create, write=True)

    def find(self, session: str) -> Effect[SessionInfo, StoreError]:
        return self._database.run(lambda db: _info(locate(db, session, "info, $updated")))

    def sessions(self, root: str | None = None) -> Effect[list[SessionInfo], StoreError]:
        if root is None:
            return self._database.aside(_listing("root = id ORDER BY n"))
        return self._database.run(_listing("root = :root ORDER BY n", root=root))

    def newest(
        self, owner: str | None, limit: int, before: tuple[float, str] | None = None
    ) -> Effect[list[SessionInfo], StoreError]:
        created, id = before or (math.inf, "")
        test = (
            f"root = id {'' if owner is None else 'AND owner = :owner'} "
            "AND (created, id) < (:created, :id) ORDER BY created DESC, id DESC LIMIT :limit"
        )
        return self._database.run(_listing(test, owner=owner, created=created, id=id, limit=limit))

    def read(
        self, session: str, after: int = 0, limit: int | None = None
    ) -> Effect[list[Record], StoreError]:
        return self._database.aside(
            lambda db: records_in(db, span(locate(db, session)[0], after, limit))
        )

    def get(self, session: str, id: str, after: int = 0) -> Effect[Record | None, StoreError]:
        def get(db: Connection) -> Record | None:
            values = {"n": locate(db, session)[0], "id": id, "after": after}
            found = records_in(db, values, "$session = :n AND id = :id AND $position > :after")
            return found[0] if found else None

        return self._database.aside(get)

    def search(
        self, session: str, query: str, after: int, limit: int
    ) -> Effect[list[str], StoreError]:
        found = self._database.run(lambda db: _Index(self._database, *locate(db, session)))
        return found.bind(lambda terms: index.search(terms, query, after, limit))

    def save(self, view: View) -> Effect[None, StoreError]:
        def save(db: Connection) -> None:
            query = "INSERT INTO $snapshots VALUES (:n, :json) ON CONFLICT (session) DO UPDATE"
            (n,) = locate(db, view.info.id)
            db.ask(f"{query} SET view = excluded.view", n=n, json=codec.encode_view(view))

        return self._database.run(save, write=True)

    def load(self, session: str) -> Effect[View | None, StoreError]:
        def load(db: Connection) -> View | None:
            (text,) = locate(db, session, "(SELECT view FROM $snapshots WHERE session = n)")
            return codec.decode_view(text or "")

        return self._database.run(load)

    def facts(self, workspace: str, limit: int) -> Effect[list[str], StoreError]:
        query = "SELECT fact FROM $facts WHERE workspace = :key ORDER BY n DESC LIMIT :limit"
        return self._database.run(
            lambda db: [db.text(fact) for (fact,) in db.ask(query, key=workspace, limit=limit)]
        )

    def remember(self, workspace: str, facts: Sequence[str]) -> Effect[None, StoreError]:
        return self._for_each(self._remember, workspace, facts)

    def forget(self, workspace: str, facts: Sequence[str]) -> Effect[None, StoreError]:
        query = "DELETE FROM $facts WHERE workspace = :key AND fact = :fact"
        return self._for_each(query, workspace, facts)

    def _for_each(self, query: str, key: str, facts: Sequence[str]) -> Effect[None, StoreError]:
        # On Postgres each is a transaction, or writers with another order of facts would deadlock.
        def change(db: Connection) -> None:
            for fact in facts:
                db.ask(query, key=key, fact=fact)

        return self._database.run(change, write=True)


@frozen
class _Index:
    database: Database
    n: int

    def unindexed(self) -> Effect[tuple[int, list[Record]], StoreError]:
        def unindexed(db: Connection) -> tuple[int, list[Record]]:
            query = "SELECT $position FROM $terms WHERE $span AND remaining = 0 ORDER BY $order"
            (done,) = db.ask(f"{query} DESC LIMIT 1", **span(self.n, 0)).fetchone() or [0]
            query = f"SELECT $bytes FROM $entries WHERE {_IN_ORDER}"
            ends = itertools.accumulate(n for (n,) in db.ask(query, **span(self.n, done, 1000)))
            fitting = list(itertools.takewhile(lambda end: end < _INDEX_BYTES, ends))
            return done, records_in(db, span(self.n, done, len(fitting) + 1))

        return self.database.aside(unindexed)

    def add(self, rows: Sequence[index.Row]) -> Effect[None, StoreError]:
        return self.database.run(lambda db: db.add_terms(self.n, rows), write=True, vital=True)

    def scan(self, low: int, high: int, wanted: Query) -> Effect[Matches, StoreError]:
        def scan(db: Connection) -> Matches:
            query = f"SELECT id, size, terms FROM $terms WHERE {_IN_ORDER}"
            rows = db.ask(query, n=self.n, after=low, end=high)
            return matches(((db.text(id), size, terms) for id, size, terms in rows), wanted)

        return self.database.aside(scan)
