"""The `compaction` key, both ways."""

from __future__ import annotations

import re
from typing import Any

from attrs import fields_dict

from effectagent.backends.agent_files.keys import nearest
from effectagent.domain import CompactionConfig, Custom, Disabled
from effectagent.domain.policy import CompactionSetting, InvalidSetting

_CAMEL = {
    name: re.sub("_(.)", lambda found: found[1].upper(), name)
    for name in fields_dict(CompactionConfig)
}
KEYS = {spelling: name for name, camel in _CAMEL.items() for spelling in (name, camel)}
_FLAGS = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False}


def flag(value: object) -> object:
    """A word for true or false as that value, and anything else as it is."""
    return _FLAGS.get(value.strip().lower(), value) if isinstance(value, str) else value


def structure(value: object) -> CompactionSetting:
    """Raises `InvalidSetting` with the key as written, or with none for the block itself."""
    value = flag(value)
    if isinstance(value, bool):
        return Custom() if value else Disabled()
    if not isinstance(value, dict):
        raise InvalidSetting("", f"must be true, false or a mapping of keys, not {value!r:.40}")
    written: dict[str, str] = {}
    for key, item in value.items():
        if key not in KEYS:
            raise InvalidSetting(key, f"is not a key ({nearest(key, _CAMEL.values())})")
        if written.setdefault(KEYS[key], key) != key:
            raise InvalidSetting(key, f"repeats {written[KEYS[key]]}")
        if item is None and key != "model":
            raise InvalidSetting(key, "has no value")
    given: dict[str, Any] = {
        name: flag(value[key]) if name.endswith("_compact") else value[key]
        for name, key in written.items()
    }
    try:
        return Custom(CompactionConfig(**given))
    except InvalidSetting as error:
        raise InvalidSetting(written[error.key], error.problem) from None


def unstructure(config: CompactionConfig) -> dict[str, Any]:
    """Every key, in camelCase."""
    return {camel: getattr(config, name) for name, camel in _CAMEL.items()}


def changes(config: CompactionConfig) -> dict[str, Any]:
    """Only the keys that it takes to declare `config`."""
    given, usual = unstructure(config), unstructure(CompactionConfig())
    changed = {key for key in given if given[key] != usual[key]}
    # Where one key's default depends on another, both are needed.
    for pair in ({"keepTokens", "keepMessages"}, {"keepTokensMin", "keepTokensMax"}):
        changed |= pair if changed & pair else set()
    return {key: given[key] for key in given if key in changed}
