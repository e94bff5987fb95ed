"""Writing files back. Each is replaced in one step, so a kill leaves none half written."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from effectagent.coding.undo.git import Git, GitFailed
from effectagent.coding.undo.scanning import DRAFT
from effectagent.coding.undo.snapshots import Change, Node, is_folder


def restore(git: Git, workspace: str, changes: Mapping[str, Change]) -> None:
    paths = sorted(changes)
    for path in reversed(paths):
        before, after = changes[path]
        if before and (not after or is_folder(before) != is_folder(after)):
            with _opened(workspace, path) as whole:
                _remove(whole, before)
    with _reading(git) as read:
        for path in paths:
            before, after = changes[path]
            if after and not (is_folder(before) and is_folder(after)):
                with _opened(workspace, path) as whole:
                    _make(whole, after, read)
    for path in reversed(paths):  # Last, since a folder's mode may shut us out.
        if is_folder(after := changes[path][1]):
            os.chmod(f"{workspace}/{path}", int(after.split()[1], 8))


@contextmanager
def _opened(workspace: str, path: str) -> Iterator[str]:
    """The whole path, with its folder writable meanwhile."""
    whole = f"{workspace}/{path}"
    if os.path.realpath(folder := os.path.dirname(whole)) != folder:
        raise GitFailed(f"a symlink has just appeared above {path}")
    mode = stat.S_IMODE(os.stat(folder).st_mode)
    if shut := not os.access(folder, os.W_OK):
        os.chmod(folder, mode | stat.S_IWUSR)
    try:
        with suppress(FileNotFoundError):  # A kill may have left one.
            os.unlink(f"{folder}/{DRAFT}")
        yield whole
    finally:
        if shut:
            os.chmod(folder, mode)


def _remove(whole: str, node: Node) -> None:
    with suppress(FileNotFoundError):
        os.unlink(f"{whole}/{DRAFT}" if is_folder(node) else whole)
    if is_folder(node):
        os.rmdir(whole)


def _make(whole: str, node: Node, read: Callable[[str], bytes]) -> None:
    kind, mode, *content = node.split()
    if kind == "folder":
        return os.mkdir(whole, int(mode, 8) | stat.S_IRWXU)
    draft = f"{os.path.dirname(whole)}/{DRAFT}"
    if kind == "link":
        os.symlink(os.fsdecode(read(*content)), draft)
    else:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(read(*content))
            file.flush()
            with suppress(OSError):  # Only root may give a file away.
                was = os.lstat(whole if os.path.lexists(whole) else os.path.dirname(whole))
                os.fchown(file.fileno(), was.st_uid, was.st_gid)
            os.fchmod(file.fileno(), int(mode, 8))
    return os.replace(draft, whole)


@contextmanager
def _reading(git: Git) -> Iterator[Callable[[str], bytes]]:
    with git.start("cat-file", "--batch") as process:

        def read(content: str) -> bytes:
            assert process.stdin and process.stdout
            process.stdin.write(f"{content}\n".encode())
            process.stdin.flush()
            header = process.stdout.readline().split()
            data = process.stdout.read(int(header[2]) + 1) if len(header) == 3 else b""
            if not data or len(data) <= int(header[2]):
                raise GitFailed(f"the checkpoints in {git.folder} are damaged")
            return data[:-1]

        yield read
