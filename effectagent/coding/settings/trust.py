"""What the user has agreed to for a workspace: the powers of its files, and rules at a prompt.

Both lie in the user's own folder, so no repository can bring them.
"""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from returns.result import Failure, Result, Success

from effectagent.backends.agent_files import discover_agents
from effectagent.backends.agent_files.spelling import parse_rule
from effectagent.backends.local.config import config_folder
from effectagent.backends.local.text import Findings, read_text, real
from effectagent.backends.mcp.servers import declared_servers
from effectagent.backends.rules.builtin import idle_pattern
from effectagent.coding.settings.layer import read_guards
from effectagent.domain import Rule


def is_trusted(folder: str | os.PathLike[str]) -> bool:
    """Whether the user agreed to the folder's MCP servers and remote agents, as they are now."""
    return os.path.isfile(_record(folder)) and all(map(agreements(folder), _powers(real(folder))))


def agreements(folder: str | os.PathLike[str]) -> Callable[[object], bool]:
    """Tells whether the user agreed to one allow rule or hook. A new one costs no other."""
    agreed = set((read_text(_record(folder), lambda *_: None) or "").split())
    return lambda power: _digest(power) in agreed


def trust(folder: str | os.PathLike[str]) -> Result[None, str]:
    """Agree to what the folder's files would start, allow or send, as they are now."""
    record, powers = _record(folder), _powers(real(folder))

    def agree(power: object) -> bool:
        powers.append(power)
        return True

    read_guards(folder, agree, Findings())
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        # A torn write holds fewer digests, so it can only trust less.
        record.write_text("\n".join(sorted(map(_digest, powers))))
    except OSError as error:
        return Failure(f"cannot remember the trust in {record.parent}: {error.strerror}")
    return Success(None)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _record(folder: str | os.PathLike[str]) -> Path:
    return config_folder() / "trusted" / _digest(str(real(folder)))


def _powers(folder: Path) -> list[object]:
    """Each MCP file, and each remote agent's address and headers."""
    powers: list[object] = [
        (spec.url, sorted(spec.headers.items()))
        for spec in discover_agents(folder).agents
        if spec.url and not spec.trusted
    ]
    for path, entries, _, within in declared_servers(folder, lambda *_: None):
        if within and entries:  # opencode's files hold much else, which may change.
            whole = path.name == ".mcp.json" and read_text(path, lambda *_: None)
            powers.append((str(path), whole or entries))
    return powers


def read_allowed(folder: Path, findings: Findings) -> list[Rule]:
    path, rules = _allowed_file(folder), list[Rule]()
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
    path = _allowed_file(folder)
    path.parent.mkdir(parents=True, exist_ok=True)
    # It is written anew, since an editor may have saved it in another encoding.
    kept = read_text(path, _refuse) if os.path.lexists(path) else f"# For {str(folder)!a}"
    lines = dict.fromkeys([*(kept or "").strip().split("\n"), *rules])
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return draft.replace(path)


def _refuse(path: Path, problem: str) -> None:
    raise OSError(None, problem, str(path))


def _allowed_file(folder: Path) -> Path:
    name = hashlib.sha256(os.fsencode(real(folder))).hexdigest()[:16]
    return config_folder() / "allowed" / f"{name}.txt"
