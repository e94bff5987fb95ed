"""Finding files as git sees them: nothing ignored, and no folder entered through a symlink.

Patterns are matched one name at a time as the walk goes down. So a folder in which nothing can
match is never entered, and no pattern takes long.
"""

import fnmatch
import functools
import posixpath
import re
from collections.abc import Callable, Iterator
from glob import escape
from itertools import pairwise
from typing import Self, TypeAlias

from attrs import evolve, frozen

from effectagent.backends.local.decoding import Decoder
from effectagent.coding.tools.paths import child, within
from effectagent.domain import ToolError
from effectagent.kernel import Do, catch, service, sleep
from effectagent.rules import choices
from effectagent.services import Files, Location

_Names: TypeAlias = tuple[str, ...]  # What is left of a pattern, split at its slashes.
MAX_FILES = 200_000
_AT_ONCE = 200
_MAX_CHARACTERS = 20_000
_MAX_NAMES = 2_000  # In all that a glob's braces stand for.
_CLASSES = {"alnum": "0-9A-Za-z", "alpha": "A-Za-z", "lower": "a-z", "upper": "A-Z"}
_CLASSES |= {"digit": "0-9", "xdigit": "0-9A-Fa-f", "blank": " \t", "space": " \t-\r"}

_files = service(Files)
_or_error = catch(ToolError)


def _split(pattern: str) -> _Names:
    """A pattern with no `/` matches at any depth."""
    pattern = re.sub(r"\\(.)|\[\^", _respell, pattern)
    pattern = re.sub(r"\[:(\w+):\]", lambda found: _CLASSES.get(found[1], found[0]), pattern)
    names = [name for name in pattern.split("/") if name not in ("", ".")]
    names = names if "/" in pattern else ["**", *names]
    return tuple(name for before, name in pairwise(["", *names]) if not before == name == "**")


def _respell(match: re.Match[str]) -> str:
    return "[!" if match[1] is None else f"[{match[1]}]" if match[1] in "*?[" else match[1]


def _after(names: _Names, name: str) -> Iterator[_Names]:
    """What can be left of the pattern below `name`. Nothing left is a match."""
    while names[:1] == ("**",):
        yield names
        names = names[1:]
        if not names:
            yield names
    # Equality too, for names such as `[id]`.
    if names and (names[0] == name or fnmatch.fnmatchcase(name, names[0])):
        yield names[1:]


@frozen(cache_hash=True)
class Patterns:
    """A glob or ignore rules, as they stand in one folder. The first that matches decides.

    Each has its names, whether it selects what it matches, and whether it is for folders only.
    """

    rules: tuple[tuple[_Names, bool, bool], ...] = ()

    @classmethod
    def of_glob(cls, pattern: str) -> Self | None:
        """None if it is too long, or its braces stand for too much."""
        if len(pattern) > _MAX_CHARACTERS:
            return None
        # `**.py` means `**/*.py`.
        texts = [re.sub(r"(?<![^/])\*\*(?=[^/*])", "**/*", text) for text in choices(pattern)]
        found = {_split(text + "**" * text.endswith("/")) for text in texts}
        if not found or sum(map(len, found)) > _MAX_NAMES:
            return None
        # A file may itself be named `[id].tsx`.
        found |= {(*names[:-1], escape(names[-1])) for names in found if names}
        return cls(tuple((names, True, False) for names in found if names))

    def plus(self, text: str) -> Self:
        """With the lines of an ignore file in this folder."""
        rules = []
        for line in reversed(text.split("\n")):
            line = line.rstrip(" ") + " " * (line.endswith(" ") and line.rstrip(" ")[-1:] == "\\")
            pattern = line.removeprefix("!").removesuffix("/")
            idle = line.startswith("#") or pattern.startswith("./")  # Git matches no name with it.
            if pattern and not idle and (names := _split(pattern)):
                rules.append((names, not line.startswith("!"), line.endswith("/")))
        return evolve(self, rules=(*rules, *self.rules))

    def enter(self, folder: str) -> Self:
        rules = ((r, *rule[1:]) for rule in self.rules for r in _after(rule[0], folder) if r)
        return evolve(self, rules=tuple(dict.fromkeys(rules)))

    @functools.lru_cache(maxsize=128)  # noqa: B019  Most folders have equal rules.
    def test(self, folders: bool) -> Callable[[str], bool]:
        """Tells whether a folder, or a file, of some name is selected."""
        lasts = [
            (names[-1], selects)
            for names, selects, folders_only in self.rules
            if set(names[:-1]) <= {"**"} and (folders or not folders_only)
        ]
        match = re.compile("|".join(f"({fnmatch.translate(last)})" for last, _ in lasts)).match
        return lambda name: bool((m := match(name)) and m.lastindex and lasts[m.lastindex - 1][1])


def walk(start: Location, pattern: Patterns) -> Do[list[Location], ToolError]:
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
            ignores = yield from _add(Patterns() if ".git" in entries else ignores, folder.path)
        ignores_folder, ignores_file = ignores.test(True), ignores.test(False)
        is_wanted = wanted.test(False)
        for count, (name, kind) in enumerate(entries.items(), 1):
            if not count % _AT_ONCE:
                yield from sleep(0)  # Other sessions get their turn, and so does the time limit.
            if name == ".git" or kind == "special":
                continue
            if kind == "folder":
                if not ignores_folder(name) and (inner := wanted.enter(name)).rules:
                    waiting.append((child(folder, name), inner, ignores.enter(name)))
            elif is_wanted(name) and not ignores_file(name):
                at = child(folder, name)
                if kind == "link":
                    target = yield from _or_error(_files.locate(at.path))
                    if isinstance(target, ToolError) or target.kind != "file":
                        continue
                    at = evolve(at, path=target.path)
                found.append(at)
    return sorted(found, key=lambda at: at.named)


def _inherited(start: Location) -> Do[Patterns]:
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
    ignores = Patterns()
    for folder, name in reversed(steps):
        ignores = yield from _add(ignores, folder)
        # Whoever names an ignored folder wants to see into it.
        ignores = Patterns() if ignores.test(True)(name) else ignores.enter(name)
    return ignores


def _add(ignores: Patterns, folder: str) -> Do[Patterns]:
    paths = [posixpath.join(folder, name) for name in (".git/info/exclude", ".gitignore")]
    for data in (yield from _files.peek(paths, 1 << 20)):
        ignores = ignores.plus(Decoder().feed(data or b"", True) or "")
    return ignores
