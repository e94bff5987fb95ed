"""Finding the paths that a command must see otherwise than their folder, and mounting them.

A mount needs a path that exists, and a rule may be a pattern, so the writable folders are walked.
A folder that has not changed since the last command is not listed or judged again.
"""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from glob import escape, glob

from attrs import Factory, define

from effectagent.backends.local.config import config_folder, data_folder
from effectagent.backends.stores import CHECKPOINTS, HELD, is_held
from effectagent.coding.git import copies
from effectagent.coding.sandbox.git import MOUNT, storage
from effectagent.coding.sandbox.policy import Policy, Reach
from effectagent.coding.tools import paths
from effectagent.coding.tools.paths import guarded_places, hinted, is_guarded, on_paths, within

MAX_FOLDERS = 200_000
MAX_MOUNTS = 2000  # bubblewrap takes 9,000 arguments.
_PACKAGES = ("node_modules", "site-packages")  # A `.env` in there is not the user's secret.
_KERNEL = ("/dev", "/proc", "/sys")
_RUN_OUTSIDE = ("bash", "bwrap", "git", "nsenter")
_SETTLED_NS = 2_000_000_000  # Some file systems keep times no finer than this.
_Entries = list[tuple[str, str, Reach]]  # Folders, and whatever differs. Path and kind.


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
        for link in filter(os.path.islink, (path, *_ancestors(path))):
            self.locked[link] = os.readlink(link)
        if os.path.exists(path):
            self.locked[os.path.realpath(path)] = ""
            self.narrow(path, Reach.READ)


class Surveyor:
    def __init__(self, policy: Policy, private: str) -> None:
        self.policy, self._private = policy, private  # The sandbox's own folder.
        self._listings: dict[str, tuple[int, _Entries]] = {}  # Each with its folder's time.
        self._hinted = hinted(policy.rules, ".env", "id_", *paths.GUARDED)
        self._ruled = hinted(policy.rules)
        # Whether something inside a hidden folder may be visible after all.
        self._excepts = any(rule.action == "allow" for rule, _ in on_paths(policy.rules))

    def survey(self) -> Survey:
        found, policy = Survey(guarded=guarded_places(self.policy.workspace)), self.policy
        if policy.home != "/" and policy.reach(policy.home, folder=True) is Reach.HIDDEN:
            found.narrow(policy.home, Reach.HIDDEN)
        for path in sorted(policy.toolchains):
            if not found.at(path) and policy.reach(path, folder=True):
                found.put(path, Reach.READ)
        starts = policy.workspace, *policy.enclosing, *policy.starts(policy.rules)
        roots = sorted(set(map(os.path.realpath, starts)))
        links: list[tuple[str, Reach]] = []
        for root in roots:
            if os.path.exists(root) and not any(up != root and within(up, root) for up in roots):
                self._walk(root, found, links)
        for link, reach in links:
            found.narrow(link, reach)
            if reach is Reach.READ:
                found.lock(link)
        for path in (*found.guarded, *_run_outside(policy.workspace, found.repositories)):
            found.lock(path)
        for path in (*sorted(policy.keys()), *_out_of_bounds(), self._private):
            found.narrow(path, Reach.HIDDEN)
        for git in sorted(path for path in found.repositories if path.endswith("/.git")):
            # Git would show such a file from its history, and would commit it as deleted.
            if secret := next(self._hidden_copies(os.path.dirname(git), found), None):
                found.withheld = secret
                found.narrow(storage(git), Reach.HIDDEN)
        return found

    def _hidden_copies(self, top: str, found: Survey) -> Iterator[str]:
        """What the repository holds of hidden files, and of those that would be if they existed."""
        limits = [paths.on_some_paths(self.policy.rules, "read")]
        named = (f":(literal){name}" for path in found.hidden if (name := within(top, path)))
        for path in copies(top, *named, *(f":(icase)*{hint}*" for hint in paths.hints(limits))):
            if not (found.at(path) and self.policy.reach(path, folder=False)):
                yield path

    def _walk(self, root: str, found: Survey, links: list[tuple[str, Reach]]) -> None:
        reach = self.policy.reach(root, folder=os.path.isdir(root))
        found.put(root, reach)
        if os.path.basename(root) == ".git":
            found.repositories.update(_repositories(root))
        waiting, visited = [(root, reach)], 0
        while waiting:
            folder, above = waiting.pop()
            if not (above or self._excepts or within(folder, self.policy.workspace)):
                continue
            if (visited := visited + 1) > MAX_FOLDERS:
                raise OSError(f"{root} holds over {MAX_FOLDERS:,} folders")
            for path, kind, reach in self._list(folder, above):
                if kind == "link":
                    if reach < above:
                        links.append((path, reach))
                    continue
                if reach is not above or path in self.policy.places:
                    found.put(path, reach)
                    if reach is Reach.READ or (not reach and is_guarded(os.path.basename(path))):
                        found.locked[path] = ""
                if kind == "git":
                    found.repositories.update(_repositories(path))
                elif kind == "folder":
                    waiting.append((path, reach))

    def _list(self, folder: str, above: Reach) -> _Entries:
        try:
            changed = os.stat(folder).st_ctime_ns
            if (known := self._listings.get(folder)) and known[0] == changed:
                return known[1]
            settled = time.time_ns() - changed > _SETTLED_NS
            entries = list(self._judge(folder, above))
        except PermissionError:
            # Its owner could open it up again, and then read what we could not find.
            mine = above is Reach.WRITE and os.stat(folder).st_uid == os.getuid()
            return [(folder, "link", Reach.HIDDEN)] if mine else []
        except OSError:  # It has gone, or is a file.
            return []
        if settled:
            self._listings[folder] = changed, entries
        return entries

    def _judge(self, folder: str, above: Reach) -> Iterator[tuple[str, str, Reach]]:
        policy = self.policy
        foreign = not {*folder.split("/")}.isdisjoint(_PACKAGES)
        if foreign and not on_paths(policy.rules):
            return
        is_hinted = self._ruled if foreign else self._hinted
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


def _run_outside(workspace: str, repositories: set[str]) -> Iterator[str]:
    """What configures git, or is a program that we run outside the sandbox."""
    for folder in os.get_exec_path():
        yield from (os.path.join(workspace, folder, name) for name in _RUN_OUTSIDE)
    for git in repositories:  # One may be a file that says where the repository is.
        yield from (f"{git}/{name}" for name in paths.GIT_FILES) if os.path.isdir(git) else [git]


def _repositories(git: str) -> Iterator[str]:
    """A `.git`, and those of its submodules and worktrees, which it holds."""
    yield git
    for below in ("modules", "worktrees"):
        for folder, inner, files in os.walk(os.path.join(git, below)):
            if "HEAD" in files:
                inner.clear()
                yield from _repositories(folder)


def _out_of_bounds() -> Iterator[str]:
    """Conversations, checkpoints, the credentials of MCP servers, and the machine's sockets."""
    yield from map(str, (data_folder(), config_folder() / "mcp.json", config_folder() / "oauth"))
    yield from list(CHECKPOINTS)
    for database in list(HELD):
        yield from filter(is_held, glob(f"{escape(database)}*"))
    # A read-only mount does not stop a command from talking to a server through its socket.
    with suppress(OSError), open("/proc/net/unix", "rb") as table:
        for row in table:
            if (path := row.rstrip(b"\n").split(None, 7)[-1]).startswith(b"/"):
                yield os.fsdecode(path)


def arguments(
    policy: Policy, survey: Survey, temp: str, own: str, needed: Iterable[str]
) -> list[str]:
    """The options of bubblewrap that confine one command. A later mount covers an earlier.

    Args:
        temp: The folder that the command sees as /tmp.
        own: The folder that it sees as `MOUNT`.
        needed: Paths that must stay visible, though the sandbox has its own /tmp and /run.
    """
    mounts: dict[str, list[str]] = {
        "/dev": ["--dev", "/dev", "--ro-bind", "/dev/null", "/dev/tty", "--ro-bind", own, MOUNT],
        "/proc": ["--proc", "/proc"],
        "/run": ["--tmpfs", "/run"],
        "/tmp": ["--bind", temp, "/tmp"],
    }
    # Only a rule that lets commands write to the machine's own brings one of those back whole.
    private = tuple(f"{top}/" for top in ("/run", "/tmp") if survey.reach.get(top) != Reach.WRITE)
    visible = [path for path, reach in survey.reach.items() if reach and path != "/"]
    for path in (*needed, *visible):
        # All of /tmp/NAME comes back, so that no mount point lies where a command could swap it.
        shown = "/".join(path.split("/")[:3]) if path.startswith("/tmp/") else path
        if shown.startswith(private) and survey.at(shown):
            mounts[shown] = ["--ro-bind-try", shown, shown]
    pins, sealed = set(), []
    for path, reach in sorted(survey.reach.items())[1:]:
        above = next(up for up in _ancestors(path) if up in mounts or up == "/")
        out_of_sight = above != "/" and mounts[above][1:] != [above, above]
        if f"{path}/" in private or (out_of_sight and not reach and path not in policy.places):
            continue
        if reach:
            mounts[path] = ["--bind" if reach is Reach.WRITE else "--ro-bind-try", path, path]
        elif path in survey.folders:
            mounts[path] = ["--tmpfs", path]
            sealed += ["--remount-ro", path]
        else:  # It is no regular file now, so programs that load a `.env` pass over it.
            mounts[path] = ["--ro-bind", "/dev/null", path]
        if reach is not Reach.WRITE:
            pins |= {up for up in _ancestors(path) if survey.at(up) is Reach.WRITE}
    if len(mounts) + len(pins) > MAX_MOUNTS:
        raise OSError(f"the rules single out over {MAX_MOUNTS:,} paths: name their folders")

    words = ["--unshare-pid", "--unshare-ipc", "--unshare-uts", "--cap-drop", "ALL"]
    words += ["--bind" if survey.at("/") is Reach.WRITE else "--ro-bind", "/", "/"]
    # A mount point cannot be renamed, even once it is covered. So no command can take a protected
    # path out from under its rule by moving a folder above it, and all else works as usual.
    for path in sorted(pins - mounts.keys() - {"/"}):
        words += ["--ro-bind", path, path]
    for path in sorted(mounts):
        words += mounts[path]
    return [*words, *sealed, "--chdir", policy.workspace]


def _ancestors(path: str) -> Iterator[str]:
    while path != (path := os.path.dirname(path)):  # One that starts with `//` ends there.
        yield path
