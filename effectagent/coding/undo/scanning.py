"""Taking a snapshot into a repository of our own, at a cost that follows what has changed.

Git's index finds the changed files, faster than Python could. We watch the folders, whose times
show new names. Git compares whole seconds, so we also watch the files that changed just now.
"""

import fcntl
import json
import os
import shutil
import stat
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import Popen

from effectagent.backends.stores import is_held
from effectagent.coding import git
from effectagent.coding.undo.snapshots import LEFT_OUT, with_folders

_SETTINGS = (
    *("bare=false", "fileMode=true", "symlinks=true", "ignoreCase=false", "quotePath=false"),
    *("precomposeUnicode=false", "protectHFS=false", "protectNTFS=false"),
)
_ALONE = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
# Whatever the workspace's own attributes say, a file is stored as it is.
_ATTRIBUTES = "* -text -eol -crlf -filter -ident -working-tree-encoding\n"
MAX_FILE_BYTES = 10_000_000
MAX_BYTES = 2_000_000_000
MAX_PATHS = 200_000
DRAFT = ".effectagent-restoring.tmp"
STAND_IN = 0o1755  # The mode of an empty folder that the sandbox mounts on, and then removes.
_RECENT_NS = 2_000_000_000
_TICK_NS = 20_000_000  # A file system's clock may stand still for this long.
_RESTING_SECONDS = 600  # Finding that a workspace is too big takes seconds.


def joined(paths: Iterable[str]) -> str:
    return "".join(f"{path}\0" for path in paths)


class Repository:
    """Git, on the store of one workspace, and untouched by the user's settings."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._held: list[int] = []
        self._turn = threading.Lock()  # So that only one of our threads polls.

    @contextmanager
    def locked(self) -> Iterator[None]:
        """One thread of one process at a time. A git that outlives us keeps the lock."""
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        deadline = time.monotonic() + git.MAX_SECONDS
        with self._turn, open(f"{self.folder}.lock", "w") as lock:
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if time.monotonic() >= deadline:
                    raise OSError(f"another process has held {lock.name} for {git.MAX_SECONDS:g} s")
                time.sleep(0.01)
            self._held = [lock.fileno()]
            try:
                yield
            finally:
                fcntl.flock(self._held.pop(), fcntl.LOCK_UN)

    def create(self) -> None:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        for stale in self.folder.glob("*.lock"):  # We hold the real lock, so its git is dead.
            stale.unlink()
        if not (attributes := self.folder / "info/attributes").exists():
            self.run("init", "--quiet", "--bare", "--template=")
            attributes.parent.mkdir(exist_ok=True)
            attributes.with_suffix(".new").write_text(_ATTRIBUTES)
            attributes.with_suffix(".new").rename(attributes)

    @property
    def stamp(self) -> int:
        """A time, in nanoseconds, before which every change to the workspace is in the index.

        To lower it tells every scanner, in any process, not to trust what it remembers.
        """
        with suppress(OSError, ValueError):
            return int((self.folder / "stamp").read_bytes())
        return 0

    @stamp.setter
    def stamp(self, stamp: int) -> None:
        (self.folder / "stamp").write_text(str(stamp))

    def start(self, *words: str, tree: str = "", index: str = "") -> Popen[bytes]:
        own = {"GIT_DIR": str(self.folder), "GIT_WORK_TREE": tree, "GIT_INDEX_FILE": index}
        own = {name: path for name, path in own.items() if path}
        own |= {**_ALONE, "GIT_DEFAULT_REF_FORMAT": "files"}
        settings = (word for setting in _SETTINGS for word in ("-c", f"core.{setting}"))
        return git.start(tree or "/", own, *settings, *words, pass_fds=self._held)

    def run(self, *words: str, feed: str = "", fine: int = 0, **places: str) -> str:
        return git.finished(self.start(*words, **places), feed, fine=fine)


class _TooBig(OSError):
    """The workspace is past a limit."""


class Scanner:
    """One workspace as it was at the last look. The caller holds the repository's lock."""

    def __init__(self, repository: Repository, workspace: str) -> None:
        self.ours, self.workspace = repository, workspace
        self._stamp: int | None = None  # Another on disk means that another process was at work.
        self._too_big = 0.0, ""  # Until when we do not try again, and why.

    def snapshot(self, also: Sequence[str] = ()) -> str:
        """The id of what the workspace holds."""
        if time.monotonic() < self._too_big[0]:
            raise _TooBig(self._too_big[1])
        # What a look that fails half way remembers is not used again.
        warm, self._stamp = self._stamp == self.ours.stamp, None
        try:
            self._look(also, warm)
        except (_TooBig, TimeoutError) as error:
            self._too_big = time.monotonic() + _RESTING_SECONDS, str(error)
            raise
        self._stamp = self.ours.stamp
        return self._id

    def _start_afresh(self) -> None:
        """It also learns what the user's git ignores. With no repository, `.gitignore` counts."""
        self._sizes: dict[str, int] = {}  # Of the files and links that the index holds.
        self._notes: dict[str, str] = {}
        self._children: dict[str, set[str]] = {}  # The paths in each folder.
        self._watched: dict[str, tuple[int, int, int] | None] = {"": None}  # None: look again.
        self.ours.create()
        (own := self.ours.folder / "info/exclude").unlink(missing_ok=True)
        users = git.ask(here := self.workspace, "config", "--path", "core.excludesFile")
        self._options = ["-c", f"core.excludesFile={users}"] if users else []
        self._top, self._tracked = git.ask(here, "rev-parse", "--show-toplevel") or here, set[str]()
        exclude = os.path.join(here, git.ask(here, "rev-parse", "--git-path", "info/exclude"))
        if os.path.isfile(exclude):
            shutil.copyfile(exclude, own)
        if self._top != here and self._ignored([""]):  # That repository has nothing to do with it.
            own.unlink(missing_ok=True)
            self._top = here
        else:  # What was added in spite of the rules.
            listed = git.ask(here, "ls-files", "-z", "-ci", "--exclude-standard")
            self._tracked = with_folders(git.parted(listed))

    def _ignored(self, paths: Iterable[str]) -> set[str]:
        start = f"./{os.path.relpath(self.workspace, self._top)}/"
        asked = {(start + path).rstrip("/"): path for path in paths if path not in self._tracked}
        words = (*self._options, "check-ignore", "--no-index", "-z", "--stdin")
        output = self.ours.run(*words, feed=joined(asked), tree=self._top, fine=1) if asked else ""
        return {asked[path] for path in git.parted(output)}

    def _look(self, also: Sequence[str], warm: bool) -> None:
        if not warm:
            self._start_afresh()
        self._added: dict[str, int] = {}  # Each with the time of its last change.
        self._removed: set[str] = set()
        self._noted = False  # The notes have changed.
        self._started, forced = time.time_ns(), with_folders(also)
        asking = warm and self.ours.start("diff-files", "--name-only", "-z", tree=self.workspace)
        changed = self._changed() | set(git.parted(git.finished(asking)) if asking else ())
        self._visit(changed | {path for path in forced if path not in self._sizes}, forced)
        touched = self._added.keys() | self._removed
        if warm and any(path.rpartition("/")[2] == ".gitignore" for path in touched):
            # All must be judged again. A file that changed along with the rules still counts.
            self._look([*also, *(changed & self._added.keys())], warm=False)
        elif touched or self._noted or not warm:
            self._id = self._write(warm)

    def _changed(self) -> set[str]:
        changed, start = set(), self.workspace + "/"
        for path, was in list(self._watched.items()):
            try:
                now = os.lstat(start + path)
            except OSError:
                changed.add(path)
                continue
            if was != (now.st_ctime_ns, now.st_ino, now.st_size):
                changed.add(path)
            elif path in self._sizes and now.st_ctime_ns < self._started - _RECENT_NS:
                del self._watched[path]
        return changed

    def _visit(self, paths: Iterable[str], forced: set[str]) -> None:
        """Level by level, so that git is asked once a level and no symlink is ever entered."""
        levels: defaultdict[int, set[str]] = defaultdict(set)
        for path in paths:
            levels[path.count("/") + bool(path)].add(path)
        store = str(self.ours.folder.parent)
        while levels:
            depth = min(levels)
            found = {}
            for path in levels.pop(depth):
                if not path or path.rpartition("/")[0] in self._children:
                    try:
                        found[path] = os.lstat(f"{self.workspace}/{path}")
                    except (FileNotFoundError, NotADirectoryError):
                        if not path:
                            raise
                        self._drop(path)
                    except OSError:  # Its name is too long, or its folder is closed to us.
                        self._leave_out(path)
            new = (p for p in found if p and p not in self._sizes and p not in self._children)
            ignored = self._ignored(p for p in new if p not in forced)
            for path, info in found.items():
                whole, is_git = f"{self.workspace}/{path}", f"/{path}".lower().endswith("/.git")
                if path in ignored or is_git or is_held(whole) or whole == store:
                    self._leave_out(path)
                elif below := self._record(path, info):
                    levels[depth + 1] |= below
            if len(self._sizes) + len(self._children) + len(levels.get(depth + 1, ())) > MAX_PATHS:
                raise _TooBig(f"the workspace has over {MAX_PATHS:,} files that are not ignored")

    def _record(self, path: str, info: os.stat_result) -> set[str]:
        """Take in one path. For a folder, this gives the paths in it that need a look."""
        whole, mode = f"{self.workspace}/{path}", stat.S_IMODE(info.st_mode)
        below: set[str] = set()
        if stat.S_ISDIR(info.st_mode) and os.access(whole, os.R_OK | os.X_OK):
            if path not in self._children:
                self._drop(path)
            start = f"{path}/" if path else ""
            names = {start + name for name in os.listdir(whole) if name != DRAFT}
            # The index watches the files that it holds, and each known folder is watched itself.
            known = names | self._children.get(path, set())
            below = {p for p in known if p not in self._sizes and p not in self._children}
            self._children[path] = names
            if names or mode & 0o1777 | 0o55 != STAND_IN:
                self._note(path, f"folder {mode:o}")
        elif _is_storable(whole, info):
            self._drop(path)
            self._sizes[path], self._added[path] = info.st_size, info.st_ctime_ns
            linked = f" {info.st_ino}" * (info.st_nlink > 1)
            if stat.S_ISREG(info.st_mode) and (linked or mode not in (0o644, 0o755)):
                self._note(path, f"{mode:o}{linked}")
            if info.st_ctime_ns < self._started - _RECENT_NS:
                return below
        else:
            self._leave_out(path)
        settled = info.st_ctime_ns < self._started - _TICK_NS
        self._watched[path] = (info.st_ctime_ns, info.st_ino, info.st_size) if settled else None
        return below

    def _note(self, path: str, note: str) -> None:
        if self._notes.get(path) != note:
            self._notes[path], self._noted = note, True

    def _leave_out(self, path: str) -> None:
        if not path:
            raise OSError("the workspace cannot be read")
        if self._notes.get(path) != LEFT_OUT:
            self._drop(path)
            self._note(path, LEFT_OUT)

    def _drop(self, path: str) -> None:
        waiting = [path]
        while waiting:
            path = waiting.pop()
            waiting += self._children.pop(path, ())
            self._watched.pop(path, None)
            self._noted |= self._notes.pop(path, None) is not None
            if self._sizes.pop(path, None) is not None:
                self._removed.add(path)

    def _write(self, warm: bool) -> str:
        ours, tree = self.ours, self.workspace
        if sum(self._sizes.values()) > MAX_BYTES:
            raise _TooBig(f"the workspace has over {MAX_BYTES:,} bytes that are not ignored")
        if not warm:  # The index is from an earlier process, and saves reading what is unchanged.
            since = ours.stamp - _RECENT_NS
            indexed = git.parted(ours.run("ls-files", "-z", tree=tree))
            self._removed = {path for path in indexed if self._added.get(path, since) >= since}
        ours.stamp -= 1
        for flags, paths in ("--force-remove", self._removed), ("--add --remove", self._added):
            if paths:
                words = ("update-index", *flags.split(), "--replace", "-z", "--stdin")
                ours.run(*words, feed=joined(sorted(paths)), tree=tree)
        files = ours.run("write-tree", tree=tree)
        text = json.dumps({p: note for p, note in sorted(self._notes.items()) if p})
        notes = ours.run("hash-object", "-w", "--stdin", feed=text)
        both = f"040000 tree {files}\tfiles\n100644 blob {notes}\tnotes\n"
        made, ours.stamp = ours.run("mktree", feed=both), self._started
        return made


def _is_storable(whole: str, info: os.stat_result) -> bool:
    if stat.S_ISLNK(info.st_mode):
        return not whole.lower().endswith("/.gitmodules")  # Git refuses such a link.
    small = stat.S_ISREG(info.st_mode) and info.st_size <= MAX_FILE_BYTES
    return small and os.access(whole, os.R_OK)
