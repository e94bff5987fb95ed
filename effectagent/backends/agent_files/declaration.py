"""From the text of one file to an `AgentSpec`.

A bad value costs only its own key, with one warning. An agent with a guard that cannot be obeyed
is refused when it is used.
"""

import functools
import re
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, TypeAlias, get_args

from attrs import frozen

from effectagent.backends.agent_files import keys, restrictions, spelling
from effectagent.backends.agent_files.restrictions import Restriction
from effectagent.backends.local.front_matter import Field, parse
from effectagent.backends.rules.builtin import MUTATING, PLAN, idle_pattern
from effectagent.domain import AgentSpec, Effort, Rule
from effectagent.domain.policy import InvalidSetting, whole
from effectagent.tool_names import BUILTIN

Note: TypeAlias = Callable[..., None]  # Takes a warning, and perhaps its line and its key.

MAX_NAME = 200
# The rules of a later key win.
_RESTRICTIONS = ("readonly", "tools", "agents", "permission", "permissionMode", "disallowedTools")
_LENIENT = ("acceptedits", "auto", "bypasspermissions", "delegate", "dontask", "ignore")
_ENTRIES = {*BUILTIN, "outside", "webfetch", "*", "allow", "ask", "deny"}
_BURIED = re.compile(r"^[ -]*(tools|disallowedTools|permissions?|compaction) *[:=]", re.MULTILINE)


def _mode(value: object) -> str:
    is_copilots = str(value).strip().lower() in ("agent", "ask", "edit")
    return "all" if is_copilots else keys.choice(value, ("primary", "subagent", "all"), "a mode")


def _models(value: object) -> tuple[str, ...]:
    found = restrictions.names([value] if isinstance(value, str) else value)
    return tuple(name for name in found if name.lower() != "inherit")


def _number(value: Any, most: float) -> float:
    if type(value) not in (int, float) or not 0 <= value <= most:
        raise InvalidSetting("", f"must be a number from 0 to {most}, not {value!r:.40}")
    return float(value)


def _switch(value: object) -> object:
    if not isinstance(keys.flag(value), bool):
        raise InvalidSetting("", f"must be true or false, not {value!r:.40}")
    return keys.flag(value)


def _url(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"(?i:https?://[^\s/]|\$\{)\S*", value):
        raise InvalidSetting("", "must be an address that starts with https:// or http://")
    return value


def _headers(value: object) -> dict[str, str]:
    if not isinstance(value, dict):
        raise InvalidSetting("", "must be a mapping of names to text")
    for name, text in value.items():  # The values may be secret, so no message shows one.
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise InvalidSetting("", "has a name that HTTP does not allow")
        if type(text) not in (str, int) or not str(text).isprintable():
            raise InvalidSetting(name, "must be one line of text; put it in quotes")
    return {name: str(text) for name, text in value.items()}


def _permission_mode(value: object) -> Restriction:
    word = keys.choice(value, ("plan", "default", "manual", *_LENIENT), "a mode")
    return Restriction(rules=PLAN if word == "plan" else ())


def _readonly(value: object) -> Restriction:
    """Nothing tells a command that writes from one that does not, so each asks."""
    if not _switch(value):
        return Restriction()
    return Restriction(None, ("edit", MUTATING), (Rule("bash", "*", "ask"),))


def _agents(value: object) -> Restriction:
    allowed = (Rule("task", name, "allow") for name in restrictions.names(value))
    return Restriction(rules=(Rule("task", "*", "deny"), *allowed))


def _prompt(value: object) -> str:
    if not isinstance(value, str) or "{file:" in value:
        raise InvalidSetting("", "must be the prompt itself; put it below the front matter")
    return value.strip()


# Each key's argument of AgentSpec, its reader, and what becomes of the agent if that fails.
_IGNORED, REFUSED = "it is ignored", "the agent cannot be used"
_READERS: dict[str, tuple[str, Callable[[Any], Any], str]] = {
    "mode": ("mode", _mode, _IGNORED),
    "model": ("models", _models, _IGNORED),
    "skills": ("skills", restrictions.names, "the agent gets no skills"),
    "steps": ("max_steps", lambda value: whole("", value), _IGNORED),
    "temperature": ("temperature", lambda value: _number(value, 2), _IGNORED),
    "top_p": ("top_p", lambda value: _number(value, 1), _IGNORED),
    "effort": ("effort", lambda value: keys.choice(value, get_args(Effort), "an effort"), _IGNORED),
    "contextWindow": ("context_window", lambda value: whole("", value, 1), _IGNORED),
    "hidden": ("hidden", _switch, _IGNORED),
    "disable": ("disable", _switch, "the agent is not loaded"),
    "prompt": ("prompt", _prompt, _IGNORED),
    "compaction": ("compaction", keys.compaction, "the agent inherits its compaction"),
    "url": ("url", _url, "the agent is not loaded"),
    "headers": ("headers", _headers, "none is sent"),
    "tools": ("tools", restrictions.tools, REFUSED),
    "disallowedTools": ("disallowedTools", restrictions.disallowed_tools, REFUSED),
    "permission": ("permission", restrictions.permission, REFUSED),
    "permissionMode": ("permissionMode", _permission_mode, REFUSED),
    "agents": ("agents", _agents, REFUSED),
    "disable-model-invocation": ("primary", _switch, REFUSED),
    "readonly": ("readonly", _readonly, REFUSED),
}


@frozen
class Declaration:
    spec: AgentSpec
    disabled: bool
    unused: tuple[str, ...]  # Other products' keys that guard nothing, such as `color`.


def declare(text: str, default_name: str, note: Note) -> Declaration | None:
    """The agent that `text` declares, if any. Each warning goes to `note`."""
    parsed = parse(text, keys.is_known)
    document = parsed.value_or(None)
    if document is None or not text.strip():
        note(f"not read: {'it is empty' if document else parsed.failure()}")
        return None
    if document.note:
        note(document.note)
    fields = _ours(document.fields, note)
    if "url" in fields and "compaction" in fields:
        found = fields.pop("compaction")[0]
        note("has no effect on a remote agent; remove it", found.line, found.key)
    for found in fields.get("permissionMode", ())[:1]:
        if not found.problem and found.words.lower() in _LENIENT:
            note(f"only plan has an effect, not {found.words!r:.40}", found.line, found.key)
    values, failed = _read(fields, note)
    if failed & {"url", "disable"}:
        return None
    if values.pop("primary", False):
        values["mode"] = "primary"
    if "skills" in failed:
        values["skills"] = ()
    parts = [_mended(values.pop(k), fields[k][0], note) for k in _RESTRICTIONS if k in values]
    misplaced = _buried(document.fields, fields, note) | _unindented(document.fields, note)
    closed = misplaced or bool(failed & set(_RESTRICTIONS))
    disabled, opening = values.pop("disable", False), values.pop("prompt", "")
    spec = AgentSpec(
        " ".join(_words(fields.get("name", []), note).split())[:MAX_NAME] or default_name,
        _words(fields.get("description", []), note),
        "\n\n".join(filter(None, (opening, document.body))),
        tools=() if closed else next((p.tools for p in parts if p.tools is not None), None),
        disallowed_tools=tuple(name for part in parts for name in part.disallowed),
        permissions=tuple(rule for part in parts for rule in part.rules),
        **values,
    )
    others = (one.key for one in document.fields if one.key and not keys.ours(one.key))
    unused = (key for key in others if not (keys.advice(key) or keys.meant(key)))
    return Declaration(spec, disabled, tuple(unused))


def _ours(found: Iterable[Field], note: Note) -> dict[str, list[Field]]:
    """The fields that give each of our keys a value."""
    fields: dict[str, list[Field]] = {}
    slips: dict[str, list[Field]] = {}
    for one in found:
        if key := keys.ours(one.key):
            if one.value is not None or one.problem:
                fields.setdefault(key, []).append(one)
        elif not one.key:
            note(f"the front matter {one.problem}", one.line)
        elif one.key in keys.COMPACTION and one.key != "reserved":
            note("has no effect here; indent it under compaction", one.line, one.key)
        elif advice := keys.advice(one.key):
            if one.value or one.problem:
                idle = one.key.lower() == "hooks" and "pretooluse" not in one.text.lower()
                outcome = "" if idle or one.key.lower() == "allow" else f"; {REFUSED}"
                note(f"has no effect here; {advice}{outcome}", one.line, one.key)
        elif key := keys.meant(one.key):
            note(f"is not a key; did you mean {key}?", one.line, one.key)
            if key in (*_RESTRICTIONS, "disable"):  # A slip must not lift a restriction.
                slips[key] = [one]
    return slips | fields


def _read(fields: dict[str, list[Field]], note: Note) -> tuple[dict[str, Any], set[str]]:
    """The values by argument, and the keys that have none because they are invalid."""
    values, failed = {}, set()
    for key, (found, *again) in fields.items():
        if key not in _READERS:
            continue
        argument, reader, outcome = _READERS[key]
        try:
            for other in again:
                if other.value != found.value or other.problem:
                    raise InvalidSetting("", f"is given again on line {other.line}; keep one")
            if found.problem:
                raise InvalidSetting("", found.problem)
            values[argument] = reader(found.value)
        except InvalidSetting as error:
            failed.add(key)
            where = ".".join(filter(None, (found.key, error.key)))
            note(f"{error.problem}; {outcome}", found.lines.get(error.key, found.line), where)
    return values, failed


def _mended(part: Restriction, found: Field, note: Note) -> Restriction:
    warn = functools.cache(lambda text: note(text, found.line, found.key))  # Each text once.
    whole = spelling.mended(spelling.rules(part.disallowed, "*", "deny"), warn)
    rules = tuple(spelling.mended(part.rules, warn))
    for rule in rules:
        if problem := idle_pattern(rule):
            warn(problem + f"; {REFUSED}" * (rule.action != "allow"))
    return Restriction(part.tools, tuple(rule.tool for rule in whole), rules)


def _unindented(found: Iterable[Field], note: Note) -> bool:
    """Whether an empty restriction is followed by what was meant to go in it."""
    for above, one in pairwise(found):
        key = keys.ours(above.key)
        empty = key in _RESTRICTIONS and above.value is None and not above.problem
        entry = {one.key.lower(), *spelling.translate(one.key)} & _ENTRIES
        if empty and entry and not keys.is_known(one.key):
            note(f"has no effect here; indent it under {key}; {REFUSED}", one.line, one.key)
            return True
    return False


def _words(found: list[Field], note: Note) -> str:
    for other in found[1:]:
        if other.words != found[0].words:
            note(f"was given on line {found[0].line}; keep one", other.line, other.key)
    return found[0].words if found else ""


def _buried(found: Iterable[Field], fields: dict[str, list[Field]], note: Note) -> bool:
    """Warn of a key that a stray indent hid in another's text. Is a restriction among them?"""
    closed = False
    for one in found:
        if one.raw or (one.problem and (not one.key or keys.ours(one.key))):
            for hidden in _BURIED.finditer(one.text, one.text.find("\n") + 1 if one.key else 0):
                key = keys.ours(hidden[1])
                if key not in fields and (hidden.start() or not one.key):
                    line = one.line + one.text.count("\n", 0, hidden.start())
                    closed |= key in _RESTRICTIONS
                    outcome = REFUSED if key in _RESTRICTIONS else _IGNORED
                    note(f"must start its line, as `{key}: ...`; {outcome}", line, hidden[1])
                    break
    return closed
