"""The permission rules and hooks in the settings files of Claude Code and opencode.

What narrows applies at once. What a repository's file widens or runs needs the user's trust.
A guard that cannot be obeyed is a refusal, and no run starts while there is one.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

from effectagent.backends.local.config import claude_folder, opencode_folder
from effectagent.backends.local.findings import Findings
from effectagent.backends.local.text import lineage, real
from effectagent.coding.settings.claude import read_claude, read_plugins
from effectagent.coding.settings.opencode import read_opencode, refuse_plugins
from effectagent.coding.settings.source import Guards, Source

# Where an organisation puts the settings that its people cannot change.
MANAGED_CLAUDE = (Path("/etc/claude-code"), Path("/Library/Application Support/ClaudeCode"))
MANAGED_OPENCODE = (Path("/etc/opencode"), Path("/Library/Application Support/opencode"))
_Reader: TypeAlias = Callable[[Source, dict[str, object]], None]
_OPENCODE = ("opencode.json", "opencode.jsonc")


def read_guards(
    folder: str | os.PathLike[str], agreed: Callable[[object], bool], findings: Findings
) -> Guards:
    """Read every settings file. `agreed` is asked about each thing that needs trust."""
    guards, seen, workspace = Guards(), set(), real(folder)
    for read, path, project, within in _files(workspace):
        if os.path.lexists(path) and real(path) not in seen:
            seen.add(real(path))
            managed = any(top in path.parents for top in MANAGED_CLAUDE)
            needed = agreed if within else None
            source = Source(path, project, workspace, needed, guards, findings, managed)
            read(source, source.table(within))
            source.finish()
    read_plugins(guards)
    for top in (opencode_folder(), *(level / ".opencode" for level in lineage(workspace))):
        refuse_plugins(top, findings)
    return guards


def _files(workspace: Path) -> Iterator[tuple[_Reader, Path, Path, Path | None]]:
    """The user's come first, so that they stay the user's when the workspace is their home.

    The organisation's come last, so that they have the last word.
    """
    yield read_claude, claude_folder() / "settings.json", workspace, None
    for path in (top / n for top in (opencode_folder(), *MANAGED_OPENCODE) for n in _OPENCODE):
        yield read_opencode, path, workspace, None
    if named := os.environ.get("OPENCODE_CONFIG"):
        yield read_opencode, Path(os.path.expanduser(named)), workspace, None
    levels = lineage(workspace)
    for level in levels:
        for name in ("settings.json", "settings.local.json"):
            yield read_claude, level / ".claude" / name, level, levels[0]
        for path in (top / name for top in (level, level / ".opencode") for name in _OPENCODE):
            yield read_opencode, path, level, levels[0]
    for top in MANAGED_CLAUDE:
        for path in (top / "managed-settings.json", *sorted(top.glob("managed-settings.d/*.json"))):
            yield read_claude, path, workspace, None
