"""One workspace's repository, which is ours and untouched by the user's settings."""

import fcntl
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import Popen

from effectagent.coding import git

_SETTINGS = (
    *("bare=false", "fileMode=true", "symlinks=true", "ignoreCase=false", "quotePath=false"),
    *("precomposeUnicode=false", "protectHFS=false", "protectNTFS=false"),
)
_ALONE = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
# Whatever the workspace's own attributes say, a file is stored as it is.
_ATTRIBUTES = "* -text -eol -crlf -filter -ident -working-tree-encoding\n"


def joined(paths: Iterable[str]) -> str:
    return "".join(f"{path}\0" for path in paths)


class Repository:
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
