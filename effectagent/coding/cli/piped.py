"""Standard input, when it is a pipe or a file."""

from __future__ import annotations

import os
import stat
import sys

from effectagent.backends.local.decoding import decode, is_unicode
from effectagent.coding.cli.output import note, stop

_MAX_BYTES = 50 << 20


def read() -> str:
    """All of it. Exits with a usage error if it is not text."""
    data = sys.stdin.buffer.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        stop("standard input is over 50 MB: save it as a file, and name that in the prompt")
    found = decode(data)
    if found is None or "\0" in found.text[:8192]:
        stop("standard input is binary, not text")
    if not is_unicode(found.encoding):
        note(f"warning: standard input is read as {found.encoding}, so some letters may be wrong")
    return found.text


def warn_if_waiting() -> bool:
    """Say so if input is waiting. None is read, since a `while read` loop may own it."""
    if waiting := _is_waiting():
        note("warning: standard input is not read: pass --stdin to send it, or add < /dev/null")
    return waiting


def _is_waiting() -> bool:
    try:
        import fcntl
        import termios

        mode = os.fstat(number := sys.stdin.fileno()).st_mode
        piped = stat.S_ISFIFO(mode) or stat.S_ISREG(mode) or stat.S_ISSOCK(mode)
        return piped and any(fcntl.ioctl(number, termios.FIONREAD, bytes(4)))
    except (ImportError, OSError, ValueError):
        return False
