"""What a confined command may do with a path. These are plain functions of the rules."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import cached_property

from attrs import evolve, frozen

from effectagent.coding.tools.guarded import KEYS, is_guarded
from effectagent.coding.tools.paths import accesses, on_paths, within
from effectagent.domain import Rule
from effectagent.rules import choices, verdict
from effectagent.services import Location

_WILD = re.compile(r"[*?{[]")
_GIT = re.compile(r"(^|/)\.git(?=/|$)")


class Reach(IntEnum):
    HIDDEN = 0
    READ = 1
    WRITE = 2


@frozen(slots=False)
class Policy:
    rules: tuple[tuple[Rule, ...], ...]
    workspace: str
    home: str
    toolchains: tuple[str, ...] = ()  # These stay visible, though they lie in the home folder.
    enclosing: tuple[str, ...] = ()  # So do the repositories that the workspace is a part of.

    def reach(self, path: str, *, folder: bool) -> Reach:
        """A running command cannot ask, so whatever a rule would ask about is out of its reach."""
        at = Location(path, path, "folder" if folder else "file", self.workspace, self.home)
        unwritable = Reach.READ
        for access in accesses("read", at):
            action = verdict(self.rules, access)
            if access.guard == "outside" and action == "ask":
                unwritable = Reach.HIDDEN if self._is_private(path) else Reach.READ
            elif action != "allow" and not (folder and access.guard == "secret"):  # A virtualenv.
                return Reach.HIDDEN
        inside = within(self.workspace, path)
        if is_guarded(_GIT.sub("", inside or path)):  # Git itself must write most of its folder.
            return unwritable
        for access in accesses("write", at):
            free = inside or access.guard not in ("", "outside")
            if verdict(self.rules, evolve(access, default="allow") if free else access) != "allow":
                return unwritable
        return Reach.WRITE

    def _is_private(self, path: str) -> bool:
        shown = any(within(each, path) for each in (*self.toolchains, *self.enclosing))
        return self.home != "/" and within(self.home, path) is not None and not shown

    def roots(self) -> list[str]:
        """The workspace, its repositories, and where each rule that names a path outside starts."""
        starts = (start for _, start in self._starts(self.rules))
        return sorted({self.workspace, *self.enclosing, *starts})

    @cached_property
    def places(self) -> frozenset[str]:
        """The paths that may differ from their folder, whatever the rules say."""
        return frozenset((self.workspace, self.home, *self.toolchains, *self.enclosing))

    def keys(self) -> list[str]:
        """The keys in the home folder, but for those that the caller names in an `allow` rule."""
        named = [start for rule, start in self._starts(self.rules[:1]) if rule.action == "allow"]
        keys = (posixpath.join(self.home, name) for name in KEYS)
        return [key for key in keys if key not in named]

    @cached_property
    def has_exceptions(self) -> bool:
        """Whether something inside a hidden folder may be visible after all."""
        return any(rule.action == "allow" for rule, _ in on_paths(self.rules))

    def _starts(self, rules: Sequence[Sequence[Rule]]) -> Iterator[tuple[Rule, str]]:
        for rule, pattern in on_paths(rules):
            if choices(pattern) != (pattern,):  # What its braces stand for comes too.
                continue
            if rule.glob:  # There one slash is the workspace, and two are the root.
                pattern = pattern.removeprefix("/")
            if wild := _WILD.search(pattern):
                pattern = pattern[: pattern.rfind("/", 0, wild.start()) + 1]
            if pattern.partition("/")[0] == "~":
                pattern = self.home + pattern[1:]
            if pattern.startswith(("/", "../")):
                path = posixpath.normpath(posixpath.join(self.workspace, pattern))
                yield rule, "/" + path.lstrip("/")
