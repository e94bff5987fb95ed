"""The user's own folder: where it is, and its settings."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from attrs import field, frozen
from returns.result import Failure, Result, Success

from effectagent.backends.local.text import read_text
from effectagent.domain.permissions import Action, Rule

_ACTIONS: tuple[Action, ...] = ("deny", "ask", "allow")
# The settings with one value: its type, a pattern for its text, and what to say if it has neither.
_SINGLE = {
    "model": (str, r"\s*\S", '"PROVIDER/NAME", or the name of an alias'),
    "base_url": (str, r"(?i)\s*https?://\S", 'an address, such as "http://localhost:8080/v1"'),
    "sandbox": (bool, "", "true or false, with no quotes"),
}
_KEYS = (*_SINGLE, *_ACTIONS)


@frozen
class Config:
    """What config.toml says."""

    aliases: Mapping[str, str] = field(factory=dict, hash=False)  # `sonnet` to PROVIDER/NAME.
    model: str | None = None
    rules: tuple[tuple[str, Action], ...] = ()  # As written, with the strictest first.
    sandbox: bool = False
    base_url: str | None = None  # Where the provider of `model` is served.


def config_folder() -> Path:
    """Holds config.toml, mcp.json, AGENTS.md, agents/ and skills/. It need not exist."""
    import platformdirs

    return in_home(lambda: platformdirs.user_config_path("effectagent", appauthor=False))


def data_folder() -> Path:
    """Holds the sessions, the checkpoints and what was typed. It need not exist."""
    import platformdirs

    return in_home(lambda: platformdirs.user_data_path("effectagent"))


def in_home(find: Callable[[], Path]) -> Path:
    """A user with no home has no files. A `~` left as it is would name one in the workspace."""
    try:
        return find().expanduser()
    except RuntimeError:
        return Path("/nonexistent/effectagent")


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
        return Success(_config(tomllib.loads(text)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = "; use straight quotes" if set(text) & set("“”‘’") else ""
        return Failure(f"{path}: not valid TOML: {error}{hint}")
    except ValueError as error:
        return Failure(f"{path}: {error}")


def _config(written: dict[str, Any]) -> Config:
    table = {key.lower(): value for key, value in written.items()}
    if len(table) < len(written):
        raise ValueError("a setting is given twice, in different letter case")
    aliases = _aliases(table.pop("aliases", {}))
    rules = [rule for action in _ACTIONS for rule in _rules(action, table.pop(action, []))]
    for key, value in table.items():
        if key not in _SINGLE:
            listed = f"the settings are {', '.join(_KEYS)}, and model names go under [aliases]"
            raise ValueError(f"{key!r} is not a setting; {listed}")
        kind, pattern, wanted = _SINGLE[key]
        if not (isinstance(value, kind) and re.match(pattern, str(value))):
            raise ValueError(f"{key} must be {wanted}")
        table[key] = value.strip() if isinstance(value, str) else value
    return Config(aliases, rules=tuple(rules), **table)


def _rules(action: Action, value: object) -> list[tuple[str, Action]]:
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise ValueError(f'{action} must be a list of rules, such as ["bash:git *"]')
    from effectagent.backends.agent_files.spelling import listed_rules

    texts = [each for text in texts for each in listed_rules(text)]
    for text in texts:
        Rule.parse(text, action)  # It raises if the text is no rule.
    return [(text, action) for text in texts]


def _aliases(table: object) -> dict[str, str]:
    if not isinstance(table, dict):
        raise ValueError("'aliases' is not a setting; put model names under [aliases]")
    for name, model in table.items():
        # TOML puts every later line in the table. An alias may well be named `model`.
        if name.lower() in (*_ACTIONS, "sandbox", "base_url"):
            raise ValueError(f"move {name} above the [aliases] line")
        if not isinstance(model, str) or not all(model.partition("/")):
            wanted = '"PROVIDER/NAME", and in quotes if it has a dot'
            raise ValueError(f"the alias {name!r} must be {wanted}")
    return table


def claude_folder() -> Path:
    """Where Claude Code keeps the user's own files."""
    return in_home(lambda: Path(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude"))


def opencode_folder() -> Path:
    """Where opencode keeps the user's own files, which is the same on every platform."""
    return in_home(lambda: Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "opencode"))
