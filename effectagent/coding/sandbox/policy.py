"""What a confined command may do with a path. These are plain functions of the rules."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import cached_property

from attrs import evolve, frozen

from effectagent.coding.tools.paths import accesses, within
from effectagent.core.run.permissions import choices, matches, verdict
from effectagent.domain import Rule
from effectagent.services.system import Location

# Whoever can write one of these can have code run, or rules lifted, outside the sandbox.
AGENT_FILES = (
    ".agents",
    ".claude",
    ".github/agents",
    ".mcp.json",
    ".opencode",
    "AGENTS.md",
    "CLAUDE.local.md",
    "CLAUDE.md",
    "opencode.json",
    "opencode.jsonc",
    "subagents",
)
GIT_FILES = ("commondir", "config", "config.worktree", "hooks")
KEYS = (
    ".aws",
    ".azure",
    ".bash_history",
    ".cache/huggingface/token",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".claude.json",
    ".claude/.credentials.json",
    ".codex/auth.json",
    ".config/chromium",
    ".config/gcloud",
    ".config/gh",
    ".config/git/credentials",
    ".config/google-chrome",
    ".docker/config.json",
    ".env",
    ".gem/credentials",
    ".git-credentials",
    ".gnupg",
    ".kube",
    ".local/share/keyrings",
    ".local/share/opencode/auth.json",
    ".mozilla",
    ".netrc",
    ".npmrc",
    ".password-store",
    ".pgpass",
    ".pypirc",
    ".ssh",
    ".terraform.d/credentials.tfrc.json",
    ".vault-token",
    ".zsh_history",
)
_ON_PATHS = ("read", "edit", "write", "secret", "outside")
_WILD = re.compile(r"[*?{]")


class Reach(IntEnum):
    HIDDEN = 0
    READ = 1
    WRITE = 2


@frozen(slots=False)
class Policy:
    rules: tuple[tuple[Rule, ...], ...]
    workspace: str
    home: str

    def reach(self, path: str, *, folder: bool) -> Reach:
        """A running command cannot ask, so whatever a rule would ask about is out of its reach."""
        at = Location(path, path, "folder" if folder else "file", self.workspace, self.home)
        for access in accesses("read", at):
            action = verdict(self.rules, access)
            if access.guard == "outside" and action == "ask":  # That is where the toolchains are.
                continue
            if action != "allow" and not (folder and access.guard == "secret"):  # A virtualenv.
                return Reach.HIDDEN
        inside = within(self.workspace, path) is not None
        for access in accesses("write", at):
            free = inside or access.guard == "secret"
            if verdict(self.rules, evolve(access, default="allow") if free else access) != "allow":
                return Reach.READ
        return Reach.WRITE

    def roots(self) -> list[str]:
        """The workspace, and where each rule that names a path outside it starts."""
        starts = {self.workspace, *(start for _, start in self._starts(self._on_paths))}
        return sorted(starts)

    def keys(self) -> list[str]:
        """The keys in the home folder, but for those that the caller names in an `allow` rule."""
        allowing = [rule for rule in self.rules[0] if rule in self._on_paths]
        named = [start for rule, start in self._starts(allowing) if rule.action == "allow"]
        keys = (posixpath.join(self.home, name) for name in KEYS)
        return [key for key in keys if key not in named]

    @cached_property
    def hints(self) -> tuple[str, ...]:
        """Text, in lower case, without which a path fares as its folder does under the rules.

        Judging a path takes a hundred times as long as looking for these in it.
        """
        found = set()
        for rule in self._on_paths:
            for pattern in _spellings(rule):
                runs = [run for run in re.split(r"[*?/]", pattern) if run.strip(".~")]
                found.add(max(runs, key=len, default="").lower())
        return tuple(found)

    @cached_property
    def has_exceptions(self) -> bool:
        """Whether something inside a hidden folder may be visible after all."""
        return any(rule.action == "allow" for rule in self._on_paths)

    @cached_property
    def _on_paths(self) -> list[Rule]:
        return [
            rule
            for own in self.rules
            for rule in own
            if rule.pattern != "*" and any(matches(rule.tool.lower(), name) for name in _ON_PATHS)
        ]

    def _starts(self, rules: Sequence[Rule]) -> Iterator[tuple[Rule, str]]:
        for rule in rules:
            for pattern in _spellings(rule):
                if wild := _WILD.search(pattern):
                    pattern = pattern[: pattern.rfind("/", 0, wild.start()) + 1]
                if pattern.partition("/")[0] == "~":
                    pattern = self.home + pattern[1:]
                if pattern.startswith(("/", "../")):
                    path = posixpath.normpath(posixpath.join(self.workspace, pattern))
                    yield rule, "/" + path.lstrip("/")


def _spellings(rule: Rule) -> tuple[str, ...]:
    return choices(rule.pattern) or ("*",)
