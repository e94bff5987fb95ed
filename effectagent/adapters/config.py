"""The user's own folder: where it is, and its settings."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from attrs import field, frozen
from returns.result import Failure, Result, Success

from effectagent.adapters.text import read_text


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


def claude_folder() -> Path:
    """Where Claude Code keeps the user's own files."""
    return Path(os.path.expanduser(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude"))


def opencode_folder() -> Path:
    """Where opencode keeps the user's own files, which is the same on every platform."""
    return Path(os.path.expanduser(os.environ.get("XDG_CONFIG_HOME") or "~/.config"), "opencode")
