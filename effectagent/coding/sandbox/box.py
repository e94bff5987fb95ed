"""What the commands of one sandbox share: a network, a temp folder, and their end.

A keeper process holds the namespaces, and each command enters them before it gets mounts of its
own. The keeper is the first process of its PID namespace, and it waits on a pipe from us. However
we end, the pipe closes, and the kernel then kills every process in the namespace.
"""

from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress

from attrs import Factory, define, frozen

from effectagent.coding.sandbox.arguments import arguments
from effectagent.coding.sandbox.policy import Policy, Reach
from effectagent.coding.sandbox.survey import Survey, Surveyor
from effectagent.coding.tools.paths import within

_PROGRAMS = {"bwrap": "bubblewrap", "nsenter": "util-linux", "bash": "bash"}
_KEEP = '"$@"; chmod -R u+rwx -- "$0"; rm -rf -- "$0"'
_CLOSING_SECONDS = 5
_SURVEYORS = 16


class Unavailable(Exception):
    """There can be no sandbox here."""


def missing() -> str | None:
    """What to install first, if anything."""
    if sys.platform != "linux":
        return "the sandbox needs bubblewrap, which runs on Linux alone: use WSL 2 or a Linux VM"
    for program, package in _PROGRAMS.items():
        if not shutil.which(program):
            return (
                f"the sandbox needs {package}, and `{program}` is not on PATH: install it with "
                f"`apt install {package}`, `dnf install {package}` or "
                f"`conda install -c conda-forge {package}`"
            )
    return None


@frozen
class Launch:
    """One command, ready to start. `line` is the bash that runs it confined."""

    line: str
    script: str
    surveyor: Surveyor
    survey: Survey
    made_by_tools: set[str]
    lasting: bool  # It is a background job.


@frozen
class _Keeper:
    process: subprocess.Popen[bytes]
    folder: str
    enter: list[str]  # The command that runs bubblewrap inside its namespaces.
    bash: str


@define
class Box:
    """Its methods block, and any thread may call them."""

    network: bool
    _keeper: _Keeper | None = None
    _surveyors: dict[Policy, Surveyor] = Factory(dict)
    _running: dict[str, Launch] = Factory(dict)
    _lock: threading.Lock = Factory(threading.Lock)

    @property
    def is_open(self) -> bool:
        return self._keeper is not None and self._keeper.process.poll() is None

    def open(self) -> _Keeper:
        with self._lock:
            if self._keeper is None or not self.is_open:
                self._keeper, self._surveyors = _start(self.network), {}
            return self._keeper

    def close(self) -> None:
        with self._lock:
            if keeper := self._keeper:
                _stop(keeper.process)

    def prepare(self, command: str, policy: Policy, lasting: bool = False) -> Launch:
        keeper = self.open()
        if len(self._surveyors) > _SURVEYORS:
            self._surveyors.clear()
        surveyor = self._surveyors.setdefault(policy, Surveyor(policy, keeper.folder))
        survey = surveyor.survey()
        named = (*os.get_exec_path(), "/etc/resolv.conf", policy.home, keeper.bash)
        paths = {
            form for path in named for form in (os.path.normpath(path), os.path.realpath(path))
        }
        needed = sorted(path for path in paths if os.path.exists(path))
        options = arguments(policy, survey, f"{keeper.folder}/tmp", needed)
        words = [*keeper.enter, *options, "--", keeper.bash, "-c", "--", command, "bash"]
        # The line only names a file, since the whole would be too long for one argument.
        descriptor, script = tempfile.mkstemp(dir=keeper.folder)
        with open(descriptor, "wb") as file:
            file.write(os.fsencode(f"exec {shlex.join(words)} </dev/null"))
        launch = Launch(f". {shlex.quote(script)}", script, surveyor, survey, set(), lasting)
        self._running[launch.line] = launch
        return launch

    def expect(self, path: str) -> None:
        """A file tool, which the rules have judged, is writing this. It is no command's doing."""
        for launch in list(self._running.values()):
            launch.made_by_tools.add(path)

    def finish(self, launch: Launch) -> list[tuple[str, str]]:
        """Forget a command that has ended, after a last `sweep`."""
        if self._running.pop(launch.line, None) is None:
            return []
        with suppress(OSError):
            os.unlink(launch.script)
        return self.sweep(launch)

    @property
    def jobs(self) -> list[Launch]:
        return [launch for launch in list(self._running.values()) if launch.lasting]

    def sweep(self, launch: Launch) -> list[tuple[str, str]]:
        """Rename each protected path that the command made. Gives the old and new names.

        A mount can only protect what exists, and making a stand-in would litter the workspace.
        """
        with self._lock:  # A job may end while a step is sweeping for it.
            return self._sweep(launch)

    def _sweep(self, launch: Launch) -> list[tuple[str, str]]:
        before, after = launch.survey, launch.surveyor.survey()
        fresh = after.repositories - before.repositories  # `git init` writes its own config.
        moved = []
        for path in sorted({*before.locked, *after.locked}):
            was = before.locked.get(path)
            if (
                was == after.locked.get(path)
                or was == ""
                or before.at(path) is not Reach.WRITE
                or os.path.realpath(os.path.dirname(path)) != os.path.dirname(path)
                or any(within(repository, path) for repository in fresh)
                or any(within(path, made) for made in launch.made_by_tools)
            ):
                continue
            if os.path.lexists(path) and not (
                was and os.path.islink(path) and os.readlink(path) == was
            ):
                aside = f"{path}.blocked"
                while os.path.lexists(aside):
                    aside += "~"
                os.rename(path, aside)
                moved.append((path, aside))
            if was and not os.path.lexists(path):
                os.symlink(was, path)
        return moved


def _start(network: bool) -> _Keeper:
    if problem := missing():
        raise Unavailable(problem)
    bwrap, nsenter, bash = (os.path.abspath(shutil.which(name) or name) for name in _PROGRAMS)
    folder = os.path.realpath(tempfile.mkdtemp(prefix="effectagent-sandbox-"))
    os.mkdir(f"{folder}/tmp")
    apart = ["--unshare-user", "--unshare-pid", *([] if network else ["--unshare-net"])]
    whole = ["--dev-bind", "/", "/", "--proc", "/proc", "--as-pid-1", "--info-fd", "3"]
    keep = [bwrap, *apart, *whole, bash, "-c", "echo ready; read -r"]
    process = subprocess.Popen(
        [bash, "-c", f"exec 3>&1; {_KEEP}", folder, *keep],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd="/",
        env={"PATH": os.defpath + os.pathsep + os.path.dirname(bash)},
        start_new_session=True,
    )
    try:
        assert process.stdout is not None
        said = b""
        while (row := process.stdout.readline()) not in (b"", b"ready\n"):
            said += row
        if row:
            pid = json.JSONDecoder().raw_decode(said[said.index(b"{") :].decode())[0]["child-pid"]
            spaces = ["--user", "--mount", "--pid", *([] if network else ["--net"])]
            enter = [nsenter, f"--target={pid}", *spaces, "--preserve-credentials", bwrap]
            trial = [
                *enter,
                "--unshare-pid",
                "--ro-bind",
                "/",
                "/",
                "--proc",
                "/proc",
                bash,
                "-c",
                "",
            ]
            tried = subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True)
            if not tried.returncode:
                return _Keeper(process, folder, enter, bash)
            said = tried.stderr
        reason = said.decode(errors="replace").strip().rpartition("\n")[2]
        raise Unavailable(
            f"the sandbox cannot start ({reason}): bubblewrap needs user namespaces, which this "
            "system or container may forbid. Allow them, and install your distribution's own "
            "build with `apt install bubblewrap` or `dnf install bubblewrap`"
        )
    except BaseException:
        _stop(process)
        raise


def _stop(process: subprocess.Popen[bytes]) -> None:
    for pipe in (process.stdin, process.stdout):
        if pipe is not None:
            pipe.close()
    with suppress(subprocess.TimeoutExpired):  # A large temp folder may outlast us.
        process.wait(_CLOSING_SECONDS)
