"""The user's own folder: settings, and which repositories they have agreed to trust."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from attrs import field, frozen
from returns.result import Failure, Result, Success

from effectagent.adapters.text import lineage, read_text, real


@frozen
class Config:
    """What config.toml says."""

    aliases: Mapping[str, str] = field(factory=dict, hash=False)  # `sonnet` to PROVIDER/NAME.


def config_folder() -> Path:
    """Holds config.toml, mcp.json, AGENTS.md, agents/ and skills/. It need not exist."""
    import platformdirs

    return platformdirs.user_config_path("effectagent", appauthor=False)


def load_config() -> Result[Config, str]:
    """The user's settings, or one line on what is wrong with them. No file is no settings."""
    path = config_folder() / "config.toml"
    if not os.path.lexists(path):
        return Success(Config())
    import tomllib

    problems: list[str] = []
    text = read_text(path, lambda _, problem: problems.append(problem))
    if text is None:
        return Failure(f"{path}: {problems[0]}")
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = "; use straight quotes" if set(text) & set("“”‘’") else ""
        return Failure(f"{path}: not valid TOML: {error}{hint}")
    aliases = table.pop("aliases", {})
    if table or not isinstance(aliases, dict):
        key = next(iter(table), "aliases")
        return Failure(f"{path}: {key!r} is not a setting; put model names under [aliases]")
    for name, model in aliases.items():
        if not isinstance(model, str) or not all(model.partition("/")):
            return Failure(
                f'{path}: the alias {name!r} must be "PROVIDER/NAME", and in quotes if it has a dot'
            )
    return Success(Config(aliases))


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
    from effectagent.adapters.agent_files import discover_agents

    powers: list[object] = [
        (spec.url, sorted(spec.headers.items()))
        for spec in discover_agents(folder).agents
        if spec.url and not spec.trusted
    ]
    for path in (level / ".mcp.json" for level in lineage(folder)):
        if text := read_text(path, lambda *_: None):
            powers.append((str(path), text))
    return {_digest(power).encode() for power in powers}
