"""Which files the user's git would ignore. With no repository, `.gitignore` files still count."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Sequence

from attrs import frozen

from effectagent.coding.undo.git import Git, ask_theirs, finished, joined, parted


def with_folders(paths: Iterable[str]) -> set[str]:
    """The paths, and every folder above each."""
    found: set[str] = set()
    for path in paths:
        while path and path not in found:
            found.add(path)
            path = path.rpartition("/")[0]
    return found


@frozen
class Ignoring:
    git: Git
    top: str  # The repository's root, whose rules reach a workspace below it.
    prefix: str
    options: Sequence[str]
    tracked: set[str]  # A rule matches these, but they were added all the same.

    @classmethod
    def of(cls, git: Git, workspace: str) -> Ignoring:
        def asked(*words: str) -> str:
            return os.fsdecode(ask_theirs(git.program, workspace, *words)).removesuffix("\n")

        (own := git.folder / "info/exclude").unlink(missing_ok=True)
        users = asked("config", "--path", "core.excludesFile")
        options = ["-c", f"core.excludesFile={users}"] if users else []
        alone = cls(git, workspace, "./", options, set())
        if not (top := asked("rev-parse", "--show-toplevel")):
            return alone
        exclude = os.path.join(workspace, asked("rev-parse", "--git-path", "info/exclude"))
        if os.path.isfile(exclude):
            shutil.copyfile(exclude, own)
        below = os.path.relpath(workspace, top)
        if below != "." and cls(git, top, "./", options, set()).ignored([below]):
            own.unlink(missing_ok=True)  # That repository has nothing to do with the workspace.
            return alone
        listed = ask_theirs(git.program, workspace, "ls-files", "-z", "-ci", "--exclude-standard")
        return cls(git, top, f"./{below}/", options, with_folders(parted(listed)))

    def ignored(self, paths: Iterable[str]) -> set[str]:
        if not (asked := [self.prefix + path for path in paths if path not in self.tracked]):
            return set()
        words = (*self.options, "check-ignore", "--no-index", "-z", "--stdin")
        output = finished(self.git.start(*words, tree=self.top), joined(asked), fine=1)
        return {path.removeprefix(self.prefix) for path in parted(output)}
