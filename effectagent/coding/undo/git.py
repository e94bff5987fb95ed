"""Running git on our own repository, untouched by the user's settings."""

import fcntl
import os
import subprocess
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from attrs import Factory, define

from effectagent.domain import RewindError

MAX_SECONDS: float = 300
_SETTINGS = {
    "core.bare": "false",
    "core.fileMode": "true",
    "core.fsmonitor": "false",
    "core.ignoreCase": "false",
    "core.precomposeUnicode": "false",
    "core.protectHFS": "false",
    "core.protectNTFS": "false",
    "core.quotePath": "false",
    "core.symlinks": "true",
}
_ALONE = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
# Whatever the workspace's own attributes say, a file is stored as it is.
_ATTRIBUTES = "* -text -eol -crlf -filter -ident -working-tree-encoding\n"


class TooBig(RewindError):
    """The workspace is past a limit."""


def joined(paths: Iterable[str]) -> str:
    return "".join(f"{path}\0" for path in paths)


def parted(output: str) -> list[str]:
    return output.split("\0")[:-1]


@define(eq=False)
class Git:
    program: str
    folder: Path
    _held: tuple[int, ...] = ()
    _turn: threading.Lock = Factory(threading.Lock)  # So that only one of our threads polls.

    @contextmanager
    def locked(self) -> Iterator[None]:
        """One thread of one process at a time. A git that outlives us keeps the lock."""
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        deadline = time.monotonic() + MAX_SECONDS
        with self._turn, open(f"{self.folder}.lock", "w") as lock:
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if time.monotonic() >= deadline:
                    raise RewindError(f"another process has held {lock.name} for {MAX_SECONDS:g} s")
                time.sleep(0.01)
            self._held = (lock.fileno(),)
            try:
                yield
            finally:
                self._held = ()
                fcntl.flock(lock, fcntl.LOCK_UN)

    def create(self) -> None:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        for stale in self.folder.glob("*.lock"):  # We hold the real lock, so its git is dead.
            stale.unlink()
        if not (attributes := self.folder / "info/attributes").exists():
            self.run("init", "--quiet", "--bare", "--template=")
            attributes.parent.mkdir(exist_ok=True)
            attributes.with_suffix(".new").write_text(_ATTRIBUTES)
            attributes.with_suffix(".new").rename(attributes)

    def stamp(self) -> int:
        """A time, in nanoseconds, before which every change to the workspace is in the index."""
        with suppress(OSError, ValueError):
            return int((self.folder / "stamp").read_bytes())
        return 0

    def set_stamp(self, stamp: int) -> None:
        (self.folder / "stamp").write_text(str(stamp))

    def outdate(self) -> None:
        """Tell every scanner, in any process, not to trust what it remembers."""
        self.set_stamp(self.stamp() - 1)

    def start(self, *words: str, tree: str = "", index: str = "") -> subprocess.Popen[bytes]:
        places = {"GIT_DIR": str(self.folder), "GIT_WORK_TREE": tree, "GIT_INDEX_FILE": index}
        own = {name: path for name, path in places.items() if path}
        own |= {**_ALONE, "GIT_DEFAULT_REF_FORMAT": "files"}
        settings = [word for pair in _SETTINGS.items() for word in ("-c", "=".join(pair))]
        return _spawn([self.program, *settings, *words], tree or "/", own, self._held)

    def run(self, *words: str, feed: str = "", tree: str = "", index: str = "") -> str:
        return finished(self.start(*words, tree=tree, index=index), feed)


def ask_theirs(program: str, workspace: str, *words: str) -> str:
    """A question that changes nothing, to the user's repository. No answer if there is none."""
    with suppress(RewindError):
        quiet = [program, "-c", "core.fsmonitor=false", "--no-optional-locks"]
        # A sandboxed command may have written that config, so it must not get to run anything.
        offline = {"GIT_ALLOW_PROTOCOL": "", "GIT_NO_LAZY_FETCH": "1"}
        return finished(_spawn([*quiet, *words], workspace, offline))
    return ""


def _spawn(
    words: list[str], cwd: str, own: Mapping[str, str], held: tuple[int, ...] = ()
) -> subprocess.Popen[bytes]:
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    return subprocess.Popen(
        words,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        cwd=cwd,
        env={**env, **own},
        pass_fds=held,
        start_new_session=True,  # Ctrl-C is when a checkpoint matters most.
    )


def finished(process: subprocess.Popen[bytes], feed: str = "", *, fine: int = 0) -> str:
    with process:
        try:
            output, errors = process.communicate(os.fsencode(feed), MAX_SECONDS)
        except subprocess.TimeoutExpired:  # It waits for ever on a `.gitignore` that is a pipe.
            process.kill()
            raise TooBig(f"git has over {MAX_SECONDS:g} s of work, or is stuck") from None
    if process.returncode not in (0, fine):
        rows = errors.decode(errors="replace").splitlines()
        raise RewindError(f"git says: {'; '.join(rows[-2:]) or f'exit code {process.returncode}'}")
    return os.fsdecode(output)
