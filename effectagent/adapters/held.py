"""The SQLite databases that this process has open.

Closing any descriptor of a file drops the process's locks on it, so a tool that so much as read a
database in its workspace would let another process corrupt it.
"""

from __future__ import annotations

import re

HELD: list[str] = []
_COMPANION = re.compile(r"-(wal|shm|journal|writer-[0-9a-f]+)$")


def is_held(path: str) -> bool:
    return bool(HELD) and (path in HELD or _COMPANION.sub("", path) in HELD)
