"""The permission rules and hooks in the settings files of Claude Code and opencode.

What narrows applies at once. What a repository's file widens or runs needs the user's trust.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

from effectagent.backends.local.config import claude_folder, opencode_folder
from effectagent.backends.local.findings import Findings
from effectagent.backends.local.jsonc import read_json
from effectagent.backends.local.text import lineage, real
from effectagent.coding.settings.claude import read_claude
from effectagent.coding.settings.opencode import read_opencode
from effectagent.coding.settings.source import Guards, Source

_Reader: TypeAlias = Callable[[Source, dict[str, object]], None]
_OPENCODE = ("opencode.json", "opencode.jsonc")


def read_guards(
    folder: str | os.PathLike[str], agreed: Callable[[object], bool], findings: Findings
) -> Guards:
    """Read every settings file. `agreed` is asked about each thing that needs trust."""
    guards, seen, workspace = Guards(), set(), real(folder)
    for read, path, project, within in _files(workspace):
        if not os.path.lexists(path) or real(path) in seen:
            continue
        seen.add(real(path))
        table = read_json(path, findings.warn, within=within)
        source = Source(path, project, workspace, agreed if within else None, guards, findings)
        if isinstance(table, dict):
            read(source, table)
            source.finish()
        else:
            findings.warn(path, "not read: it must be a JSON object")
    return guards


def _files(workspace: Path) -> Iterator[tuple[_Reader, Path, Path, Path | None]]:
    """The user's come first, so that they stay the user's when the workspace is their home."""
    yield read_claude, claude_folder() / "settings.json", workspace, None
    for name in _OPENCODE:
        yield read_opencode, opencode_folder() / name, workspace, None
    if named := os.environ.get("OPENCODE_CONFIG"):
        yield read_opencode, Path(os.path.expanduser(named)), workspace, None
    levels = lineage(workspace)
    for level in levels:
        for name in ("settings.json", "settings.local.json"):
            yield read_claude, level / ".claude" / name, level, levels[0]
        for path in (top / name for top in (level, level / ".opencode") for name in _OPENCODE):
            yield read_opencode, path, level, levels[0]
