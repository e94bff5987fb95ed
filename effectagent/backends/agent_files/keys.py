"""The keys of front matter: ours, other tools', slips of the finger, and how ours are written."""

import difflib
import functools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from attrs import asdict, fields_dict

from effectagent.domain import AgentSpec, CompactionConfig, Custom, Disabled, Rule
from effectagent.domain.policy import CompactionSetting, InvalidSetting

T = TypeVar("T", bound=str)

_OURS = """name description mode model tools disallowedTools permission permissionMode skills steps
temperature top_p effort contextWindow hidden compaction url headers disable prompt readonly agents
disable-model-invocation"""
_SYNONYMS = {
    "permissions": "permission",
    "reasoningeffort": "effort",
    "maxiters": "steps",
    "maxturns": "steps",
    "maxsteps": "steps",
    "allowedtools": "tools",
    "disabled": "disable",
    "disabledtools": "disallowedTools",
    "deniedtools": "disallowedTools",
    "excludetools": "disallowedTools",
}
# These end an unquoted description, and some would pass for slips.
_THEIRS = """color colour tags category version author license icon emoji priority type target
metadata hooks memory background isolation mcpServers initialPrompt argument-hint handoffs
infer user-invocable user-invokable variant options workspace displayName
capabilities maxTokens top_k toolset toolsets completion composition temperament modes stops heading
uri urls"""
# Other products' keys that limit an agent, and what to do about each.
_UNHONOURED = {
    "hooks": "move them to .claude/settings.json, whose hooks run for every agent",
    "isolation": "the agent works in the workspace itself",
    "sandbox": "pass --sandbox",
    "sandbox_mode": "pass --sandbox",
    "allow": "indent it under permission",
    "ask": "indent it under permission",
    "deny": "indent it under permission",
}
_CAMEL = {
    name: re.sub("_(.)", lambda found: found[1].upper(), name)
    for name in fields_dict(CompactionConfig)
}
COMPACTION = {spelling: name for name, camel in _CAMEL.items() for spelling in (name, camel)}
_UNPRINTABLE = re.compile("[\x7f-\xa0\u2028\u2029\ufeff\ufffe\uffff]")
_FLAGS = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False}


def _fold(key: str) -> str:
    return re.sub(r"[\W_]", "", key[:80].lower())


_BY_FOLD = {_fold(key): key for key in _OURS.split()} | _SYNONYMS
_FOREIGN = set(map(_fold, _THEIRS.split()))
_ADVICE = {_fold(key): advice for key, advice in _UNHONOURED.items()}


def advice(key: str) -> str | None:
    """What to do about a key whose loss would lift a guard. None for any other."""
    return _ADVICE.get(_fold(key))


def ours(key: str) -> str | None:
    """The key that this spells. Case, `-` and `_` make no difference."""
    return _BY_FOLD.get(_fold(key))


@functools.lru_cache(maxsize=1024)
def meant(key: str) -> str | None:
    """The key of ours that this unknown one narrowly misses."""
    folded = _fold(key)
    if folded in _FOREIGN or ours(re.split(r"[_-]|(?=[A-Z])", key)[0]):  # As `description_zh`.
        return None
    return _BY_FOLD.get(near_miss(folded, _BY_FOLD, 0.8) or "")


def near_miss(word: str, known: Iterable[str], cutoff: float) -> str | None:
    """The known word that starts alike, and has the same letters or nearly so."""
    alike = [each for each in known if each[:1] == word[:1]]
    swapped = [each for each in alike if sorted(each) == sorted(word)]
    return next(iter(swapped or difflib.get_close_matches(word, alike, 1, cutoff)), None)


def is_known(key: str) -> bool:
    return bool(ours(key) or _fold(key) in _FOREIGN or meant(key))


def choice(value: object, choices: Sequence[T], what: str, key: str = "") -> T:
    """One of some words, in any letter case. Raises `InvalidSetting`."""
    for word in choices:
        if str(value).strip().lower() == word:
            return word
    raise InvalidSetting(key, f"{value!r:.40} is not {what} ({nearest(str(value), choices)})")


def nearest(word: str, choices: Iterable[str]) -> str:
    """A suggestion to end a message with."""
    by_fold = {_fold(choice): choice for choice in choices}
    if close := difflib.get_close_matches(_fold(word), by_fold, 1, 0.5):
        return f"did you mean {by_fold[close[0]]}?"
    return f"use one of {', '.join(by_fold.values())}"


def flag(value: object) -> object:
    """A word for true or false as that value, and anything else as it is."""
    return _FLAGS.get(value.strip().lower(), value) if isinstance(value, str) else value


def compaction(value: object) -> CompactionSetting:
    """Raises `InvalidSetting` with the key as written, or with none for the block itself."""
    value = flag(value)
    if isinstance(value, bool):
        return Custom() if value else Disabled()
    if not isinstance(value, dict):
        raise InvalidSetting("", f"must be true, false or a mapping of keys, not {value!r:.40}")
    written: dict[str, str] = {}
    for key, item in value.items():
        if key not in COMPACTION:
            raise InvalidSetting(key, f"is not a key ({nearest(key, _CAMEL.values())})")
        if written.setdefault(COMPACTION[key], key) != key:
            raise InvalidSetting(key, f"repeats {written[COMPACTION[key]]}")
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


def to_markdown(spec: AgentSpec) -> str:
    """Write `spec` as the text of an agent file.

    The file loads as `spec` again, apart from blank space round its name, description and prompt.
    """
    compaction: Any = False if isinstance(spec.compaction, Disabled) else None
    if isinstance(spec.compaction, Custom):
        compaction = changes(spec.compaction.config) or True
    keys = {
        "name": spec.name,
        "description": spec.description or None,
        "mode": None if spec.mode == "all" else spec.mode,
        "model": spec.models or None,
        "tools": spec.tools,
        "disallowedTools": spec.disallowed_tools or None,
        "permissions": [rule_data(rule) for rule in spec.permissions] or None,
        "skills": spec.skills,
        "steps": spec.max_steps,
        "temperature": spec.temperature,
        "top_p": spec.top_p,
        "effort": spec.effort,
        "contextWindow": spec.context_window,
        "hidden": spec.hidden or None,
        "compaction": compaction,
        "url": spec.url,
        "headers": dict(spec.headers) or None,
    }
    given = (pair for pair in keys.items() if pair[1] is not None)
    # JSON is YAML, and on one line no text can pass for a fence or a key.
    lines = (f"{key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in given)
    header = _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", "".join(lines))
    return f"---\n{header}---\n{spec.prompt}\n"


def rule_data(rule: Rule) -> dict[str, Any]:
    return asdict(rule, filter=lambda _, value: value is not False)
