"""From a survey to bubblewrap's arguments, as a plain function. A later mount covers an earlier."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Iterator, Mapping

from effectagent.coding.sandbox.git import MOUNT
from effectagent.coding.sandbox.policy import Policy, Reach
from effectagent.coding.sandbox.survey import Survey, Unavailable

MAX_MOUNTS = 2000  # bubblewrap takes 9,000 arguments.
# These tools fail when they cannot write their cache, so they get one in the private /tmp.
_CACHES = {
    "CCACHE_DIR": ".cache/ccache",
    "GOCACHE": ".cache/go-build",
    "UV_CACHE_DIR": ".cache/uv",
    "npm_config_cache": ".npm",
}


def arguments(
    policy: Policy, survey: Survey, temp: str, own: str, needed: Iterable[str]
) -> list[str]:
    """The options that confine one command.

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
        raise Unavailable(
            f"the rules single out over {MAX_MOUNTS:,} paths: name their folders instead"
        )

    words = ["--unshare-pid", "--unshare-ipc", "--unshare-uts", "--cap-drop", "ALL"]
    words += ["--bind" if survey.at("/") is Reach.WRITE else "--ro-bind", "/", "/"]
    # A mount point cannot be renamed, even once it is covered. So no command can take a protected
    # path out from under its rule by moving a folder above it, and all else works as usual.
    for path in sorted(pins - mounts.keys() - {"/"}):
        words += ["--ro-bind", path, path]
    for path in sorted(mounts):
        words += mounts[path]
    return [*words, *sealed, "--chdir", policy.workspace]


def environment(policy: Policy, survey: Survey, passed: Mapping[str, str]) -> list[str]:
    """The options that set every variable of one command."""
    own = {"TMPDIR": "/tmp", "GIT_CONFIG_SYSTEM": f"{MOUNT}/config"}
    own["PATH"] = f"{MOUNT}:{passed.get('PATH', posixpath.defpath)}"
    for name, usual in _CACHES.items():
        if survey.at(posixpath.join(policy.home, usual)) is not Reach.WRITE:
            own[name] = f"/tmp/{usual}"
    return [word for pair in {**passed, **own}.items() for word in ("--setenv", *pair)]


def _ancestors(path: str) -> Iterator[str]:
    while path != "/":
        yield (path := posixpath.dirname(path))
