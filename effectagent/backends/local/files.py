"""The real file system. Only regular files are read or replaced, so nothing waits on a pipe."""

import errno
import os
import stat
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from effectagent.backends.stores import is_held
from effectagent.domain import ToolError
from effectagent.kernel import Do, Effect, blocking, effect
from effectagent.services.system import Kind, Location

_SPECIAL = "It is not a regular file"
# A path was resolved, so a symlink there was planted since it was checked.
_CAREFULLY = sum(getattr(os, flag, 0) for flag in ("O_NONBLOCK", "O_NOFOLLOW", "O_BINARY"))
_REPLACING = threading.Lock()  # Subagents may edit one file at once.


class LocalFiles:
    """`Files` on this machine, with `root` as the workspace."""

    def __init__(self, root: str | os.PathLike[str] = ".") -> None:
        self._given = os.path.abspath(root)

    def locate(self, path: str) -> Effect[Location, ToolError]:
        return _attempt("find", path, lambda: _locate(self._given, path))

    def entries(self, folder: str) -> Effect[Mapping[str, Kind], ToolError]:
        return _attempt("list", folder, lambda: {e.name: _kind(e) for e in os.scandir(folder)})

    def read(self, path: str, start: int, size: int) -> Effect[bytes, ToolError]:
        return _attempt("read", path, lambda: _read(path, start, size))

    def peek(self, paths: Sequence[str], size: int) -> Effect[list[bytes | None]]:
        return blocking(lambda: [_peek(path, size) for path in paths])

    def write(
        self, path: str, data: bytes, replacing: bytes | None = None
    ) -> Effect[bool, ToolError]:
        return _attempt("write", path, lambda: _write(path, data, replacing))


@effect
def _attempt(verb: str, path: str, work: Callable[[], Any]) -> Do[Any, ToolError]:
    try:
        return (yield from blocking(work))
    except (OSError, ValueError, RecursionError) as error:  # A NUL; a long chain of symlinks.
        reason = getattr(error, "strerror", None) or error
    raise ToolError(f"Cannot {verb} {path:.300}: {reason}.")


def _locate(given: str, path: str) -> Location:
    workspace = os.path.realpath(given)
    whole = os.path.join(workspace, os.path.expanduser(path))
    if len(whole) > 4096:
        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
    real, named = os.path.realpath(whole), os.path.normpath(whole)
    # At a loop of symlinks realpath gives up, and leaves the links after it unresolved.
    if os.path.realpath(real) != real:
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
    if (named + "/").startswith(given + "/"):  # The workspace may itself lie behind a symlink.
        named = workspace + named[len(given) :]
    kind: Kind = "missing"
    with suppress(FileNotFoundError, NotADirectoryError):
        mode = os.stat(real).st_mode
        kind = "file" if stat.S_ISREG(mode) else "folder" if stat.S_ISDIR(mode) else "special"
    return Location(real, named, kind, workspace, os.path.realpath(os.path.expanduser("~")))


def _kind(entry: os.DirEntry[str]) -> Kind:
    if entry.is_symlink():
        return "link"
    return "file" if entry.is_file() else "folder" if entry.is_dir() else "special"


def _open(path: str, flags: int) -> int:
    return os.open(path, flags | _CAREFULLY)


def _refuse_held(path: str) -> None:
    if is_held(path):
        raise OSError(errno.EBUSY, "It belongs to the session database")


def _read(path: str, start: int, size: int) -> bytes:
    _refuse_held(path)
    file, data = _open(path, os.O_RDONLY), b""  # A file object would double a search's time.
    try:
        if not stat.S_ISREG(os.fstat(file).st_mode):
            raise OSError(errno.EINVAL, _SPECIAL)
        if start:
            os.lseek(file, start, os.SEEK_SET)
        while len(data) < size and (more := os.read(file, size - len(data))):
            data += more
        return data
    finally:
        os.close(file)


def _peek(path: str, size: int) -> bytes | None:
    with suppress(OSError):
        return _read(path, 0, size)
    return None


def _write(path: str, data: bytes, replacing: bytes | None) -> bool:
    _refuse_held(path)
    before = os.lstat(path) if os.path.lexists(path) else None
    if before and not stat.S_ISREG(before.st_mode):
        raise OSError(errno.EINVAL, _SPECIAL)
    if before and not os.access(path, os.W_OK):  # A rename would not notice.
        raise OSError(errno.EACCES, "It is read-only")
    folder = os.path.dirname(path)
    with suppress(FileExistsError):  # A file is in the way, which opening says more clearly.
        os.makedirs(folder, exist_ok=True)
    draft = os.path.join(folder, f".effectagent-{os.urandom(6).hex()}.tmp")
    mode = 0o600 if before else 0o666
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if before:
            with suppress(OSError, AttributeError):  # Only root may give a file away.
                os.chown(draft, before.st_uid, before.st_gid)
            os.chmod(draft, stat.S_IMODE(before.st_mode))
        with _REPLACING:
            if replacing is not None and _read(path, 0, len(replacing) + 1) != replacing:
                return False
            if before and before.st_nlink > 1:
                overwrite(path, data)
            else:
                os.replace(draft, path)
        return True
    finally:
        with suppress(OSError):
            os.unlink(draft)


def overwrite(path: str, data: bytes) -> None:
    """Write in place, since a rename would part the file from its other names."""
    with open(path, "r+b", opener=_open) as file:
        end = file.seek(0, os.SEEK_END)
        try:  # What needs new room goes first, so that a full disk leaves the file as it was.
            file.write(data[end:])
            file.flush()
        except OSError:
            os.ftruncate(file.fileno(), end)
            raise
        file.seek(0)
        file.write(data[:end])
        file.truncate(len(data))
        os.fsync(file.fileno())
