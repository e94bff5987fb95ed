"""The working folder on this machine: its instructions and its skills."""

import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from attrs import field, frozen

from effectagent.backends.local.config import claude_folder, config_folder, in_home, opencode_folder
from effectagent.backends.local.instructions import Reader
from effectagent.backends.local.text import Findings, Place, Warn, lineage, places, real, walk
from effectagent.domain import Environment, Instructions, Skill, Source, ToolError, Warned
from effectagent.domain.messages import clean
from effectagent.kernel import Do, Effect, blocking, effect, service, succeed
from effectagent.services import Events

MAX_DESCRIPTION = 1024  # Characters, as the Agent Skills format has it.
MAX_SKILLS = 1000
SKILL_NOTE = "\n\nPaths in this skill are relative to its folder, {}"

_SKILL_FOLDERS = ("skills", ".agents/skills", ".claude/skills")
_OPENCODE = ("skill", "skills")
_SKILL_KEYS = {
    *("name", "description", "license", "compatibility", "metadata", "version", "author", "tags"),
    *("allowed-tools", "argument-hint", "disable-model-invocation", "user-invocable", "model"),
    *("hooks", "disallowed-tools"),
}


@frozen
class LocalProject:
    """The `Project` service. With `discover=False` it has no instructions and no skills.

    With `thorough` it also reads imports, the user's own files, and the other places of Claude
    Code and opencode.
    """

    folder: Path = field(converter=real)
    discover: bool = field(default=True, kw_only=True)
    thorough: bool = field(default=False, kw_only=True)
    _warned: set[str] = field(factory=set, init=False, eq=False, repr=False)

    @functools.cached_property
    def _environment(self) -> Environment:
        git = os.path.lexists(lineage(self.folder)[0] / ".git")
        return Environment(clean(str(self.folder)), git, sys.platform)

    def environment(self) -> Effect[Environment]:
        return succeed(self._environment)

    def instructions(self) -> Effect[Sequence[Instructions]]:
        return self._look(Reader.at_start)

    def instructions_for(self, path: str) -> Effect[Sequence[Instructions]]:
        if "\0" in path:
            return succeed(())
        return self._look(lambda reader: reader.for_file(real(self.folder / clean(path))))

    def skills(self) -> Effect[Sequence[Skill]]:
        return self._look(lambda reader: tuple(skill for skill, _ in _skills(reader)))

    @effect
    def skill(self, name: str) -> Do[str, ToolError]:
        skills: Sequence[tuple[Skill, str]] = yield from self._look(_skills)
        found = {skill.name: (skill, body) for skill, body in skills}
        if name not in found:
            raise ToolError(f"No skill is named {name!r}. Skills: {', '.join(found) or 'none'}.")
        return found[name][1] + SKILL_NOTE.format(Path(found[name][0].path).parent)

    def survey(self, findings: Findings) -> None:
        """Report every instruction file and skill, and what became of it."""
        (reader := Reader(lineage(self.folder), self.thorough, findings)).at_start()
        for skill, _ in _skills(reader):
            findings.applies(Path(skill.path), f"the skill {skill.name}")

    @effect
    def _look(self, find: Callable[[Reader], Sequence[Any]]) -> Do[Sequence[Any]]:
        """Read files in a thread, and report each trouble once."""
        if not self.discover:
            return ()
        seen = Findings()
        found = yield from blocking(lambda: find(Reader(lineage(self.folder), self.thorough, seen)))
        for problem in seen.warnings:
            if problem not in self._warned:
                self._warned.add(problem)
                yield from service(Events).emit(Warned(Source(), problem))
        return found


def _skills(reader: Reader) -> list[tuple[Skill, str]]:
    """Each skill with its body, by name. The nearest of a name wins, and the user's come last."""
    found: dict[str, tuple[Skill, str]] = {}
    for place in skill_files(reader.levels[-1], reader.thorough, warn := reader.findings.warn):
        if len(found) == MAX_SKILLS:
            warn(place[0], f"not read, nor any after it: the limit is {MAX_SKILLS:,} skills")
            break
        if read := _read_skill(place, reader.findings):
            first, body = found.setdefault(read[0].name, read)
            if body != read[1]:  # Copies for several tools are common, and harmless.
                warn(place[0], f"not used: {first.path} is also named {first.name!r}")
    return [found[name] for name in sorted(found)]


def skill_files(folder: Path, thorough: bool, warn: Warn) -> Iterator[Place]:
    """Each SKILL.md, the nearest first."""
    tops = places(folder, _SKILL_FOLDERS, ())
    if thorough:
        homes = config_folder(), claude_folder(), in_home(lambda: Path("~/.agents"))
        own = [*(home / "skills" for home in homes), *(opencode_folder() / n for n in _OPENCODE)]
        tops = places(folder, (*_SKILL_FOLDERS, *(f".opencode/{n}" for n in _OPENCODE)), own)
    for top, within in tops:
        for files in walk(top, warn, within=within):
            if path := next((file for file in files if file.name.lower() == "skill.md"), None):
                if path.parent != top:
                    files.clear()  # What is below belongs to this skill.
                yield path, within


def _read_skill(place: Place, findings: Findings) -> tuple[Skill, str] | None:
    from effectagent.backends.local.front_matter import read_document

    if not (document := read_document(place, findings.warn, _SKILL_KEYS)):
        return None
    path, words = place[0], document.words
    if words.get("disable-model-invocation", "").lower() in ("true", "yes", "on"):
        findings.left_out(path, "it has disable-model-invocation, so it is only a command")
        return None
    if words.get("disallowed-tools") or "pretooluse" in words.get("hooks", "").lower():
        problem = "its disallowed-tools or PreToolUse hooks would not hold"
        findings.warn(path, f"the model is not offered it, since {problem}")
        return None
    if "hooks" in words:
        findings.warn(path, "its hooks are not run: move them to .claude/settings.json")
    if "allowed-tools" in words:
        findings.left_out(path, "its allowed-tools grants nothing: use --allow")
    name = words.get("name") or clean(path.parent.name)
    return Skill(name[:128], document.summary[:MAX_DESCRIPTION], clean(str(path))), document.body
