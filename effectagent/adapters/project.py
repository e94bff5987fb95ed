"""The working folder on this machine: its instructions and its skills."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from attrs import field, frozen

from effectagent.adapters.config import config_folder
from effectagent.adapters.text import Warn, lineage, read_text, real, walk
from effectagent.domain import Environment, Instructions, Skill, Source, ToolError, Warned
from effectagent.domain.messages import clean
from effectagent.kernel import Do, Effect, blocking, effect, fail, service, succeed
from effectagent.services import Events

T = TypeVar("T")

MAX_INSTRUCTIONS = 256_000  # Bytes in a file. All of it goes into every request.
MAX_DESCRIPTION = 1024  # Characters, as the Agent Skills format has it.
MAX_SKILLS = 1000

_INSTRUCTIONS = ("AGENTS.md", "CLAUDE.md")
_SKILL_FOLDERS = ("skills", ".agents/skills", ".claude/skills")
_SKILL_KEYS = {
    *("name", "description", "license", "compatibility", "metadata", "version", "author", "tags"),
    *("allowed-tools", "argument-hint", "disable-model-invocation", "user-invocable", "model"),
}


@frozen
class LocalProject:
    """The `Project` service. With `discover=False` it has no instructions and no skills."""

    folder: Path = field(converter=real)
    discover: bool = field(default=True, kw_only=True)
    _warned: set[str] = field(factory=set, init=False, eq=False, repr=False)

    @functools.cached_property
    def _lineage(self) -> list[Path]:
        return lineage(self.folder)

    @functools.cached_property
    def _environment(self) -> Environment:
        git = os.path.lexists(self._lineage[0] / ".git")
        return Environment(clean(str(self.folder)), git, sys.platform)

    def environment(self) -> Effect[Environment]:
        return succeed(self._environment)

    @effect
    def instructions(self) -> Do[Sequence[Instructions]]:
        return (yield from self._look(self._instructions)) if self.discover else ()

    @effect
    def instructions_for(self, path: str) -> Do[Sequence[Instructions]]:
        return (yield from self._look(self._deeper, path)) if self.discover else ()

    @effect
    def skills(self) -> Do[Sequence[Skill]]:
        found = (yield from self._look(self._skills)) if self.discover else {}
        return tuple(found[name][0] for name in sorted(found))

    @effect
    def skill(self, name: str) -> Do[str, ToolError]:
        found = (yield from self._look(self._skills)) if self.discover else {}
        if name not in found:
            known = ", ".join(sorted(found)) or "none"
            return (yield from fail(ToolError(f"No skill is named {name!r}. Skills: {known}.")))
        skill, body = found[name]
        return (
            f"{body}\n\nPaths in this skill are relative to its folder, {Path(skill.path).parent}"
        )

    def _look(self, find: Callable[..., T], *arguments: object) -> Do[T]:
        """Read files in a thread, and report each trouble once."""
        problems: list[str] = []

        def warn(path: Path, problem: str) -> None:
            problems.append(clean(f"{path}: {problem}"))

        found = yield from blocking(functools.partial(find, *arguments, warn))
        for problem in problems:
            if problem not in self._warned:
                self._warned.add(problem)
                yield from service(Events).emit(Warned(Source(), problem))
        return found

    def _instructions(self, warn: Warn) -> Sequence[Instructions]:
        own = _read_instructions([config_folder()], None, warn, str.lower)
        return own + _read_instructions(self._lineage, self._lineage[0], warn, str.lower)

    def _deeper(self, path: str, warn: Warn) -> Sequence[Instructions]:
        parents = () if "\0" in path else real(self.folder / clean(path)).parents
        below = [folder for folder in reversed(parents) if self.folder in folder.parents]
        # Down here the case must be exact: docs/agents.md is a page about agents.
        return _read_instructions(below, self._lineage[0], warn, str)

    def _skills(self, warn: Warn) -> dict[str, tuple[Skill, str]]:
        """Each skill with its body. The nearest of a name wins, and the user's come last."""
        root = self._lineage[0]
        places: list[tuple[Path, Path | None]] = [
            (folder / name, root) for folder in reversed(self._lineage) for name in _SKILL_FOLDERS
        ]
        found: dict[str, tuple[Skill, str]] = {}
        for top, within in [*places, (config_folder() / "skills", None)]:
            for files in walk(top, warn, within=within):
                path = next((file for file in files if file.name.lower() == "skill.md"), None)
                if path is None:
                    continue
                if path.parent != top:
                    files.clear()  # What is below belongs to this skill.
                if len(found) == MAX_SKILLS:
                    warn(path, f"not read, nor any after it: the limit is {MAX_SKILLS:,} skills")
                    return found
                if read := _read_skill(path, within, warn):
                    first, body = found.setdefault(read[0].name, read)
                    if body != read[1]:  # Copies for several tools are common, and harmless.
                        warn(path, f"not used: {first.path} is also named {first.name!r}")
        return found


def _read_instructions(
    folders: Iterable[Path], within: Path | None, warn: Warn, fold: Callable[[str], str]
) -> tuple[Instructions, ...]:
    found = []
    for folder in folders:
        try:
            present = sorted(os.listdir(folder))
        except OSError:
            continue
        for path in (
            folder / n for want in _INSTRUCTIONS for n in present if fold(n) == fold(want)
        ):
            if text := (read_text(path, warn, within=within, limit=MAX_INSTRUCTIONS) or "").strip():
                found.append(Instructions(clean(str(path)), text))
                break
    return tuple(found)


def _read_skill(path: Path, within: Path | None, warn: Warn) -> tuple[Skill, str] | None:
    from effectagent.adapters.front_matter import parse

    text = read_text(path, warn, within=within)
    if text is None:
        return None
    parsed = parse(text, lambda key: key.lower() in _SKILL_KEYS)
    document = parsed.value_or(None)
    if document is None:
        warn(path, f"not read: {parsed.failure()}")
        return None
    words = {f.key.lower(): clean(" ".join(f.words.split())) for f in reversed(document.fields)}
    if words.get("disable-model-invocation", "").lower() in ("true", "yes", "on"):
        return None
    name = words.get("name") or clean(path.parent.name)
    description = words.get("description") or document.body.partition("\n")[0].lstrip("# ")
    return Skill(name[:128], description[:MAX_DESCRIPTION], clean(str(path))), document.body
