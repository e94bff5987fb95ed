"""The tables of the SQL stores. A new database takes every step, an older one those it lacks."""

import json
from contextlib import suppress
from sqlite3 import Connection
from typing import Any

from effectagent.backends.stores import FORMAT
from effectagent.domain import StoreError

_OURS = 0x45464147  # SQLite's application id, and the Postgres lock that a migration holds.
_SQLITE = (
    (
        """CREATE TABLE sessions (n INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE,
            root TEXT NOT NULL, info TEXT NOT NULL, claim TEXT)""",
        "CREATE INDEX trees ON sessions (root)",
        # An entry's n is its session's n shifted left by 32 bits, plus its position.
        """CREATE TABLE entries (n INTEGER PRIMARY KEY, id TEXT NOT NULL, time REAL NOT NULL,
            tokens INTEGER NOT NULL, entry TEXT NOT NULL)""",
        "CREATE UNIQUE INDEX ids ON entries (n >> 32, id)",
        "CREATE TABLE snapshots (session INTEGER PRIMARY KEY, view TEXT NOT NULL)",
        """CREATE TABLE facts (n INTEGER PRIMARY KEY, workspace TEXT NOT NULL, fact TEXT NOT NULL,
            UNIQUE (workspace, fact))""",
        f"PRAGMA application_id = {_OURS}",
    ),
    (
        "ALTER TABLE sessions ADD owner TEXT",
        "ALTER TABLE sessions ADD created REAL NOT NULL DEFAULT 0",
        "UPDATE sessions SET created = created_of(info)",
        "CREATE INDEX newest ON sessions (created, id) WHERE root = id",
        "CREATE INDEX owners ON sessions (owner, created, id) WHERE root = id AND owner NOT NULL",
        "DROP TABLE IF EXISTS search",  # The index of format 1, which could forget no session.
        """CREATE TABLE terms (n INTEGER NOT NULL, remaining INTEGER NOT NULL, id TEXT NOT NULL,
            size INTEGER NOT NULL, terms TEXT NOT NULL, UNIQUE (n, remaining))""",
    ),
    ("DELETE FROM terms",),  # Format 3 has new kinds of entries, and `recall` indexes them anew.
)
_POSTGRES = (
    """
CREATE TABLE effectagent_format AS SELECT 1 AS version;
CREATE TABLE effectagent_sessions (
    n bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, id text NOT NULL UNIQUE, root text NOT NULL,
    info text NOT NULL, claim text, length integer NOT NULL DEFAULT 0, updated double precision);
CREATE INDEX ON effectagent_sessions (root);
CREATE TABLE effectagent_entries (
    session bigint REFERENCES effectagent_sessions ON DELETE CASCADE, position integer,
    id text NOT NULL, entry text NOT NULL, time double precision NOT NULL, tokens integer NOT NULL,
    PRIMARY KEY (session, position), UNIQUE (id, session));
CREATE TABLE effectagent_snapshots (
    session bigint PRIMARY KEY REFERENCES effectagent_sessions ON DELETE CASCADE,
    view text NOT NULL);
CREATE TABLE effectagent_facts (
    n bigint GENERATED ALWAYS AS IDENTITY, workspace text NOT NULL, fact text NOT NULL,
    digest bytea PRIMARY KEY);
CREATE INDEX ON effectagent_facts USING hash (workspace);
""",
    # `info` is not read as JSON, since Postgres refuses JSON that holds a NUL.
    """
ALTER TABLE effectagent_sessions ADD owner text, ADD created double precision NOT NULL DEFAULT 0;
UPDATE effectagent_sessions
SET created = coalesce(substring(info FROM '"created":([-+.0-9e]+)')::double precision, 0);
CREATE INDEX ON effectagent_sessions (created, id) WHERE root = id;
CREATE INDEX ON effectagent_sessions (owner, created, id) WHERE root = id;
DROP TABLE IF EXISTS effectagent_terms;
CREATE TABLE effectagent_terms (
    session bigint REFERENCES effectagent_sessions ON DELETE CASCADE, position integer,
    remaining integer, id text NOT NULL, size integer NOT NULL, terms text NOT NULL,
    PRIMARY KEY (session, position, remaining));
""",
    "TRUNCATE effectagent_terms;",
)


def _readable(version: int, name: str) -> int:
    if version > FORMAT:
        problem = f"{name} has the newer format {version}, and this version reads format {FORMAT}"
        raise StoreError(f"{problem}: upgrade effectagent")
    return version


def sqlite_format(db: Connection, name: str) -> int:
    """The file's format, which is 0 if it is empty. It raises for a file that we must not write."""
    application, version, tables = db.execute(
        "SELECT a.*, v.*, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id a, pragma_user_version v"
    ).fetchone()
    if tables and application != _OURS:
        raise StoreError(f"{name} is another program's database: choose another file")
    return _readable(version, f"the database {name}") if tables else 0


def migrate_sqlite(db: Connection, name: str) -> None:
    """Bring the file to our format in one transaction, unless another process just has."""
    db.create_function("created_of", 1, _created_of)
    with db:
        db.execute("BEGIN IMMEDIATE")
        for step in _SQLITE[sqlite_format(db, name) :]:
            for statement in step:
                db.execute(statement)
        db.execute(f"PRAGMA user_version = {FORMAT}")


def _created_of(info: str) -> float:
    """SQLite's own JSON would round the last digit, and a page's cursor needs it exact."""
    with suppress(ValueError, TypeError, KeyError):  # One damaged row must not lock out the rest.
        return float(json.loads(info)["created"])
    return 0.0


def migrate_postgres(db: Any, name: str) -> None:
    """Bring the database to our format, unless another process just has."""

    def version() -> int:
        if db.one("SELECT to_regclass('effectagent_format') IS NULL")[0]:
            return 0
        return _readable(db.one("SELECT max(version) FROM effectagent_format")[0] or 1, name)

    if version() < FORMAT:
        # Not a transaction's lock: only a later transaction is sure to see new tables.
        db.execute(f"SELECT pg_advisory_lock({_OURS})")
        if steps := "".join(_POSTGRES[version() :]):  # Sent together, they are one transaction.
            db.execute(f"{steps} UPDATE effectagent_format SET version = {FORMAT}")
        db.execute(f"SELECT pg_advisory_unlock({_OURS})")
