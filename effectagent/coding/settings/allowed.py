"""The rules that the user has allowed for a workspace at a prompt, one on each line of a file.

The file lies in the user's own folder. So it needs no trust, and no repository can bring one.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from effectagent.backends.agent_files.spelling import parse_rule
from effectagent.backends.local.config import config_folder
from effectagent.backends.local.findings import Findings
from effectagent.backends.local.text import read_text, real
from effectagent.backends.rules.dead import idle_pattern
from effectagent.domain import Rule


def read_allowed(folder: Path, findings: Findings) -> list[Rule]:
    path, rules = _file(folder), list[Rule]()
    text = read_text(path, findings.warn) if os.path.lexists(path) else None
    for entry in map(str.strip, (text or "").split("\n")):
        if not entry or entry.startswith("#"):
            continue
        try:
            found = parse_rule(entry, "allow")
        except ValueError as error:
            findings.warn(path, str(error))
            continue
        rules += found
        idle = idle_pattern(found[0])
        findings.warn(path, idle) if idle else findings.applies(path, f"allow {entry}")
    return rules


def add_allowed(folder: Path, rules: Iterable[str]) -> Path:
    """Gives the file that now holds them. Raises `OSError`."""
    path = _file(folder)
    path.parent.mkdir(parents=True, exist_ok=True)
    # It is written anew, since an editor may have saved it in another encoding.
    kept = read_text(path, _refuse) if os.path.lexists(path) else f"# For {str(folder)!a}"
    lines = dict.fromkeys([*(kept or "").strip().split("\n"), *rules])
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return draft.replace(path)


def _refuse(path: Path, problem: str) -> None:
    raise OSError(None, problem, str(path))


def _file(folder: Path) -> Path:
    name = hashlib.sha256(os.fsencode(real(folder))).hexdigest()[:16]
    return config_folder() / "allowed" / f"{name}.txt"
