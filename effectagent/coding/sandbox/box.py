"""What the commands of one sandbox share: a network, a temp folder, and their end.

A keeper process holds the namespaces, and each command enters them before it gets mounts of its
own. The keeper is the first process of its PID namespace, and it waits on a pipe from us. However
we end, the pipe closes, and the kernel then kills every process in the namespace.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

from attrs import evolve, frozen

from effectagent.backends.local import shell
from effectagent.coding import git
from effectagent.coding.sandbox import stand_ins
from effectagent.coding.sandbox.git import MOUNT, enclosing, furnish, is_inert, user_settings
from effectagent.coding.sandbox.policy import Policy, Reach, forms, toolchains, variables
from effectagent.coding.sandbox.survey import Survey, Surveyor, arguments
from effectagent.coding.tools.paths import AT_HOME, IN_PROJECT, is_guarded, within

_PROGRAMS = {"bwrap": "bubblewrap", "nsenter": "util-linux", "bash": "bash"}
_KEEP = (
    f'"$@"; exec 2>/dev/null; {stand_ins.SWEEP} <"$0/reserved"; chmod -R u+rwx "$0"; rm -rf "$0"'
)
# These tools fail when they cannot write their cache, so they get one in the private /tmp.
_CACHES = {"CCACHE_DIR": ".cache/ccache", "GOCACHE": ".cache/go-build", "UV_CACHE_DIR": ".cache/uv"}
_CACHES["npm_config_cache"] = ".npm"
# A line of these alone makes no file: it has no quote, redirection, expansion or other program.
_LOOKS = re.compile(r"((cat|cd|du|grep|head|jq|ls|pwd|tail|wc)( [\w ./*~=,-]*+)?(\| |&& |; |\Z))++")
_CLOSING_SECONDS = 5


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
    reserved: dict[str, int]  # The stand-ins that it needs, each with the descriptor that holds it.


class Box:
    """Its methods block, and any thread may call them. Their trouble is an `OSError`."""

    def __init__(self, network: bool) -> None:
        self.network, self._lock = network, threading.RLock()
        self._keeper: subprocess.Popen[bytes] | None = None
        self._surveyor = lru_cache(16)(Surveyor)
        self._running: dict[str, Launch] = {}

    @property
    def is_open(self) -> bool:
        return self._keeper is not None and self._keeper.poll() is None

    def open(self) -> None:
        with self._lock:
            if not self.is_open:
                try:
                    self._start()
                except BaseException:
                    self.close()
                    raise

    def close(self) -> None:
        with self._lock, suppress(subprocess.TimeoutExpired):  # A large temp folder may outlast us.
            keeper, self._keeper = self._keeper, None
            if keeper:
                keeper.communicate(timeout=_CLOSING_SECONDS)

    def _start(self) -> None:
        if problem := missing():
            raise OSError(problem)
        bwrap, nsenter, bash = (os.path.abspath(shutil.which(name) or name) for name in _PROGRAMS)
        self._folder = os.path.realpath(tempfile.mkdtemp(prefix="effectagent-sandbox-"))
        os.mkdir(f"{self._folder}/tmp")
        spaces = ["user", "pid", *([] if self.network else ["net"])]
        keep = [bwrap, *(f"--unshare-{space}" for space in spaces), "--dev-bind", "/", "/"]
        keep += ["--proc", "/proc", "--as-pid-1", "--info-fd", "3", bash, "-c", "echo ready; read"]
        self._keeper = subprocess.Popen(
            [bash, "-c", f"exec 3>&1; {_KEEP}", self._folder, *keep],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd="/",
            env={"PATH": os.pathsep.join([os.defpath, *map(os.path.dirname, (bash, nsenter))])},
            start_new_session=True,
        )
        said = b"".join(takewhile(b"ready\n".__ne__, self._keeper.stdout or ()))
        if pid := re.search(rb'"child-pid": *(\d+)', said):
            # This runs bubblewrap inside the keeper's namespaces.
            enter = [nsenter, f"--target={int(pid[1])}", "--mount", *(f"--{s}" for s in spaces)]
            self._enter, self._bash = [*enter, "--preserve-credentials", bwrap], bash
            trial = [*self._enter, "--unshare-pid", "--ro-bind", "/", "/", "--proc", "/proc", bash]
            tried = subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True)
            if not tried.returncode:
                return
            said += b"" if b"bwrap:" in said else tried.stderr
        reason = said.decode(errors="replace").strip().rpartition("\n")[2]
        raise OSError(
            f"the sandbox cannot start ({reason}): bubblewrap needs user namespaces, which this "
            "system or container may forbid. Allow them, and install your distribution's own "
            "build with `apt install bubblewrap` or `dnf install bubblewrap`"
        )

    def prepare(self, command: str, policy: Policy) -> Launch:
        self.open()
        given, workspace = shell.environment(), policy.workspace
        settings = user_settings(workspace)
        shown = toolchains(policy, given, dict(settings).get("core.hookspath", ""))
        policy = evolve(policy, toolchains=shown, enclosing=(*enclosing(workspace, policy.home),))
        with self._lock:
            surveyor = self._surveyor(policy, self._folder)
            survey, folder = surveyor.survey(), Path(tempfile.mkdtemp(dir=self._folder))
            # The line only names a file, since the whole would be too long for one argument.
            line = f". {shlex.quote(f'{folder}/start')}"
            launch = self._running[line] = Launch(line, folder, surveyor, survey, {})
            for path in set(_absent(command, policy, survey)):
                with suppress(OSError):
                    launch.reserved[path] = stand_ins.hold(path)
                survey.lock(path)
            self._note_reserved()
        try:
            empty = list(filter(stand_ins.is_one, survey.locked))
            unseen = [within(workspace, path) for path in (*survey.hidden, *empty)]
            startup = stand_ins.unglobbed(workspace, empty, survey.locked)
            (folder / "startup").write_bytes(os.fsencode(startup))
            if git.PROGRAM:
                furnish(folder, self._bash, settings, list(filter(None, unseen)))
            needed = forms(*os.get_exec_path(), "/etc/resolv.conf", policy.home, self._bash)
            options = arguments(policy, survey, f"{self._folder}/tmp", str(folder), needed)
            for pair in _environment(policy, survey, variables(given, policy.rules)).items():
                options += ["--setenv", *pair]
            words = [*self._enter, *options, "--", self._bash, "-c", "--", command, "bash"]
            # With no environment, since a command can read that of bubblewrap in /proc.
            (folder / "start").write_bytes(os.fsencode(f"exec -c {shlex.join(words)} </dev/null"))
        except BaseException:
            self.finish(launch)
            raise
        return launch

    @property
    def running(self) -> list[Launch]:
        return list(self._running.values())

    def _note_reserved(self) -> None:
        """So that the keeper removes them if we are killed."""
        reserved = {path for launch in self.running for path in launch.reserved}
        with suppress(OSError):
            Path(self._folder, "reserved").write_bytes(os.fsencode("\0".join(reserved)))

    def finish(self, launch: Launch) -> list[str]:
        """Forget a command that has ended, and give what has `appeared`."""
        try:
            return self.appeared(launch)
        finally:
            with self._lock:
                if self._running.pop(launch.line, None):
                    shutil.rmtree(launch.folder, ignore_errors=True)
                    for path, held in launch.reserved.items():
                        stand_ins.release(path, held)
                    self._note_reserved()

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
                known = before.locked.get(path) == link or stand_ins.is_vacant(path)
                if known or before.at(path) is not Reach.WRITE:
                    continue
                if path.endswith("/.git/commondir"):  # Git never makes one there, but obeys it.
                    with suppress(OSError):
                        os.unlink(path)
                elif not (any(within(repository, path) for repository in fresh) and is_inert(path)):
                    before.locked[path] = link
                    found.append(path)
            return sorted(found)


def _absent(command: str, policy: Policy, survey: Survey) -> Iterator[str]:
    """The missing paths to protect, each with an empty folder, since a mount needs a path.

    They are those that would be obeyed in this workspace, and those that the command names.
    """
    workspace = policy.workspace
    always = [path for path in survey.guarded if os.path.basename(path) != "subagents"]
    # Many tools start a project only in an empty folder, and a listing should show what is there.
    if os.listdir(workspace) and not _LOOKS.fullmatch(command):
        always += [f"{workspace}/{name}" for name in IN_PROJECT]
    always += [f"{policy.home}/{name}" for name in AT_HOME]
    words = (os.path.expanduser(w) for w in set(re.findall(r"[\w./~-]+", command)) if len(w) < 4096)
    for path in (*always, *(os.path.join(workspace, word) for word in words)):
        whole = path = os.path.realpath(path)
        while stand_ins.is_vacant(above := os.path.dirname(path)):
            path = above
        if stand_ins.is_vacant(path) and survey.at(above) is Reach.WRITE:
            # A command may make a `.env`, though that is then hidden. It may not make `.envrc`.
            held = Reach.HIDDEN if is_guarded(os.path.basename(path)) else Reach.READ
            guarded = whole in always or path in survey.guarded
            if guarded or policy.reach(path, folder=False) in (Reach.READ, held):
                yield path


def _environment(policy: Policy, survey: Survey, passed: dict[str, str]) -> dict[str, str]:
    passed.setdefault("BASH_ENV", f"{MOUNT}/startup")
    passed |= {"TMPDIR": "/tmp", "GIT_CONFIG_SYSTEM": f"{MOUNT}/config"}
    if os.path.isdir(f"{policy.home}/.gitconfig"):  # Git would stop at our empty folder.
        passed["GIT_CONFIG_GLOBAL"] = os.devnull
    for name, usual in _CACHES.items():
        if survey.at(os.path.join(policy.home, usual)) is not Reach.WRITE:
            passed[name] = f"/tmp/{usual}"
    return passed | {"PATH": f"{MOUNT}:{passed.get('PATH', os.path.defpath)}"}
