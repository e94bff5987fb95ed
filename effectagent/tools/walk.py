"""Finding files as git sees them: nothing ignored, and no folder entered through a symlink."""

from __future__ import annotations

import fnmatch
import functools
import posixpath
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeAlias

from attrs import frozen

from effectagent.domain import ToolError
from effectagent.kernel import Do, catch, effect, service
from effectagent.services.system import Files, Location
from effectagent.tools.paths import child, within
from effectagent.tools.text import Decoder

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

MAX_FILES = 200_000
_MAX_CHOICES = 1000
_MAX_STARS = 6  # In a line of an ignore file. Matching takes time to the power of this.
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")

_Ignores: TypeAlias = "tuple[tuple[str, GitIgnoreSpec], ...]"  # By folder, the deepest first.
_files = service(Files)


@frozen
class Glob:
    """A pattern as the rest of it that is still to match: one tuple of names for each choice."""

    choices: frozenset[tuple[str, ...]]

    @classmethod
    def parse(cls, pattern: str) -> Glob:
        """A pattern with no `/` matches at any depth. Raises ValueError if it is too involved."""
        waiting, choices = [pattern], set()
        for _ in range(_MAX_CHOICES):
            text = waiting.pop()
            if braces := _BRACES.search(text):
                before, after = text[: braces.start()], text[braces.end() :]
                waiting += [before + option + after for option in braces[1].split(",")]
                continue
            text = re.sub(r"(?<![^/])\*\*(?=[^/*])", "**/*", text)  # `**.py` means `**/*.py`.
            names = [name for name in text.split("/") if name not in ("", ".")]
            anywhere, below = "/" not in text, text.endswith("/")
            choices.add((*["**"] * anywhere, *names, *["**"] * below))
            if not waiting:
                return cls(frozenset(choices))
        raise ValueError(f"it has over {_MAX_CHOICES} alternatives")

    def _after(self, name: str) -> Iterator[tuple[str, ...]]:
        for rest in self.choices:
            while rest[:1] == ("**",):
                yield rest
                rest = rest[1:]
                if not rest:
                    yield rest
            # Equality too, for names such as `[id].tsx`.
            if rest and (rest[0] == name or fnmatch.fnmatchcase(name, rest[0])):
                yield rest[1:]

    def enter(self, folder: str) -> Glob:
        return Glob(frozenset(filter(None, self._after(folder))))

    def matches(self, file: str) -> bool:
        return () in self._after(file)


@effect
def walk(start: Location, pattern: Glob) -> Do[list[Location], ToolError]:
    """The matching files below `start`, in order. It stops soon after `MAX_FILES`."""
    found: list[Location] = []
    waiting = [(start, pattern, (yield from _inherited(start)))]
    while waiting and len(found) <= MAX_FILES:
        folder, wanted, ignores = waiting.pop()
        listing = _files.entries(folder.path)
        entries = yield from (listing if folder is start else catch(ToolError)(listing))
        if isinstance(entries, ToolError):
            continue
        if ".git" in entries:  # Another repository, which the outer one's rules do not reach.
            ignores = yield from _ignores(folder.path, [".git/info/exclude"])
        if ".gitignore" in entries:
            ignores = (yield from _ignores(folder.path, [".gitignore"])) + ignores
        for name, kind in entries.items():
            if name == ".git" or kind == "special":
                continue
            if kind == "folder":
                at, inner = child(folder, name), wanted.enter(name)
                if inner.choices and not _is_ignored(ignores, at.path + "/"):
                    waiting.append((at, inner, ignores))
            elif wanted.matches(name):
                at = child(folder, name)
                if _is_ignored(ignores, at.path):
                    continue
                target = at
                if kind == "link":
                    located = yield from catch(ToolError)(_files.locate(at.path))
                    if isinstance(located, ToolError) or located.kind != "file":
                        continue
                    target = Location(located.path, at.named, "file", at.workspace, at.home)
                found.append(target)
    return sorted(found, key=lambda at: at.named)


def _inherited(start: Location) -> Do[_Ignores, ToolError]:
    """The rules of the folders above, up to the repository's root or else the workspace."""
    above: list[str] = []
    folder = start.path
    while True:
        git = yield from catch(ToolError)(_files.locate(posixpath.join(folder, ".git")))
        if not isinstance(git, ToolError) and git.kind != "missing":
            break
        if folder == (parent := posixpath.dirname(folder)):
            above = [folder for folder in above if within(start.workspace, folder)]
            break
        above.append(folder := parent)
    ignores: _Ignores = ()
    for folder in above:
        ignores += yield from _ignores(folder, [".gitignore", ".git/info/exclude"])
    # Whoever names an ignored folder wants to see into it.
    return () if _is_ignored(ignores, start.path + "/") else ignores


def _ignores(folder: str, names: Sequence[str]) -> Do[_Ignores]:
    contents = yield from _files.peek([posixpath.join(folder, name) for name in names], 1 << 20)
    return tuple((folder.rstrip("/") + "/", _spec(data)) for data in contents if data)


@functools.lru_cache(maxsize=64)
def _spec(data: bytes) -> GitIgnoreSpec:
    from pathspec import GitIgnoreSpec

    patterns: list[Any] = []
    for line in (Decoder().feed(data, True) or "").split("\n"):
        if len(re.findall(r"\*+", line)) <= _MAX_STARS:
            # As for git, a line that makes no sense matches nothing.
            with suppress(ValueError, re.error), warnings.catch_warnings(action="ignore"):
                patterns += GitIgnoreSpec.from_lines([line], backend="simple").patterns
    return GitIgnoreSpec(patterns, backend="simple")


def _is_ignored(ignores: _Ignores, path: str) -> bool:
    for folder, spec in ignores:
        if (ignored := spec.check_file(path[len(folder) :]).include) is not None:
            return ignored
    return False
