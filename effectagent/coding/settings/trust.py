"""Which repositories the user has agreed to let start programs, allow calls and send variables."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from returns.result import Failure, Result, Success

from effectagent.backends.agent_files import discover_agents
from effectagent.backends.local.config import config_folder
from effectagent.backends.local.findings import Findings
from effectagent.backends.local.text import read_text, real
from effectagent.backends.mcp.servers import declared_servers
from effectagent.coding.settings import read_guards


def is_trusted(folder: str | os.PathLike[str]) -> bool:
    """Whether the user agreed to the folder's MCP servers and remote agents, as they are now."""
    try:
        agreed = _record(real(folder)).read_bytes().split()
    except OSError:
        return False
    return _powers(real(folder)) <= set(agreed)


def agreements(folder: str | os.PathLike[str]) -> Callable[[object], bool]:
    """Tells whether the user agreed to one allow rule or hook. A new one costs no other."""
    try:
        agreed = set(_record(real(folder)).read_bytes().split())
    except OSError:
        agreed = set()
    return lambda power: _digest(power).encode() in agreed


def trust(folder: str | os.PathLike[str]) -> Result[None, str]:
    """Agree to what the folder's files would start, allow or send, as they are now."""
    record, powers = _record(real(folder)), _powers(real(folder))

    def agree(power: object) -> bool:
        powers.add(_digest(power).encode())
        return True

    read_guards(folder, agree, Findings())
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        # A torn write holds fewer digests, so it can only trust less.
        record.write_bytes(b"\n".join(sorted(powers)))
    except OSError as error:
        return Failure(f"cannot remember the trust in {record.parent}: {error.strerror}")
    return Success(None)


def _digest(value: object) -> str:
    import hashlib

    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _record(folder: Path) -> Path:
    return config_folder() / "trusted" / _digest(str(folder))


def _powers(folder: Path) -> set[bytes]:
    """A digest of each MCP file, and of each remote agent's address and headers."""
    powers: list[object] = [
        (spec.url, sorted(spec.headers.items()))
        for spec in discover_agents(folder).agents
        if spec.url and not spec.trusted
    ]
    for path, entries, _, within in declared_servers(folder, lambda *_: None):
        if within and entries:  # opencode's files hold much else, which may change.
            whole = path.name == ".mcp.json" and read_text(path, lambda *_: None)
            powers.append((str(path), whole or entries))
    return {_digest(power).encode() for power in powers}
