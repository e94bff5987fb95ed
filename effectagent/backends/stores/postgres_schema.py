"""The tables of the Postgres store. A database takes those of the steps that it lacks."""

from typing import Any

from psycopg import Connection

from effectagent.backends.stores import FORMAT, too_new

_LOCK = 0x45464147
_STEPS = (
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


def prepare(db: Connection[Any], name: str) -> None:
    """Bring the database to our format, unless another process just has."""
    if _format_of(db, name) == FORMAT:
        return
    # Not a transaction's lock: only a later transaction is sure to see new tables.
    db.execute("SELECT pg_advisory_lock(%s)", (_LOCK,))
    if steps := "".join(_STEPS[_format_of(db, name) :]):
        # Statements that are sent together are one transaction.
        db.execute(f"{steps} UPDATE effectagent_format SET version = {FORMAT}")
    db.execute("SELECT pg_advisory_unlock(%s)", (_LOCK,))


def _format_of(db: Connection[Any], name: str) -> int:
    if db.execute("SELECT to_regclass('effectagent_format') IS NULL").fetchall()[0][0]:
        return 0
    [(version,)] = db.execute("SELECT coalesce(max(version), 1) FROM effectagent_format")
    if version > FORMAT:
        raise too_new(name, version)
    return int(version)
