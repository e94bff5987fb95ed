"""Globs and ignore rules, matched one name at a time as a walk goes down.

So a folder in which nothing can match is never entered, and no pattern takes long.
"""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import TypeAlias

from attrs import frozen

from effectagent.rules import choices

_Names: TypeAlias = tuple[str, ...]  # What is left of a pattern, split at its slashes.
_ALL = ("**",)
_MAX_CHARACTERS = 20_000
_MAX_NAMES = 2_000  # In all that a glob's braces stand for.
_CLASSES = {
    "[:alnum:]": "0-9A-Za-z",
    "[:alpha:]": "A-Za-z",
    "[:blank:]": " \t",
    "[:digit:]": "0-9",
    "[:lower:]": "a-z",
    "[:space:]": " \t-\r",
    "[:upper:]": "A-Z",
    "[:xdigit:]": "0-9A-Fa-f",
}


def _split(pattern: str) -> _Names:
    """A pattern with no `/` matches at any depth."""
    pattern = re.sub(r"\\(.)|\[\^", _respell, pattern)
    pattern = re.sub(r"\[:\w+:\]", lambda found: _CLASSES.get(found[0], found[0]), pattern)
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
    # Equality too, for names such as `[id].tsx`.
    if names and (names[0] == name or fnmatch.fnmatchcase(name, names[0])):
        yield names[1:]


@frozen
class Glob:
    choices: frozenset[_Names]

    @classmethod
    def parse(cls, pattern: str) -> Glob | None:
        """None if it is too long, or its braces stand for too much."""
        if len(pattern) > _MAX_CHARACTERS:
            return None
        # `**.py` means `**/*.py`.
        texts = [re.sub(r"(?<![^/])\*\*(?=[^/*])", "**/*", text) for text in choices(pattern)]
        found = frozenset(_split(text + "**" * text.endswith("/")) for text in texts)
        return cls(found) if found and sum(map(len, found)) <= _MAX_NAMES else None

    def enter(self, folder: str) -> Glob:
        return Glob(frozenset(r for names in self.choices for r in _after(names, folder) if r))

    def matches(self, file: str) -> bool:
        return _ALL in self.choices or any(() in _after(names, file) for names in self.choices)


@frozen(cache_hash=True)
class Ignores:
    """The rules in force in one folder, the strongest first: names, ignores, folders only."""

    rules: tuple[tuple[_Names, bool, bool], ...] = ()

    def plus(self, text: str) -> Ignores:
        """With the lines of an ignore file in this folder."""
        rules = []
        for line in reversed(text.split("\n")):
            line = line.rstrip(" ") + " " * (line.endswith(" ") and line.rstrip(" ")[-1:] == "\\")
            pattern = line.removeprefix("!").removesuffix("/")
            idle = line.startswith("#") or pattern.startswith("./")  # Git matches no name with it.
            if pattern and not idle and (names := _split(pattern)):
                rules.append((names, not line.startswith("!"), line.endswith("/")))
        return Ignores((*rules, *self.rules))

    def enter(self, folder: str) -> Ignores:
        rules = ((r, *rule[1:]) for rule in self.rules for r in _after(rule[0], folder) if r)
        return Ignores(tuple(dict.fromkeys(rules)))

    @functools.lru_cache(maxsize=128)  # noqa: B019  Most folders have equal rules.
    def test(self, folders: bool) -> Callable[[str], bool]:
        """Tells whether a folder, or a file, of some name is ignored."""
        lasts = [
            (names[-1], ignores)
            for names, ignores, folders_only in self.rules
            if set(names[:-1]) <= {"**"} and (folders or not folders_only)
        ]
        match = re.compile("|".join(f"({fnmatch.translate(last)})" for last, _ in lasts)).match

        def is_ignored(name: str) -> bool:
            found = match(name)
            return bool(found and found.lastindex and lasts[found.lastindex - 1][1])

        return is_ignored
