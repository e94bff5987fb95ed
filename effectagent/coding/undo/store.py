"""`Checkpoints`, with one repository for each workspace. Sessions share its objects."""

import hashlib
import json
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from subprocess import Popen
from typing import TypeVar

from effectagent.backends.local.files import overwrite
from effectagent.backends.stores import CHECKPOINTS
from effectagent.coding.undo.git import Git, joined, parted
from effectagent.coding.undo.scanning import DRAFT, Scanner
from effectagent.coding.undo.snapshots import Change, Linked, Node, Snapshot, is_file, is_folder
from effectagent.domain import RewindError, SessionInfo
from effectagent.kernel import Effect, blocking

T = TypeVar("T")

_KINDS = {"100644": "file 644 ", "100755": "file 755 ", "120000": "link 777 "}
_SCANNERS = 8


class GitCheckpoints:
    """All work is done in threads and in git's processes, so no other session waits for it."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(os.path.realpath(os.path.expanduser(folder)))
        self._program = shutil.which("git")  # Before any command can put its own on PATH.
        self._git = cache(Git)
        self._scanner = lru_cache(_SCANNERS)(Scanner)
        self._order = 0

    def take(
        self, owner: SessionInfo, workspace: str, also: Sequence[str] = ()
    ) -> Effect[Snapshot, RewindError]:
        def work(git: Git) -> Snapshot:
            CHECKPOINTS.add(str(self._folder))
            made = self._scanner(git, workspace).snapshot(also)
            if not (ref := git.folder / _refs(owner) / made).exists():
                ref.with_suffix(".lock").unlink(missing_ok=True)
                git.run("update-ref", f"{_refs(owner)}/{made}", made)
            self._order = max(self._order + 1, time.time_ns() // 1000)
            return Snapshot(workspace, made, self._order)

        return self._on(workspace, work)

    def nodes(self, snapshot: Snapshot) -> Effect[Mapping[str, Node], RewindError]:
        return self._on(snapshot.workspace, lambda git: _nodes(git, snapshot.id))

    def restore(self, workspace: str, changes: Mapping[str, Change]) -> Effect[None, RewindError]:
        return self._on(workspace, lambda git: _restore(git, workspace, changes))

    def diff(self, workspace: str, changes: Mapping[str, Change]) -> Effect[str, RewindError]:
        return self._on(workspace, lambda git: _diff(git, changes))

    def share(self, owner: SessionInfo, other: SessionInfo) -> Effect[None, RewindError]:
        def copy(git: Git) -> None:
            source, target = git.folder / _refs(owner), git.folder / _refs(other)
            shutil.copytree(source, target, dirs_exist_ok=True)

        return self._on_each(owner, copy)

    def release(self, owner: SessionInfo) -> Effect[None, RewindError]:
        return self._on_each(owner, lambda git: _release(git, git.folder / _refs(owner)))

    def _on(self, workspace: str, work: Callable[[Git], T]) -> Effect[T, RewindError]:
        return blocking(lambda: self._locked(self._folder / _digest(workspace), work))

    def _on_each(self, owner: SessionInfo, work: Callable[[Git], None]) -> Effect[None]:
        def each() -> None:
            for refs in self._folder.glob(f"*/{_refs(owner)}"):
                self._locked(refs.parents[2], work)

        return blocking(each)

    def _locked(self, repository: Path, work: Callable[[Git], T]) -> T:
        if self._program is None:
            raise RewindError("checkpoints need git, which is not on PATH")
        try:
            with (git := self._git(self._program, repository)).locked():
                return work(git)
        except OSError as error:
            raise RewindError(str(error)) from None


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


def _refs(owner: SessionInfo) -> str:
    """Two databases may both have a session of this id, but not from the same instant."""
    return "refs/sessions/" + _digest(f"{owner.id}\0{owner.created:.3f}")


def _release(git: Git, refs: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(refs)
        git.outdate()
    if any(refs.parent.glob("*/*")):
        git.run("prune", "--expire=now")
    elif git.folder.exists():
        shutil.rmtree(git.folder)


def _nodes(git: Git, snapshot: str) -> dict[str, Node]:
    try:
        rows = parted(git.run("ls-tree", "-r", "-z", f"{snapshot}:files"))
        notes: dict[str, str] = json.loads(git.run("cat-file", "blob", f"{snapshot}:notes"))
    except RewindError:
        raise RewindError(f"a checkpoint is no longer in {git.folder.parent}") from None
    split = (row.partition("\t") for row in rows)
    nodes = {path: _KINDS[head[:6]] + head[12:] for head, _, path in split}
    for path, note in notes.items():
        mode, _, inode = note.partition(" ")
        if not mode.isdigit():
            nodes[path] = note
        elif path in nodes:
            nodes[path] = f"file {mode} {nodes[path].split()[2]}"
            if inode:
                nodes[path] = linked = Linked(nodes[path])
                linked.inode = int(inode)
    return nodes


def _diff(git: Git, changes: Mapping[str, Change]) -> str:
    trees = []
    with tempfile.TemporaryDirectory() as folder:
        for side in (0, 1):
            rows = (f"{_entry(c[side])}\t{path}" for path, c in changes.items() if is_file(c[side]))
            index = f"{folder}/{side}"
            git.run("update-index", "-z", "--index-info", feed=joined(rows), index=index)
            trees.append(git.run("write-tree", index=index).strip())
    return os.fsencode(git.run("diff-tree", "-r", "-p", "-M", *trees)).decode(errors="replace")


def _entry(node: Node) -> str:
    kind, mode, content = node.split()
    if kind == "link":
        return f"120000 {content}"
    return f"{100755 if int(mode, 8) & 0o100 else 100644} {content}"


def _restore(git: Git, workspace: str, changes: Mapping[str, Change]) -> None:
    paths = sorted(changes)
    for path in reversed(paths):
        before, after = changes[path]
        if before and (not after or is_folder(before) != is_folder(after)):
            with _opened(workspace, path) as whole:
                with suppress(FileNotFoundError):
                    os.unlink(f"{whole}/{DRAFT}" if is_folder(before) else whole)
                if is_folder(before):
                    os.rmdir(whole)
    with git.start("cat-file", "--batch") as batch:
        for path in paths:
            before, after = changes[path]
            if after and not (is_folder(before) and is_folder(after)):
                with _opened(workspace, path) as whole:
                    _make(whole, after, batch)
    for path in reversed(paths):  # Last, since a folder's mode may shut us out.
        if is_folder(after := changes[path][1]):
            os.chmod(f"{workspace}/{path}", int(after.split()[1], 8))


@contextmanager
def _opened(workspace: str, path: str) -> Iterator[str]:
    """The whole path, with its folder writable meanwhile."""
    whole = f"{workspace}/{path}"
    if os.path.realpath(folder := os.path.dirname(whole)) != folder:
        raise RewindError(f"a symlink has just appeared above {path}")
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


def _make(whole: str, node: Node, batch: Popen[bytes]) -> None:
    """A file is replaced in one step, so that a kill leaves none half written."""
    kind, mode, *name = node.split()
    if kind == "folder":
        return os.mkdir(whole, int(mode, 8) | stat.S_IRWXU)
    data, draft = _content(batch, *name), f"{os.path.dirname(whole)}/{DRAFT}"
    was = os.lstat(whole if os.path.lexists(whole) else os.path.dirname(whole))
    is_shared = stat.S_ISREG(was.st_mode) and was.st_nlink > 1
    # In place only for the links that it had then. A file linked here since is not ours to change.
    if isinstance(node, Linked) and was.st_ino == node.inode and is_shared:
        with suppress(PermissionError):  # It is another user's, so only its name is ours.
            os.chmod(whole, int(mode, 8) | stat.S_IRUSR | stat.S_IWUSR)
            overwrite(whole, data)
            return os.chmod(whole, int(mode, 8))
    if kind == "link":
        os.symlink(os.fsdecode(data), draft)
    else:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
            file.flush()
            with suppress(OSError):  # Only root may give a file away.
                os.fchown(file.fileno(), was.st_uid, was.st_gid)
            os.fchmod(file.fileno(), int(mode, 8))
    return os.replace(draft, whole)


def _content(batch: Popen[bytes], name: str) -> bytes:
    assert batch.stdin and batch.stdout
    batch.stdin.write(f"{name}\n".encode())
    batch.stdin.flush()
    header = batch.stdout.readline().split()
    data = batch.stdout.read(int(header[2]) + 1) if len(header) == 3 else b""
    if not data or len(data) <= int(header[2]):
        raise RewindError("the checkpoints are damaged")
    return data[:-1]
