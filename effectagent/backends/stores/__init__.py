"""Implementations of `Store`, and the files that they use, which tools must leave alone."""

import re

from effectagent.domain import SessionBusy

FORMAT = 3
# The SQLite databases that this process has open. Closing any descriptor of a file drops the
# process's locks on it, so a tool that so much as read one would let another process corrupt it.
HELD: list[str] = []
CHECKPOINTS: set[str] = set()  # Folders. They hold copies of files that a rule may hide.
_COMPANION = re.compile(r"-(wal|shm|journal|writer-[0-9a-f]+)$")


def is_held(path: str) -> bool:
    return bool(HELD) and (path in HELD or _COMPANION.sub("", path) in HELD)


def busy(session: str) -> SessionBusy:
    return SessionBusy(f"session {session} is in use by another run: wait for it, or fork it")
