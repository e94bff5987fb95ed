"""Running git: on a repository of our own, or to ask the user's what it holds."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from subprocess import PIPE, Popen
from typing import Any

PROGRAM = shutil.which("git")  # Found before any command can put its own on PATH.
MAX_SECONDS: float = 300
_LOG = "log --ignore-missing --all --stdin --format= --name-only --no-renames --no-show-signature"
_searched: dict[tuple[str, ...], tuple[list[str], set[str]]] = {}  # Commits, and what they hold.


def start(folder: str, own: Mapping[str, str], *words: str, **more: Any) -> Popen[bytes]:
    """Of git's variables, it gets only its `own`. It outlives Ctrl-C, as a checkpoint must."""
    if PROGRAM is None:
        raise OSError("checkpoints need git, which is not on PATH")
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    more |= {"cwd": folder, "env": {**env, **own}, "start_new_session": True}
    line = [PROGRAM, "-c", "core.fsmonitor=false", *words]
    return Popen(line, stdin=PIPE, stdout=PIPE, stderr=PIPE, **more)


def finished(process: Popen[bytes], feed: str = "", *, fine: int = 0) -> str:
    with process:
        try:
            output, errors = process.communicate(os.fsencode(feed), MAX_SECONDS)
        except subprocess.TimeoutExpired:  # It waits for ever on a `.gitignore` that is a pipe.
            process.kill()
            raise TimeoutError(f"git has over {MAX_SECONDS:g} s of work, or is stuck") from None
    if process.returncode not in (0, fine):
        said = "; ".join(errors.decode(errors="replace").splitlines()[-2:])
        raise ChildProcessError(f"git says: {said or f'exit code {process.returncode}'}")
    return os.fsdecode(output).removesuffix("\n")


def ask(folder: str, *words: str, feed: str = "") -> str:
    """A question that changes nothing, to the user's repository. No answer if there is none."""
    own = {name: value for name, value in os.environ.items() if name.startswith("GIT_CONFIG_")}
    # A sandboxed command may have written that repository's config, so it may run nothing.
    own |= {"GIT_ALLOW_PROTOCOL": "", "GIT_NO_LAZY_FETCH": "1", "GIT_OPTIONAL_LOCKS": "0"}
    with suppress(ChildProcessError, FileNotFoundError):
        return finished(start(folder, own, *words), feed) if PROGRAM else ""
    return ""


def parted(output: str) -> list[str]:
    return output.split("\0")[:-1]


def copies(top: str, *pathspecs: str) -> list[str]:
    """The files among these that the repository in `top` tracks, or has ever committed."""
    if not pathspecs:
        return []
    anyones, among = ("-c", "safe.directory=*", "-c", "log.showRoot"), ("-z", "--", *pathspecs)
    old, names = _searched.get((top, *pathspecs), ([], set()))  # A long history is slow to search.
    tips = ask(top, *anyones, "rev-parse", "--all").split()
    log = ask(top, *anyones, *_LOG.split(), *among, feed="".join(f"^{tip}\n" for tip in old))
    _searched[top, *pathspecs] = tips, (names := {*names, *parted(log)})
    tracked = parted(ask(top, *anyones, "ls-files", *among))
    return [f"{top}/{name}" for name in sorted({*names, *tracked})]
