"""`Checkpoints`, with one repository for each workspace. Sessions share its objects."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from effectagent.backends.stores import CHECKPOINTS
from effectagent.coding.undo.git import Git, GitFailed, TooBig, joined, parted
from effectagent.coding.undo.restoring import restore
from effectagent.coding.undo.scanning import Scanner
from effectagent.coding.undo.snapshots import Change, Node, Snapshot, is_folder
from effectagent.domain import RewindError, SessionInfo
from effectagent.kernel import Do, Effect, blocking, effect, fail

T = TypeVar("T")

_KINDS = {"100644": "file 644 ", "100755": "file 755 ", "120000": "link 777 "}
_SCANNERS = 8
_RESTING_SECONDS = 600  # Finding that a workspace is too big takes seconds.


class GitCheckpoints:
    """All work is done in threads and in git's processes, so no other session waits for it."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(os.path.realpath(os.path.expanduser(folder)))
        self._program = shutil.which("git")  # Before any command can put its own on PATH.
        self._repositories: dict[Path, Git] = {}
        self._scanners: dict[str, Scanner] = {}
        self._too_big: dict[str, tuple[float, str]] = {}
        self._order = 0

    def take(
        self, owner: SessionInfo, workspace: str, also: Sequence[str] = ()
    ) -> Effect[Snapshot, RewindError]:
        return self._on(workspace, lambda git: self._take(git, owner, workspace, also))

    def nodes(self, snapshot: Snapshot) -> Effect[Mapping[str, Node], RewindError]:
        return self._on(snapshot.workspace, lambda git: _nodes(git, snapshot.id))

    def restore(self, workspace: str, changes: Mapping[str, Change]) -> Effect[None, RewindError]:
        return self._on(workspace, lambda git: restore(git, workspace, changes))

    def diff(self, workspace: str, changes: Mapping[str, Change]) -> Effect[str, RewindError]:
        return self._on(workspace, lambda git: _diff(git, changes))

    def share(self, owner: SessionInfo, other: SessionInfo) -> Effect[None, RewindError]:
        def copy(git: Git) -> None:
            shutil.copytree(_refs(git, owner), _refs(git, other), dirs_exist_ok=True)

        return self._on_each(owner, copy)

    def release(self, owner: SessionInfo) -> Effect[None, RewindError]:
        return self._on_each(owner, lambda git: _release(git, owner))

    def _take(self, git: Git, owner: SessionInfo, workspace: str, also: Sequence[str]) -> Snapshot:
        CHECKPOINTS.add(str(self._folder))
        until, problem = self._too_big.get(workspace, (0.0, ""))
        if time.monotonic() < until:
            raise TooBig(problem)
        scanner = self._scanners.pop(workspace, None)  # One that fails half way is not used again.
        if scanner is None or not scanner.is_current:
            scanner = Scanner.of(git, workspace)
        try:
            scanner, made = scanner.snapshot(also)
        except TooBig as error:
            self._too_big[workspace] = time.monotonic() + _RESTING_SECONDS, str(error)
            raise
        if not (ref := _refs(git, owner) / made).exists():
            ref.with_suffix(".lock").unlink(missing_ok=True)
            git.run("update-ref", str(ref.relative_to(git.folder)), made)
        self._scanners[workspace] = scanner
        for idle in list(self._scanners)[:-_SCANNERS]:
            self._scanners.pop(idle, None)
        self._order = max(self._order + 1, time.time_ns() // 1000)
        return Snapshot(workspace, made, self._order)

    def _on(self, workspace: str, work: Callable[[Git], T]) -> Effect[T, RewindError]:
        return _carefully(lambda: self._locked(self._folder / _digest(workspace), work))

    def _on_each(
        self, owner: SessionInfo, work: Callable[[Git], None]
    ) -> Effect[None, RewindError]:
        def each() -> None:
            for refs in self._folder.glob(f"*/refs/sessions/{_key(owner)}"):
                self._locked(refs.parents[2], work)

        return _carefully(each)

    def _locked(self, repository: Path, work: Callable[[Git], T]) -> T:
        if self._program is None:
            raise GitFailed("checkpoints need git, which is not on PATH")
        git = self._repositories.setdefault(repository, Git(self._program, repository))
        with git.locked():
            return work(git)


@effect
def _carefully(work: Callable[[], T]) -> Do[T, RewindError]:
    try:
        return (yield from blocking(work))
    except (GitFailed, OSError) as error:
        return (yield from fail(RewindError(str(error))))


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


def _key(owner: SessionInfo) -> str:
    """Two databases may both have a session of this id, but not from the same instant."""
    return _digest(f"{owner.id}\0{owner.created:.3f}")


def _refs(git: Git, owner: SessionInfo) -> Path:
    return git.folder / "refs/sessions" / _key(owner)


def _release(git: Git, owner: SessionInfo) -> None:
    refs = _refs(git, owner)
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
    except GitFailed:
        raise GitFailed(f"a checkpoint is no longer in {git.folder.parent}") from None
    split = (row.partition("\t") for row in rows)
    nodes = {path: _KINDS[head[:6]] + head[12:] for head, _, path in split}
    for path, note in notes.items():
        if not note.isdigit():
            nodes[path] = note
        elif path in nodes:
            nodes[path] = f"file {note} {nodes[path].split()[2]}"
    return nodes


def _diff(git: Git, changes: Mapping[str, Change]) -> str:
    trees = []
    with tempfile.TemporaryDirectory() as folder:
        for side in (0, 1):
            nodes = ((path, change[side]) for path, change in changes.items())
            rows = (
                f"{_entry(node)}\t{path}" for path, node in nodes if node and not is_folder(node)
            )
            env = {"GIT_INDEX_FILE": f"{folder}/{side}"}
            git.run("update-index", "-z", "--index-info", feed=joined(rows), env=env)
            trees.append(git.run("write-tree", env=env).decode().strip())
    return git.run("diff-tree", "-r", "-p", "-M", *trees).decode(errors="replace")


def _entry(node: Node) -> str:
    kind, mode, content = node.split()
    if kind == "link":
        return f"120000 {content}"
    return f"{100755 if int(mode, 8) & 0o100 else 100644} {content}"
