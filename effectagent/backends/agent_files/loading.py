"""Finding agent files. No file stops another from loading, and nothing here raises."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from attrs import evolve, frozen

from effectagent.backends.local.config import claude_folder, config_folder, opencode_folder
from effectagent.backends.local.findings import Findings
from effectagent.backends.local.text import Warn, lineage, read_text, real, walk
from effectagent.domain import AgentSpec
from effectagent.domain.messages import clean
from effectagent.features.subagents.roster import EXPLORE, RESERVED

if TYPE_CHECKING:
    from effectagent.backends.agent_files.declaration import Declaration

_PROJECT_FOLDERS = (
    "subagents",
    ".agents/agents",
    ".claude/agents",
    ".opencode/agent",
    ".opencode/agents",
    ".github/agents",
)
_USER_FOLDERS = ("agents", "subagents")
# README.zh-CN.md is a README, and readme-writer.md is an agent.
_README = re.compile(r"readme([._-][a-z]{2}([_-][a-z]{2,4})?)?\.md", re.IGNORECASE)
_ENDING = re.compile(r"(?<=.)(\.agent)?\.md$", re.IGNORECASE)


@frozen
class FileWarning:
    """Something in an agent file that was not obeyed. `str(warning)` gives it as one line.

    Attributes:
        file: The file's path.
        line: The number of the line, counted from 1.
        key: The key that it is about. It is empty if it is about the whole file.
        message: What is wrong.
    """

    file: str
    line: int
    key: str
    message: str

    def __str__(self) -> str:
        return ": ".join(filter(None, (f"{self.file}:{self.line}", self.key, self.message)))


@frozen
class Loaded:
    """What `load_agents` or `discover_agents` found.

    Attributes:
        agents: The agents. If several share a name, the first is the one to use.
        warnings: What was not obeyed. Show these to the user.
    """

    agents: tuple[AgentSpec, ...] = ()
    warnings: tuple[FileWarning, ...] = ()


@frozen
class _Place:
    path: Path
    trusted: bool
    within: Path | None = None


def load_agents(*paths: str | os.PathLike[str], trusted: bool = False) -> Loaded:
    """Read the agents in these files and folders.

    Only `trusted` files may read environment variables.
    """
    return agents_at(paths, trusted, Findings())


def agents_at(paths: Sequence[str | os.PathLike[str]], trusted: bool, findings: Findings) -> Loaded:
    """`load_agents`, with what is left out but is no warning told to `findings`."""
    missing = [clean(os.fspath(path)) for path in paths if not os.path.lexists(path)]
    loaded = _load([_Place(Path(p), trusted) for p in paths if os.path.lexists(p)], findings)
    absent = (FileWarning(path, 1, "", "not read: no such file or folder") for path in missing)
    return evolve(loaded, warnings=(*absent, *loaded.warnings))


def discover_agents(folder: str | os.PathLike[str], *, trusted: bool = False) -> Loaded:
    """Find a project's agent files, from `folder` up to its repository's root, then the user's.

    The project's files may read environment variables only if they are `trusted`.
    """
    return _load(_places(folder, trusted, ()), Findings())


def every_agent(
    folder: str | os.PathLike[str], trusted: bool, findings: Findings, *, lenient: bool = False
) -> Loaded:
    """`discover_agents`, and then those that the user keeps for Claude Code and opencode.

    With `lenient`, none is refused for a guard that cannot be obeyed.
    """
    more = claude_folder() / "agents", opencode_folder() / "agent", opencode_folder() / "agents"
    loaded = _load(_places(folder, trusted, more), findings)
    usable = tuple(evolve(spec, refusal="") for spec in loaded.agents)
    return evolve(loaded, agents=usable) if lenient else loaded


def _places(folder: str | os.PathLike[str], trusted: bool, more: Iterable[Path]) -> list[_Place]:
    levels = lineage(real(folder))
    places = [
        *(
            _Place(up / name, trusted, levels[0])
            for up in levels[::-1]
            for name in _PROJECT_FOLDERS
        ),
        *(_Place(config_folder() / name, True) for name in _USER_FOLDERS),
        *(_Place(path, True) for path in more),
    ]
    return [place for place in places if os.path.isdir(place.path)]


def default_name(file: str) -> str:
    return _ENDING.sub("", os.path.basename(file)) or file


def _load(places: Iterable[_Place], findings: Findings) -> Loaded:
    off: set[str] = set()  # Switching an agent off also hides one of its name further away.
    agents: list[AgentSpec] = []
    warnings: list[FileWarning] = []
    first: dict[str, AgentSpec] = {}
    seen: set[Path] = set()  # People link one tool's folder to another's.

    def warn(path: Path, message: str) -> None:
        warnings.append(FileWarning(clean(str(path)), 1, "", message))

    for place in places:
        for path in _files(place, warn):
            if (target := real(path)) in seen:
                continue
            seen.add(target)
            text = read_text(path, warn, within=place.within)
            declared = None if text is None else _declare(text, clean(str(path)), warnings)
            if declared is None:
                continue
            spec = evolve(declared.spec, path=clean(str(path)))
            if declared.disabled or spec.name in off:
                off.add(spec.name)
                findings.left_out(path, f"the agent {spec.name} is disabled")
                if spec.name in (*RESERVED, EXPLORE.name):
                    warn(path, f"{spec.name!r} is built in; use --deny task:{spec.name} instead")
                continue
            if declared.unused:
                findings.left_out(path, f"keys that do nothing here: {', '.join(declared.unused)}")
            agents.append(evolve(spec, trusted=place.trusted))
            if spec.name in RESERVED:
                warn(path, f"not used: {spec.name!r} is built in; choose another name")
            elif (winner := first.setdefault(spec.name, spec)) is not spec:
                warn(path, f"not used: the name {spec.name!r} clashes with {winner.path}")
    return Loaded(tuple(agents), tuple(warnings))


def _files(place: _Place, warn: Warn) -> Iterator[Path]:
    found = [place.path]
    if os.path.isdir(place.path):
        found = [
            path
            for files in walk(place.path, warn, within=place.within)
            for path in files
            if path.suffix.lower() == ".md" and not path.name.startswith((".", "~$"))
        ]
    return (path for path in found if not _README.fullmatch(path.name))


def _declare(text: str, file: str, warnings: list[FileWarning]) -> Declaration | None:
    # Imported here, so that a project with no agent files never pays for YAML.
    from effectagent.backends.agent_files.declaration import REFUSED, declare

    refusals = []

    def note(line: int, key: str, message: str) -> None:
        warnings.append(FileWarning(file, line, key[:80], message))
        if message.endswith(REFUSED):
            refusals.append(str(warnings[-1]))

    declared = declare(text, default_name(file), note)
    if declared and refusals:
        return evolve(declared, spec=evolve(declared.spec, refusal=refusals[0]))
    return declared
