"""`tools`, `disallowedTools` and `permission`. What cannot be read raises `InvalidSetting`."""

import re
from collections.abc import Iterator
from typing import Any

from attrs import evolve, frozen

from effectagent.backends.agent_files import spelling
from effectagent.backends.agent_files.keys import choice, flag
from effectagent.backends.agent_files.spelling import meaning, translate, translate_key
from effectagent.backends.rules.builtin import FAMILIES
from effectagent.domain import Rule
from effectagent.domain.permissions import Action
from effectagent.domain.policy import InvalidSetting

_ACTIONS: tuple[Action, ...] = ("allow", "ask", "deny")
_EVERYTHING = ("*", "all", "all tools", "inherit")
_QUOTES = "\"'`“”‘’ "
# A name, perhaps with a scope that has one level of brackets in it, and then a separator.
_ENTRY = re.compile(r"([^(),;，、\n]*+)(?:\(((?:[^()]|\([^()]*+\))*+)\))?[ \"'`”’]*+[,;，、\n]?")
# Our own `bash:git *`, which runs to the next comma that is not in braces.
_OUR_RULE = re.compile(r"((?:[\w*-]*+[ ])*+)([\w*-]++):(?=\S)((?:\{[^{}]*+\}|[^,\n])*+)[,\n]?")
_NEGATION = re.compile(r"(?:^|\s)(?:except|excluding|but|not|no|without)\s", re.IGNORECASE)


@frozen
class Restriction:
    """What one key does to an agent."""

    tools: tuple[str, ...] | None = None
    disallowed: tuple[str, ...] = ()
    rules: tuple[Rule, ...] = ()


def _entries(value: object, action: Action) -> list[Rule]:
    """The rules as they are written in `Read, Bash(git:*)`, or in a list of the like."""
    items: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        raise InvalidSetting("", "must be a list of names, as [read, grep]")
    text = ", ".join(items)  # YAML cuts `[Agent(a, b)]` at the comma, and this mends it.
    by_space = isinstance(value, str) and "," not in re.sub(r"\([^()]*\)", "", text)
    found, at = [], 0
    while at < len(text):
        if ours := _OUR_RULE.match(text, at):
            if ours[1].strip() and not by_space:
                raise InvalidSetting("", f"cannot be read from {ours[0].strip()!r:.60}")
            found += [Rule(word, "*", action) for word in ours[1].split()]
            found.append(Rule(ours[2], ours[3].strip(), action))
            at = ours.end()
            continue
        entry = _ENTRY.match(text, at)
        if entry is None or entry.end() == at or _NEGATION.search(entry[1]):
            raise InvalidSetting("", f"cannot be read from {text[at : at + 40].strip()!r}")
        at = entry.end()
        words = [word.strip(_QUOTES) for word in (entry[1].split() if by_space else [entry[1]])]
        found += [Rule(word, "*", action) for word in words if word]
        if entry[2] is not None:
            if not re.fullmatch(r"[\w*]", entry[1][-1:]) or not entry[2].strip():
                raise InvalidSetting("", f"{entry[0].strip()!r:.60} is not as in Bash(git *)")
            found[-1] = Rule(found[-1].tool, entry[2].strip(), action, glob=True)
    return found


def names(value: object) -> tuple[str, ...]:
    """A list of names, or text with commas between them."""
    items = value.split(",") if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise InvalidSetting("", "must be a name or a list of names")
    return tuple(filter(None, (item.strip(_QUOTES + "\n") for item in items)))


def tools(value: object) -> Restriction:
    value = flag(value)
    if isinstance(value, bool):
        return Restriction(None if value else ())
    if isinstance(value, dict):
        return _switches(value)
    if isinstance(value, str) and value.strip().lower() in _EVERYTHING:
        return Restriction()
    entries = [entry for entry in _entries(value, "allow") if entry.tool.lower() != "none"]
    if any(entry.tool.lower() in _EVERYTHING and entry.pattern == "*" for entry in entries):
        return Restriction()
    granted = [(translate(e.tool, granting=e.pattern == "*"), e.pattern) for e in entries]
    whole = dict.fromkeys(t for found, pattern in granted if pattern == "*" for t in found)
    offered = dict.fromkeys(tool for found, _ in granted for tool in found)
    partial = [tool for tool in offered if tool not in whole]
    rules = [Rule(tool, "*", "deny") for tool in partial]
    rules += [rule for entry in entries if entry.pattern != "*" for rule in meaning(entry)]
    # A rule for `edit` covers `write`, which may have been given whole.
    rules += [Rule(tool, "*", "allow") for tool in whole if FAMILIES.get(tool) in partial]
    return Restriction(tuple(offered), (), tuple(rules) if partial else ())


def _switches(switches: dict[str, Any]) -> Restriction:
    """opencode's map, where a tool is on unless it, or `*`, is switched off."""
    state: dict[str, bool] = {}
    # A tool's own name has the last word: `patch: false` does not undo `edit: true`.
    for name in sorted(switches, key=lambda name: translate(name) == (name.lower(),)):
        on = flag(switches[name])
        if not isinstance(on, bool):
            raise InvalidSetting(name, "must be true or false; put other rules under permission")
        if re.search(r"[(:]", name):
            raise InvalidSetting(name, "is not a tool; put a rule with a pattern under permission")
        state |= dict.fromkeys(translate_key(name), on)
    listed = None if state.pop("*", True) else tuple(name for name in state if state[name])
    return Restriction(listed, tuple(name for name in state if name and not state[name]))


def disallowed_tools(value: object) -> Restriction:
    entries = _entries(value, "deny")
    whole = (tool for entry in entries if entry.pattern == "*" for tool in translate(entry.tool))
    rules = (rule for entry in entries if entry.pattern != "*" for rule in meaning(entry))
    return Restriction(None, tuple(dict.fromkeys(whole)), tuple(rules))


def forbidden(value: object) -> Iterator[Rule]:
    """`disallowed_tools` as rules alone."""
    part = disallowed_tools(value)
    return spelling.mended([*spelling.rules(part.disallowed, "*", "deny"), *part.rules], str)


def permission(value: object) -> Restriction:
    return Restriction(rules=tuple(_permission(value)))


def _permission(value: object) -> Iterator[Rule]:
    if isinstance(value, list):
        for item in value:
            yield from _listed(item)
    elif not isinstance(value, dict):
        yield Rule("*", "*", _action("", value))
    elif value.keys() <= set(_ACTIONS):  # Claude Code's lists, where the strictest wins.
        for action in _ACTIONS:
            for entry in _entries([] if value.get(action) is None else value[action], action):
                yield from meaning(entry)
    else:
        for name, setting in value.items():
            if not re.fullmatch(r"[^\s():,]+", name):
                yield from _keyed(name, setting)
                continue
            patterns = setting if isinstance(setting, dict) else {"*": setting}
            for pattern, written in patterns.items():
                yield from spelling.rules(translate_key(name), pattern, _action(name, written))


def _keyed(key: str, setting: object) -> tuple[Rule, ...]:
    """A whole rule as the key, as in `"Bash(rm:*)": deny`."""
    try:
        written = Rule.parse(key, "deny")
    except ValueError:
        raise InvalidSetting(key, 'is not a tool; write bash: {"git *": allow}') from None
    return meaning(evolve(written, action=_action(key, setting)))


def _listed(item: object) -> tuple[Rule, ...]:
    match item:
        case {"action": str(name), "effect": action, **rest} if name:
            pattern = rest.pop("resource", "*")
            if isinstance(pattern, str) and not rest:
                return spelling.rules(translate_key(name), pattern, _action("", action))
        case {"tool": str(name), "action": action, **rest} if name:
            pattern, glob = rest.pop("pattern", "*"), rest.pop("glob", False) is True
            if isinstance(pattern, str) and not rest:
                return (Rule(name, pattern, _action("", action), glob),)
    raise InvalidSetting("", "must be as {edit: deny}, or a list of {tool, pattern, action}")


def _action(key: str, written: object) -> Action:
    value = flag(written)
    if isinstance(value, bool):
        return "allow" if value else "deny"
    return choice(value, _ACTIONS, "an action", key)
