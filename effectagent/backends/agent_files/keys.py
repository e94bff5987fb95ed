"""The keys of front matter: ours, other tools', and slips of the finger."""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Iterable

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
    alike = [known for known in _BY_FOLD if known[:1] == folded[:1]]
    swapped = [known for known in alike if sorted(known) == sorted(folded)]
    close = swapped or difflib.get_close_matches(folded, alike, 1, 0.8)
    return _BY_FOLD[close[0]] if close else None


def is_known(key: str) -> bool:
    return bool(ours(key) or _fold(key) in _FOREIGN or meant(key))


def nearest(word: str, choices: Iterable[str]) -> str:
    """A suggestion to end a message with."""
    by_fold = {_fold(choice): choice for choice in choices}
    if close := difflib.get_close_matches(_fold(word), by_fold, 1, 0.5):
        return f"did you mean {by_fold[close[0]]}?"
    return f"use one of {', '.join(by_fold.values())}"
