"""What the commands of one sandbox share: a network, a temp folder, and their end.

A keeper process holds the namespaces, and each command enters them before it gets mounts of its
own. The keeper is the first process of its PID namespace, and it waits on a pipe from us. However
we end, the pipe closes, and the kernel then kills every process in the namespace.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from attrs import Factory, define, evolve, frozen

from effectagent.backends.local import shell
from effectagent.coding.sandbox.git import enclosing, furnish, user_settings
from effectagent.coding.sandbox.policy import Policy, Reach, forms, toolchains, variables
from effectagent.coding.sandbox.survey import Survey, Surveyor, Unavailable, arguments, environment
from effectagent.coding.tools.paths import GUARDED, is_guarded, within
from effectagent.coding.undo.scanning import STAND_IN

_PROGRAMS = {"bwrap": "bubblewrap", "nsenter": "util-linux", "bash": "bash"}
_KEEP = '"$@"; exec 2>/dev/null; xargs -0r rmdir <"$0/reserved"; chmod -R u+rwx "$0"; rm -rf "$0"'
# Agents and editors run what they find in these. So do shells, in the home folder.
_IN_PROJECT = (".agents", ".claude", ".mcp.json", ".opencode", ".vscode")
_AT_HOME = [name for name in GUARDED if name.startswith((".bash", ".profile", ".z"))]
_WORDS = re.compile(r"[\w./~-]+").findall
_CLOSING_SECONDS = 5
_SURVEYORS = 16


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
    folder: Path
    surveyor: Surveyor
    survey: Survey
    reserved: set[str]  # The empty folders of ours that it needs.


@frozen
class _Keeper:
    process: subprocess.Popen[bytes]
    folder: str
    enter: list[str]  # The command that runs bubblewrap inside its namespaces.
    bash: str
    git: str | None


@define
class Box:
    """Its methods block, and any thread may call them."""

    network: bool
    _keeper: _Keeper | None = None
    _surveyor: Callable[..., Surveyor] = Factory(lambda: lru_cache(_SURVEYORS)(Surveyor))
    _running: dict[str, Launch] = Factory(dict)
    _lock: threading.Lock = Factory(threading.Lock)

    @property
    def is_open(self) -> bool:
        return self._keeper is not None and self._keeper.process.poll() is None

    def open(self) -> _Keeper:
        with self._lock:
            if self._keeper is None or not self.is_open:
                self._keeper = _start(self.network)
            return self._keeper

    def close(self) -> None:
        with self._lock:
            if keeper := self._keeper:
                _stop(keeper.process)

    def prepare(self, command: str, policy: Policy) -> Launch:
        keeper, given, workspace = self.open(), shell.environment(), policy.workspace
        settings = user_settings(keeper.git, workspace) if keeper.git else []
        shown = toolchains(policy, given, dict(settings).get("core.hookspath", ""))
        policy = evolve(policy, toolchains=shown, enclosing=(*enclosing(workspace, policy.home),))
        with self._lock:
            surveyor = self._surveyor(policy, keeper.folder, keeper.git)
            survey, folder = surveyor.survey(), Path(tempfile.mkdtemp(dir=keeper.folder))
            reserved = set(_absent(command, policy, survey, self._reserved))
            # The line only names a file, since the whole would be too long for one argument.
            line = f". {shlex.quote(f'{folder}/start')}"
            launch = self._running[line] = Launch(line, folder, surveyor, survey, reserved)
            for path in reserved:
                with suppress(OSError):
                    os.mkdir(path, STAND_IN)
                survey.lock(path)
            self._note_reserved(keeper.folder)
            unseen = [within(workspace, path) for path in (*survey.hidden, *self._reserved)]
        try:
            if keeper.git:
                furnish(folder, keeper.git, keeper.bash, settings, list(filter(None, unseen)))
            needed = forms(*os.get_exec_path(), "/etc/resolv.conf", policy.home, keeper.bash)
            options = arguments(policy, survey, f"{keeper.folder}/tmp", str(folder), needed)
            options += environment(policy, survey, variables(given, policy.rules))
            words = [*keeper.enter, *options, "--", keeper.bash, "-c", "--", command, "bash"]
            # With no environment, since a command can read that of bubblewrap in /proc.
            (folder / "start").write_bytes(os.fsencode(f"exec -c {shlex.join(words)} </dev/null"))
        except BaseException:
            self.finish(launch)
            raise
        return launch

    @property
    def running(self) -> list[Launch]:
        return list(self._running.values())

    @property
    def _reserved(self) -> set[str]:
        return {path for launch in self.running for path in launch.reserved}

    def _note_reserved(self, folder: str | Path) -> None:
        """So that the keeper removes them if we are killed."""
        with suppress(OSError):
            Path(folder, "reserved").write_bytes(os.fsencode("\0".join(self._reserved)))

    def finish(self, launch: Launch) -> list[str]:
        """Forget a command that has ended, and give what has `appeared`."""
        try:
            return self.appeared(launch)
        finally:
            with self._lock:
                if self._running.pop(launch.line, None):
                    shutil.rmtree(launch.folder, ignore_errors=True)
                    for path in launch.reserved - self._reserved:
                        with suppress(OSError):  # The user has put something in it.
                            os.rmdir(path)
                    self._note_reserved(launch.folder.parent)

    def appeared(self, launch: Launch) -> list[str]:
        """The protected paths that are new since the last look at a running command.

        No mount could hold them, and nothing tells whether the command or the user made them.
        """
        with self._lock:
            if launch.line not in self._running:
                return []
            before, after, found = launch.survey, launch.surveyor.survey(), []
            fresh = after.repositories - before.repositories  # `git init` writes its own config.
            for path, link in after.locked.items():
                known = before.locked.get(path) == link or path in self._reserved
                if known or before.at(path) is not Reach.WRITE:
                    continue
                if path.endswith("/.git/commondir"):  # Git never makes one there, but obeys it.
                    with suppress(OSError):
                        os.unlink(path)
                elif not any(within(repository, path) for repository in fresh):
                    before.locked[path] = link
                    found.append(path)
            return sorted(found)


def _absent(command: str, policy: Policy, survey: Survey, reserved: set[str]) -> Iterator[str]:
    """The missing paths to protect, each with an empty folder, since a mount needs a path.

    To do so for all would fill the workspace. So they are those that would be run unasked, and
    those that the command names.
    """
    workspace = policy.workspace
    always = [path for path in survey.guarded if os.path.basename(path) != "subagents"]
    if os.listdir(workspace):  # Many tools start a project only in an empty folder.
        always += [f"{workspace}/{name}" for name in _IN_PROJECT]
    always += [f"{policy.home}/{name}" for name in _AT_HOME]
    words = (os.path.expanduser(word) for word in set(_WORDS(command)) if len(word) < 4096)
    for path in (*always, *(os.path.join(workspace, word) for word in words)):
        whole = path = os.path.realpath(path)
        while not os.path.lexists(above := os.path.dirname(path)) or above in reserved:
            path = above
        if (path in reserved or not os.path.lexists(path)) and survey.at(above) is Reach.WRITE:
            # A command may make a `.env`, though that is then hidden. It may not make `.envrc`.
            held = Reach.HIDDEN if is_guarded(os.path.basename(path)) else Reach.READ
            guarded = whole in always or path in survey.guarded
            if guarded or policy.reach(path, folder=False) in (Reach.READ, held):
                yield path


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
            trial = [*enter, "--unshare-pid", "--ro-bind", "/", "/", "--proc", "/proc", bash]
            tried = subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True)
            if not tried.returncode:
                return _Keeper(process, folder, enter, bash, shutil.which("git"))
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
