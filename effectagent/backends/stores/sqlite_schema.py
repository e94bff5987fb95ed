"""The tables of the SQLite store. A new file takes every step, and an older one those it lacks."""

import json
from contextlib import suppress
from pathlib import Path
from sqlite3 import Connection

from effectagent.backends.stores import FORMAT, too_new
from effectagent.domain import StoreError

_APPLICATION = 0x45464147
_STEPS = (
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
        f"PRAGMA application_id = {_APPLICATION}",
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


def format_of(db: Connection, path: Path) -> int:
    """The file's format, which is 0 if it is empty. It raises for a file that we must not write."""
    application, version, tables = db.execute(
        "SELECT a.*, v.*, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id a, pragma_user_version v"
    ).fetchone()
    if tables and application != _APPLICATION:
        raise StoreError(f"{path} is another program's database: choose another file")
    if version > FORMAT:
        raise too_new(f"the database {path}", version)
    return int(version) if tables else 0


def migrate(db: Connection, path: Path) -> None:
    """Bring the file to our format in one transaction, unless another process just has."""
    db.create_function("created_of", 1, _created_of)
    with db:
        db.execute("BEGIN IMMEDIATE")
        for step in _STEPS[format_of(db, path) :]:
            for statement in step:
                db.execute(statement)
        db.execute(f"PRAGMA user_version = {FORMAT}")


def _created_of(info: str) -> float:
    """SQLite's own JSON would round the last digit, and a page's cursor needs it exact."""
    with suppress(ValueError, TypeError, KeyError):  # One damaged row must not lock out the rest.
        return float(json.loads(info)["created"])
    return 0.0
