"""What `run` is given beside its prompt: standard input, and pictures."""

from __future__ import annotations

import os
import select
import stat
import sys
from collections.abc import Sequence
from pathlib import Path

from returns.result import Failure

from effectagent import run_sync
from effectagent.backends.local.attachments import attached
from effectagent.backends.local.decoding import decode, is_unicode
from effectagent.coding.cli.output import note, stop
from effectagent.domain import Image

_MAX_BYTES = 50 << 20
_SILENCE = 3.0  # Seconds. A program that starts us may leave a pipe open, and never write to it.


def read() -> str:
    """All of standard input. Exits with a usage error if it is not text."""
    data = sys.stdin.buffer.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        stop("standard input is over 50 MB: save it as a file, and name that in the prompt")
    found = decode(data)
    if found is None or "\0" in found.text[:8192]:
        stop("standard input is binary, not text")
    if not is_unicode(found.encoding):
        note(f"warning: standard input is read as {found.encoding}, so some letters may be wrong")
    return found.text


def offered() -> str:
    """Standard input, if a file or a pipe that speaks was put there for us."""
    try:
        mode = os.fstat(number := sys.stdin.fileno()).st_mode
        if stat.S_ISREG(mode):  # One that is partly read belongs to a `while read` loop.
            return "" if os.lseek(number, 0, os.SEEK_CUR) else read()
        if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
            return ""
        if os.name != "posix" or select.select([number], [], [], _SILENCE)[0]:
            return read()
    except (OSError, ValueError):  # It is closed, or a stand-in with no descriptor.
        return ""
    advice = "pass --stdin to wait for it, or add < /dev/null"
    note(f"warning: standard input was silent for {_SILENCE:g} s, so it is not sent: {advice}")
    return ""


def pictures(paths: Sequence[Path]) -> list[Image]:
    """Exits with a usage error, before a session is made, if one cannot be sent."""
    if not paths:
        return []
    found = run_sync(attached("", paths))
    if isinstance(found, Failure):
        stop(f"--image: {found.failure()}")
    if found.unwrap().text:
        stop("--image takes a picture or a PDF: pipe a text file in instead")
    return list(found.unwrap().images)
