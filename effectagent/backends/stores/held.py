"""The SQLite databases that this process has open, and its other stores.

Closing any descriptor of a file drops the process's locks on it, so a tool that so much as read a
database in its workspace would let another process corrupt it.
"""

from __future__ import annotations

import re

HELD: list[str] = []
CHECKPOINTS: set[str] = set()  # Folders. They hold copies of files that a rule may hide.
_COMPANION = re.compile(r"-(wal|shm|journal|writer-[0-9a-f]+)$")


def is_held(path: str) -> bool:
    return bool(HELD) and (path in HELD or _COMPANION.sub("", path) in HELD)
