"""Finding the paths that a command must see otherwise than the folder that holds them.

A mount needs a path that exists, and a rule may be a pattern, so the writable folders are walked.
A folder that has not changed since the last command is not listed or judged again.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from glob import escape, glob

from attrs import Factory, define, frozen

from effectagent.backends.local.config import config_folder, data_folder
from effectagent.backends.stores import CHECKPOINTS, HELD, is_held
from effectagent.coding.sandbox.git import Git, storage
from effectagent.coding.sandbox.policy import Policy, Reach
from effectagent.coding.tools.guarded import GIT_FILES, GUARDED, guarded_places
from effectagent.coding.tools.paths import hinted, on_paths, within

MAX_FOLDERS = 200_000
_PACKAGES = ("node_modules", "site-packages")  # A `.env` in there is not the user's secret.
_KERNEL = ("/dev", "/proc", "/sys")
_RUN_OUTSIDE = ("bash", "bwrap", "git", "nsenter")
_SETTLED_NS = 2_000_000_000  # Some file systems keep times no finer than this.


class Unavailable(Exception):
    """There can be no sandbox here, or none for these rules."""


@define
class Survey:
    reach: dict[str, Reach] = Factory(lambda: {"/": Reach.READ})  # Each holds for all below it.
    folders: set[str] = Factory(lambda: {"/"})  # Those of `reach` that are folders.
    locked: dict[str, str] = Factory(dict)  # What no command may change, and where it links to.
    repositories: set[str] = Factory(set)
    guarded: list[str] = Factory(list)  # As `guarded_places` gives them.
    withheld: str = ""  # A hidden file that git has copies of, so that its repository is hidden.

    @property
    def hidden(self) -> list[str]:
        return [path for path, reach in self.reach.items() if reach is Reach.HIDDEN]

    def at(self, path: str) -> Reach:
        while path not in self.reach:
            path = os.path.dirname(path)
        return self.reach[path]

    def put(self, path: str, reach: Reach) -> None:
        self.reach[path] = reach
        if os.path.isdir(path):
            self.folders.add(path)

    def narrow(self, path: str, limit: Reach) -> None:
        """Let nothing at or below the place that `path` leads to exceed `limit`."""
        real = os.path.realpath(path)
        if not os.path.exists(real) or real == "/" or any(within(top, real) for top in _KERNEL):
            return
        if os.path.isdir(real):
            for below in [each for each in self.reach if within(real, each)]:
                self.reach[below] = min(self.reach[below], limit)
        if self.at(real) > limit:
            self.put(real, limit)

    def lock(self, path: str) -> None:
        """Make a path read-only. No mount can hold a symlink on the way, so that is noted."""
        if not os.path.lexists(path):
            return
        step = path
        while step != "/":
            if os.path.islink(step):
                self.locked[step] = os.readlink(step)
            step = os.path.dirname(step)
        if os.path.exists(path):
            self.locked[os.path.realpath(path)] = ""
            self.narrow(path, Reach.READ)


@frozen
class _Listing:
    changed: int
    entries: Sequence[tuple[str, str, Reach]]  # Folders, and whatever differs. Path and kind.


@define
class Surveyor:
    policy: Policy
    private: str  # The sandbox's own folder.
    git: Git | None
    _listings: dict[str, _Listing] = Factory(dict)

    @cached_property
    def _hints(self) -> tuple[Callable[[str], object], ...]:
        """Judging a path is a hundred times slower than these. The second is for packages."""
        return hinted(self.policy.rules, ".env", "id_", *GUARDED), hinted(self.policy.rules)

    def survey(self) -> Survey:
        found, policy = Survey(guarded=guarded_places(self.policy.workspace)), self.policy
        if policy.home != "/" and policy.reach(policy.home, folder=True) is Reach.HIDDEN:
            found.narrow(policy.home, Reach.HIDDEN)
        for path in sorted(policy.toolchains):
            if not found.at(path) and policy.reach(path, folder=True):
                found.put(path, Reach.READ)
        roots = sorted({os.path.realpath(root) for root in policy.roots()})
        links: list[tuple[str, Reach]] = []
        for root in roots:
            if os.path.exists(root) and not any(up != root and within(up, root) for up in roots):
                self._walk(root, found, links)
        for link, reach in links:
            found.narrow(link, reach)
            if reach is Reach.READ:
                found.lock(link)
        for path in (*found.guarded, *self._configuration(found.repositories)):
            found.lock(path)
        for path in (*policy.keys(), *_ours(), *_sockets(), self.private):
            found.narrow(path, Reach.HIDDEN)
        # Git would show such a file from its history, and would commit it as deleted.
        for git in sorted(path for path in found.repositories if path.endswith("/.git")):
            tracked = self.git.tracked(os.path.dirname(git), found.hidden) if self.git else ()
            if secret := next((path for path in tracked if not found.at(path)), None):
                found.withheld = secret
                found.narrow(storage(git), Reach.HIDDEN)
        return found

    def _walk(self, root: str, found: Survey, links: list[tuple[str, Reach]]) -> None:
        reach = self.policy.reach(root, folder=os.path.isdir(root))
        found.put(root, reach)
        if os.path.basename(root) == ".git":
            found.repositories.update(_repositories(root))
        waiting, visited = [(root, reach)], 0
        while waiting:
            folder, above = waiting.pop()
            wanted = above or self.policy.has_exceptions or within(folder, self.policy.workspace)
            if not wanted:
                continue
            if (visited := visited + 1) > MAX_FOLDERS:
                raise Unavailable(f"{root} holds over {MAX_FOLDERS:,} folders")
            for path, kind, reach in self._list(folder, above):
                if kind == "link":
                    if reach < above:
                        links.append((path, reach))
                    continue
                if reach is not above or path in self.policy.places:
                    found.put(path, reach)
                    if reach is Reach.READ:
                        found.locked[path] = ""
                if kind == "git":
                    found.repositories.update(_repositories(path))
                elif kind == "folder":
                    waiting.append((path, reach))

    def _list(self, folder: str, above: Reach) -> Sequence[tuple[str, str, Reach]]:
        try:
            changed = os.stat(folder).st_ctime_ns
            if (known := self._listings.get(folder)) and known.changed == changed:
                return known.entries
            settled = time.time_ns() - changed > _SETTLED_NS
            entries = list(self._judge(folder, above))
        except PermissionError:
            # Its owner could open it up again, and then read what we could not find.
            mine = above is Reach.WRITE and os.stat(folder).st_uid == os.getuid()
            return [(folder, "link", Reach.HIDDEN)] if mine else []
        except OSError:  # It has gone, or is a file.
            return []
        if settled:
            self._listings[folder] = _Listing(changed, entries)
        return entries

    def _judge(self, folder: str, above: Reach) -> Iterator[tuple[str, str, Reach]]:
        policy = self.policy
        foreign = not {*folder.split("/")}.isdisjoint(_PACKAGES)
        if foreign and not on_paths(policy.rules):
            return
        is_hinted = self._hints[foreign]
        with os.scandir(folder) as entries:
            for entry in entries:
                if (path := entry.path) in _KERNEL:
                    continue
                kind = "link" if entry.is_symlink() else "folder" if entry.is_dir() else "file"
                reach = above
                if is_hinted(path.lower()) or path in policy.places:
                    reach = policy.reach(path, folder=os.path.isdir(path))
                if entry.name == ".git" and not foreign:
                    kind, reach = "git", above if kind == "link" else reach
                if reach is not above or kind in ("folder", "git"):
                    yield path, kind, reach

    def _configuration(self, repositories: set[str]) -> Iterator[str]:
        """What configures git, or is a program that we run outside the sandbox."""
        policy = self.policy
        for folder in os.get_exec_path():
            yield from (os.path.join(policy.workspace, folder, name) for name in _RUN_OUTSIDE)
        for repository in repositories:
            yield from (os.path.join(repository, name) for name in GIT_FILES)
            if not os.path.isdir(repository):  # A file that says where the repository is.
                yield repository


def _repositories(git: str) -> Iterator[str]:
    """A `.git`, and those of its submodules and worktrees, which it holds."""
    yield git
    for below in ("modules", "worktrees"):
        for folder, inner, files in os.walk(os.path.join(git, below)):
            if "HEAD" in files:
                inner.clear()
                yield from _repositories(folder)


def _ours() -> Iterator[str]:
    """Conversations, checkpoints, and the credentials of MCP servers."""
    yield str(data_folder())
    yield from (str(config_folder() / name) for name in ("mcp.json", "oauth"))
    yield from list(CHECKPOINTS)
    for database in list(HELD):
        yield from filter(is_held, glob(f"{escape(database)}*"))


def _sockets() -> Iterator[str]:
    """A read-only mount does not stop a command from talking to a server through its socket."""
    with suppress(OSError), open("/proc/net/unix", "rb") as table:
        for row in table:
            if (path := row.rstrip(b"\n").split(None, 7)[-1]).startswith(b"/"):
                yield os.fsdecode(path)
