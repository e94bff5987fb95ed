"""Which repositories the user has agreed to let start programs and send variables."""

from __future__ import annotations

import os
from pathlib import Path

from returns.result import Failure, Result, Success

from effectagent.adapters.agent_files import discover_agents
from effectagent.adapters.config import config_folder
from effectagent.adapters.text import lineage, read_text, real


def is_trusted(folder: str | os.PathLike[str]) -> bool:
    """Whether the user agreed to all that the folder's files would now start or send."""
    try:
        agreed = _record(real(folder)).read_bytes().split()
    except OSError:
        return False
    return _powers(real(folder)) <= set(agreed)


def trust(folder: str | os.PathLike[str]) -> Result[None, str]:
    """Agree to what the folder's files would start or send, as they are now."""
    record = _record(real(folder))
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        # A torn write holds fewer digests, so it can only trust less.
        record.write_bytes(b"\n".join(sorted(_powers(real(folder)))))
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
    for path in (level / ".mcp.json" for level in lineage(folder)):
        if text := read_text(path, lambda *_: None):
            powers.append((str(path), text))
    return {_digest(power).encode() for power in powers}
