"""Agents declared in Markdown: ours, Claude Code's, opencode's, Copilot's and AgentScope's.

No file stops another from loading, and nothing here raises.
"""

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from attrs import evolve, frozen

from effectagent.backends.agent_files.keys import to_markdown as to_markdown
from effectagent.backends.local.config import claude_folder, config_folder, opencode_folder
from effectagent.backends.local.text import Findings, Place, markdown_files, places, read_text, real
from effectagent.domain import AgentSpec
from effectagent.domain.messages import clean
from effectagent.features.subagents import EXPLORE, RESERVED

_OPENCODE = (".opencode/agent", ".opencode/agents")
_FOLDERS = ("subagents", ".agents/agents", ".claude/agents", *_OPENCODE, ".github/agents")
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

    Of `agents` that share a name, use the first. `warnings` say what was not obeyed: show them.
    """

    agents: tuple[AgentSpec, ...] = ()
    warnings: tuple[FileWarning, ...] = ()


def load_agents(*paths: str | os.PathLike[str], trusted: bool = False) -> Loaded:
    """Read the agents in these files and folders.

    Only `trusted` files may read environment variables.
    """
    return agents_at(paths, trusted, Findings())


def agents_at(paths: Sequence[str | os.PathLike[str]], trusted: bool, findings: Findings) -> Loaded:
    """`load_agents`, with what is left out but is no warning told to `findings`."""
    return _load([(Path(path), None) for path in paths], findings, trusted, trusted)


def discover_agents(folder: str | os.PathLike[str], *, trusted: bool = False) -> Loaded:
    """Find a project's agent files, from `folder` up to its repository's root, then the user's.

    The project's files may read environment variables only if they are `trusted`.
    """
    return _load(_places(folder), Findings(), trusted)


def every_agent(
    folder: str | os.PathLike[str], trusted: bool, findings: Findings, *, lenient: bool = False
) -> Loaded:
    """`discover_agents`, and then those that the user keeps for Claude Code and opencode.

    With `lenient`, none is refused for a guard that cannot be obeyed.
    """
    more = claude_folder() / "agents", opencode_folder() / "agent", opencode_folder() / "agents"
    loaded = _load(_places(folder, *more), findings, trusted)
    usable = tuple(evolve(spec, refusal="") for spec in loaded.agents)
    return evolve(loaded, agents=usable) if lenient else loaded


def _places(folder: str | os.PathLike[str], *more: Path) -> list[Place]:
    own = config_folder() / "agents", config_folder() / "subagents", *more
    return [each for each in places(real(folder), _FOLDERS, own) if os.path.isdir(each[0])]


def default_name(file: str) -> str:
    return _ENDING.sub("", os.path.basename(file)) or file


def _load(tops: Sequence[Place], findings: Findings, trusted: bool, own: bool = True) -> Loaded:
    """`trusted` is for the files of a repository, and `own` for the others."""
    off: set[str] = set()  # Switching an agent off also hides one of its name further away.
    agents: list[AgentSpec] = []
    warnings: list[FileWarning] = []
    first: dict[str, AgentSpec] = {}

    def warn(path: Path, message: str, line: int = 1, key: str = "") -> None:
        warnings.append(FileWarning(clean(str(path)), line, key[:80], message))

    for top, _ in tops:
        if not os.path.lexists(top):
            warn(top, "not read: no such file or folder")
    for path, _, within in markdown_files(tops, warn):
        # Imported here, so that a project with no agent files never pays for YAML.
        from effectagent.backends.agent_files.declaration import REFUSED, declare

        before, file = len(warnings), clean(str(path))
        text = None if _README.fullmatch(path.name) else read_text(path, warn, within=within)
        declared = None if text is None else declare(text, default_name(file), partial(warn, path))
        if declared is None:
            continue
        refusal = next((str(w) for w in warnings[before:] if w.message.endswith(REFUSED)), "")
        spec = evolve(declared.spec, path=file, refusal=refusal, trusted=trusted if within else own)
        if declared.disabled or spec.name in off:
            off.add(spec.name)
            findings.left_out(path, f"the agent {spec.name} is disabled")
            if spec.name in (*RESERVED, EXPLORE.name):
                warn(path, f"{spec.name!r} is built in; use --deny task:{spec.name} instead")
            continue
        if declared.unused:
            findings.left_out(path, f"keys that do nothing here: {', '.join(declared.unused)}")
        agents.append(spec)
        if spec.name in RESERVED:
            warn(path, f"not used: {spec.name!r} is built in; choose another name")
        elif (winner := first.setdefault(spec.name, spec)) is not spec:
            warn(path, f"not used: the name {spec.name!r} clashes with {winner.path}")
    return Loaded(tuple(agents), tuple(warnings))
