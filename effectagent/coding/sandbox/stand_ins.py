"""The empty folders that stand in for missing protected paths, since a mount needs a path.

Removing one takes its mounts away, in every sandbox. So each command that needs one holds a shared
lock on it, and the last to end removes it, whichever process that belongs to.
"""

import os
import re
import shlex
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress

from effectagent.coding.undo.scanning import STAND_IN

if sys.platform != "win32":
    import fcntl

# What `release` does, in bash, to the paths on its input. With `/.`, flock makes no file.
SWEEP = "xargs -0r -I{} flock -n {}/. rmdir {}"
_held: dict[int, str] = {}  # Some file systems keep no modes, by which we know those of others.


def is_one(path: str) -> bool:
    with suppress(OSError):
        marked = os.lstat(path).st_mode & 0o1777 | 0o55 == STAND_IN
        return (marked or path in _held.values()) and not os.listdir(path)
    return False


def is_vacant(path: str) -> bool:
    return is_one(path) or not os.path.lexists(path)


def hold(path: str) -> int:
    """Make one or share it, and give the descriptor for `release`."""
    while True:  # Another run may remove it until we have the lock.
        with suppress(FileExistsError):
            os.mkdir(path, STAND_IN)
        with suppress(FileNotFoundError), ExitStack() as undo:
            undo.callback(os.close, held := os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW))
            if _locks(held, fcntl.LOCK_SH, path):
                undo.pop_all()
                _held[held] = path
                return held


def release(path: str, held: int) -> None:
    with suppress(OSError):  # The user has put something in it.
        if _locks(held, fcntl.LOCK_EX | fcntl.LOCK_NB, path):
            os.rmdir(path)
    del _held[held]
    os.close(held)


def _locks(held: int, how: int, path: str) -> bool:
    """Whether we got the lock, on the folder that is still at `path`."""
    try:
        fcntl.flock(held, how)
    except OSError as error:  # Any other says that the file system has no locks.
        if isinstance(error, BlockingIOError):
            return False
    return os.path.samestat(os.fstat(held), os.lstat(path))


def unglobbed(workspace: str, empty: list[str], locked: Iterable[str]) -> str:
    """The bash that keeps them out of globs, so that `git add *` and `cp *.json` work."""
    # A glob gives relative names, so a real file of the same name in a subfolder would be lost too.
    real = {os.path.basename(path) for path in {*locked}.difference(empty)}
    names = {name for top, name in map(os.path.split, empty) if top == workspace} - real
    paths = (start + name for name in names for start in ("", "./", f"{workspace}/"))
    ignored = ":".join(re.sub(r"([^\w/.])", r"\\\1", path) for path in paths)
    return f"GLOBIGNORE={shlex.quote(ignored)}; shopt -u dotglob"
