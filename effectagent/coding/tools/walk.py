"""Finding files as git sees them: nothing ignored, and no folder entered through a symlink."""

from __future__ import annotations

import posixpath

from attrs import evolve

from effectagent.coding.tools.paths import child, within
from effectagent.coding.tools.patterns import Glob, Ignores
from effectagent.coding.tools.text import Decoder
from effectagent.domain import ToolError
from effectagent.kernel import Do, catch, effect, service, sleep
from effectagent.services import Files, Location

MAX_FILES = 200_000
_AT_ONCE = 200

_files = service(Files)
_or_error = catch(ToolError)


@effect
def walk(start: Location, pattern: Glob) -> Do[list[Location], ToolError]:
    """The matching files below `start`, in order. It stops soon after `MAX_FILES`."""
    found: list[Location] = []
    waiting = [(start, pattern, (yield from _inherited(start)))]
    while waiting and len(found) <= MAX_FILES:
        folder, wanted, ignores = waiting.pop()
        listing = _files.entries(folder.path)
        entries = yield from (listing if folder is start else _or_error(listing))
        if isinstance(entries, ToolError):
            continue
        if ".git" in entries or ".gitignore" in entries:
            # The rules of an outer repository do not reach into an inner one.
            ignores = yield from _add(Ignores() if ".git" in entries else ignores, folder.path)
        ignores_folder, ignores_file = ignores.test(True), ignores.test(False)
        for count, (name, kind) in enumerate(entries.items(), 1):
            if not count % _AT_ONCE:
                yield from sleep(0)  # Other sessions get their turn, and so does the time limit.
            if name == ".git" or kind == "special":
                continue
            if kind == "folder":
                if not ignores_folder(name) and (inner := wanted.enter(name)).choices:
                    waiting.append((child(folder, name), inner, ignores.enter(name)))
            elif wanted.matches(name) and not ignores_file(name):
                at = child(folder, name)
                if kind == "link":
                    target = yield from _or_error(_files.locate(at.path))
                    if isinstance(target, ToolError) or target.kind != "file":
                        continue
                    at = evolve(at, path=target.path)
                found.append(at)
    return sorted(found, key=lambda at: at.named)


def _inherited(start: Location) -> Do[Ignores]:
    """The rules of the folders above, from the repository's root or else the workspace."""
    steps: list[tuple[str, str]] = []
    folder = start.path
    while True:
        git = yield from _or_error(_files.locate(posixpath.join(folder, ".git")))
        if isinstance(git, Location) and git.kind != "missing":
            break
        folder, name = posixpath.split(folder)
        if not name:
            steps = [step for step in steps if within(start.workspace, step[0])]
            break
        steps.append((folder, name))
    ignores = Ignores()
    for folder, name in reversed(steps):
        ignores = yield from _add(ignores, folder)
        # Whoever names an ignored folder wants to see into it.
        ignores = Ignores() if ignores.test(True)(name) else ignores.enter(name)
    return ignores


def _add(ignores: Ignores, folder: str) -> Do[Ignores]:
    paths = [posixpath.join(folder, name) for name in (".git/info/exclude", ".gitignore")]
    for data in (yield from _files.peek(paths, 1 << 20)):
        ignores = ignores.plus(Decoder().feed(data or b"", True) or "")
    return ignores
