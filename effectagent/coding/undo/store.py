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
from typing import ParamSpec, TypeVar

from effectagent.backends.local.files import overwrite
from effectagent.backends.stores import CHECKPOINTS
from effectagent.coding.git import parted
from effectagent.coding.undo.scanning import DRAFT, Repository, Scanner, joined
from effectagent.coding.undo.snapshots import Change, Linked, Node, Snapshot, is_file, is_folder
from effectagent.domain import RewindError, SessionInfo
from effectagent.kernel import Effect, blocking

P = ParamSpec("P")
T = TypeVar("T")
_KINDS = {"100644": "file 644 ", "100755": "file 755 ", "120000": "link 777 "}


def _threaded(method: Callable[P, T]) -> Callable[P, Effect[T, RewindError]]:
    return lambda *args, **more: blocking(lambda: method(*args, **more))


class GitCheckpoints:
    """All work is done in threads and in git's processes, so no other session waits for it."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(os.path.realpath(os.path.expanduser(folder)))
        self._repository, self._scanner = cache(Repository), lru_cache(8)(Scanner)
        self._order = 0

    @_threaded
    def take(self, owner: SessionInfo, workspace: str, also: Sequence[str] = ()) -> Snapshot:
        with self._locked(_digest(workspace)) as git:
            CHECKPOINTS.add(str(self._folder))
            made = self._scanner(git, workspace).snapshot(also)
            if not (ref := git.folder / _refs(owner) / made).exists():
                ref.with_suffix(".lock").unlink(missing_ok=True)
                git.run("update-ref", f"{_refs(owner)}/{made}", made)
            self._order = max(self._order + 1, time.time_ns() // 1000)
            return Snapshot(workspace, made, self._order)

    @_threaded
    def nodes(self, snapshot: Snapshot) -> Mapping[str, Node]:
        with self._locked(_digest(snapshot.workspace)) as git:
            try:
                rows = parted(git.run("ls-tree", "-r", "-z", f"{snapshot.id}:files"))
                notes = json.loads(git.run("cat-file", "blob", f"{snapshot.id}:notes"))
            except ChildProcessError:
                raise RewindError(f"a checkpoint is no longer in {self._folder}") from None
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

    @_threaded
    def restore(self, workspace: str, changes: Mapping[str, Change]) -> None:
        ordered = sorted(changes.items())
        with self._locked(_digest(workspace)) as git, git.start("cat-file", "--batch") as batch:
            for path, (before, after) in reversed(ordered):
                if before and (not after or is_folder(before) != is_folder(after)):
                    with _opened(workspace, path) as whole:
                        Path(whole, DRAFT * is_folder(before)).unlink(missing_ok=True)
                        if is_folder(before):
                            os.rmdir(whole)
            for path, (before, after) in ordered:
                if after and not (is_folder(before) and is_folder(after)):
                    with _opened(workspace, path) as whole:
                        _make(whole, after, batch)
            for path, (_, after) in reversed(ordered):  # Last, since a mode may shut us out.
                if is_folder(after):
                    os.chmod(f"{workspace}/{path}", int(after.split()[1], 8))

    @_threaded
    def diff(self, workspace: str, changes: Mapping[str, Change]) -> str:
        with self._locked(_digest(workspace)) as git, tempfile.TemporaryDirectory() as folder:
            trees = []
            for side in 0, 1:
                rows = joined(_row(p, c[side]) for p, c in changes.items() if is_file(c[side]))
                git.run("update-index", "-z", "--index-info", feed=rows, index=f"{folder}/{side}")
                trees.append(git.run("write-tree", index=f"{folder}/{side}"))
            text = git.run("diff-tree", "-r", "-p", "-M", *trees)
        return os.fsencode(text and f"{text}\n").decode(errors="replace")

    @_threaded
    def share(self, owner: SessionInfo, other: SessionInfo) -> None:
        for refs in self._folder.glob(f"*/{_refs(owner)}"):
            with self._locked(refs.parents[2].name) as git:
                shutil.copytree(refs, git.folder / _refs(other), dirs_exist_ok=True)

    @_threaded
    def release(self, owner: SessionInfo) -> None:
        for refs in self._folder.glob(f"*/{_refs(owner)}"):
            with self._locked(refs.parents[2].name) as git, suppress(FileNotFoundError):
                shutil.rmtree(refs)
                git.stamp -= 1
                needed = any(refs.parent.glob("*/*"))
                git.run("prune", "--expire=now") if needed else shutil.rmtree(git.folder)

    @contextmanager
    def _locked(self, name: str) -> Iterator[Repository]:
        try:
            with (repository := self._repository(self._folder / name)).locked():
                yield repository
        except OSError as error:
            raise RewindError(str(error)) from None


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


def _refs(owner: SessionInfo) -> str:
    """Two databases may both have a session of this id, but not from the same instant."""
    return "refs/sessions/" + _digest(f"{owner.id}\0{owner.created:.3f}")


def _row(path: str, node: Node) -> str:
    kind, mode, content = node.split()
    bits = 120000 if kind == "link" else 100755 if int(mode, 8) & 0o100 else 100644
    return f"{bits} {content}\t{path}"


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
        Path(folder, DRAFT).unlink(missing_ok=True)  # A kill may have left one.
        yield whole
    finally:
        if shut:
            os.chmod(folder, mode)


def _make(whole: str, node: Node, batch: Popen[bytes]) -> None:
    """A file is replaced in one step, so that a kill leaves none half written."""
    kind, mode, *name = node.split()
    if kind == "folder":
        return os.mkdir(whole, int(mode, 8) | stat.S_IRWXU)
    assert batch.stdin and batch.stdout
    os.write(batch.stdin.fileno(), f"{name[0]}\n".encode())
    header, draft = batch.stdout.readline().split(), f"{os.path.dirname(whole)}/{DRAFT}"
    data = batch.stdout.read(int(header[2])) if len(header) == 3 else None
    if data is None or batch.stdout.read(1) != b"\n":
        raise RewindError("the checkpoints are damaged")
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
