"""Putting a question to the person at the terminal. Only keys pressed after it can answer it."""

import posixpath
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio
import msgspec
from attrs import Factory, frozen

from effectagent.coding.cli import calls, output
from effectagent.coding.cli.display import Display
from effectagent.coding.cli.output import DIM, YELLOW, has_terminal, line, note, stop, visible
from effectagent.coding.settings.trust import add_allowed
from effectagent.domain import Access, Approve, Decision, Question, Refuse, Rule, Ruling, Supply
from effectagent.domain.log import Granted
from effectagent.kernel import Layer, effect, provide, service
from effectagent.layers import approvals
from effectagent.rules import grant_of, is_granted, verdict
from effectagent.services import Approval, Sessions

# These count only alone, so that "yes, but not in src" approves nothing.
_WORDS: dict[str, Ruling] = {"o": "once", "once": "once", "y": "once", "yes": "once"}
_WORDS |= {"a": "always", "always": "always", "n": "no", "no": "no", "": "no"}
_CHOICES = "Allow? [o]nce, [a]lways, [s]ession, [p]roject, [n]o: "
_PREVIEW_LINES = 30
_PROGRAM = re.compile(r"[\w./+-]+(?: -m [\w.]+| (?:run )?[a-z][a-z-]*)?(?= |$)")
_PLACES = ("read", "edit")
_TRUTHS = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}
_TYPES = dict[str, Any](integer=int, number=int | float, array=list, object=dict)
_SKIPPED = object()


def approval(on_ask: str | None, display: Display | None = None, folder: Path = Path()) -> Layer:
    if on_ask == "prompt" and not has_terminal():
        stop("--on-ask prompt needs a terminal: use pause or deny")
    if on_ask == "pause":
        return approvals(lambda _: "pause")
    if on_ask == "deny" or not has_terminal():
        return approvals(_refuse)
    return provide(Approval).using(lambda: Asker(display or Display(), folder))


def _refuse(question: Question) -> Decision:
    if question.schema is None:
        note(f"not approved: {line(str(question))} (--allow may permit it, --on-ask pause waits)")
    else:
        note(f"warning: nobody answered: {line(str(question))} (--on-ask pause waits)")
    return "no"


@frozen
class Asker:
    display: Display
    folder: Path
    _turn: anyio.Lock = Factory(anyio.Lock)  # Subagents may all ask at once.
    _grants: list[Granted] = Factory(list)  # For those whose questions were already waiting.
    _lasting: list[Rule] = Factory(list)  # The project's file is read only at the start.

    @effect
    async def ask(self, question: Question) -> Ruling:
        earlier = len(self._grants)
        async with self._turn:
            if question.schema is not None:
                with self.display.quiet():
                    return await _fill(question, self.display)
            # The project's patterns count as they will after a restart, and so lift no `ask` rule.
            own, *limits = (await service(Sessions).view(question.session)).profile.rules
            rules, grants = [(*self._lasting, *own), *limits], self._grants[earlier:]
            if all(
                is_granted(grants, question.call, each)
                or (self._lasting and verdict(rules, each) == "allow")
                for each in question.accesses
            ):
                return "once"
            diff = await calls.foreseen(question.call)
            with self.display.quiet():
                ruling = await self._approval(question, diff)
            self._grants.extend(filter(None, [grant_of(question, ruling)]))
            if diff and ruling != "no" and not isinstance(ruling, Refuse):
                self.display.previewed.add(question.call)
            return ruling

    async def _approval(self, question: Question, diff: list[str] | None) -> Ruling:
        whole = _preview(question, diff, _PREVIEW_LINES)
        rules = list(dict.fromkeys(map(_rule, question.accesses)))
        rules = rules if all(rules) and all(_covered(question, rules)) else []
        offered = " and ".join(f"`{rule}`" for rule in rules) or "a pattern"
        note(f"  a: for this session, {line(question.always, 200)}", DIM)
        note(f"  s, p: {visible(offered)} for this session or project, or as in: s PATTERN", DIM)
        note("  n REASON: tell it why" + "    d: show it whole" * (not whole), DIM)
        while True:
            text = await self.display.ask(_CHOICES) or ""
            word, _, rest = text.partition(" ")
            word, rest = word.lower().rstrip(",.:"), rest.strip()
            if not rest and word in _WORDS:
                return _WORDS[word]
            if word in ("n", "no"):
                return Refuse(rest)
            if word in ("d", "diff"):
                _preview(question, diff, None)
            elif word not in ("s", "session", "p", "project"):
                note("Answer with one of the letters. To refuse with a reason, start with n.", DIM)
            elif chosen := (_stated(question, rest) if rest else rules):
                ruling = Approve(allow=chosen)
                return self._keep(question, ruling) if word[0] == "p" else ruling
            else:
                note(f"Write a pattern that matches this call after the {word[0]}.", DIM)

    def _keep(self, question: Question, ruling: Approve) -> Approve:
        if granted := grant_of(question, ruling):
            self._lasting.extend(granted.rules)
        try:
            note(f"kept in {add_allowed(self.folder, ruling.allow)}", DIM)
        except OSError as error:
            note(f"warning: it is allowed only for now: {error.filename}: {error.strerror}", YELLOW)
        return ruling


def _preview(question: Question, diff: list[str] | None, limit: int | None) -> bool:
    """Show what is being approved, and give whether that was all of it."""

    def cut(rows: list[str]) -> list[str]:
        more = limit is not None and len(rows) > limit
        return [*rows[:limit], f"… and {len(rows[limit:]):,} more lines"] if more else rows

    note(f"{line(question.agent)} wants to: {visible(str(question))}", YELLOW)
    whole = diff is None or cut(diff) is diff
    for name, text in calls.arguments_of(question.call, beside_diff=diff is not None).items():
        rows = visible(text).split("\n")
        shown = rows if name == "command" else cut(rows)  # A cut could hide what matters most.
        if all(access.target != text for access in question.accesses):
            note(f"  {line(name)}: " + "\n    ".join(shown))
            whole &= shown is rows
    output.note_diff(cut(diff or []))
    return whole


def _rule(access: Access) -> str:
    """One to suggest. Empty if there is none that is safe to offer."""
    tool, target = access.family or access.tool, access.target
    if access.guard == "unparsed" or not target.isprintable():
        return ""
    folder = posixpath.dirname(target)
    if tool in _PLACES and folder.strip("/") and access.guard != "secret":
        return "" if re.search(r"[*?{]", folder) else f"{tool}:{folder}/*"
    if tool not in _PLACES and access.alias and (program := _PROGRAM.match(target)):
        return f"{tool}:{program[0]} *"
    return "" if re.search(r"[*?{]", target) else f"{tool}:{target}" if target else tool


def _stated(question: Question, text: str) -> str | None:
    """The rule that a typed pattern such as `pytest *` means. None if it misses the question."""
    for rule in (text, *(f"{each.family or each.tool}:{text}" for each in question.accesses)):
        named = rule != text or re.match(r"[\w-]+[:(]", text)  # A bare `*` is not every tool.
        if named and any(_covered(question, [rule])):
            return rule
    return None


def _covered(question: Question, rules: list[str]) -> list[bool]:
    try:
        grant = grant_of(question, Approve(allow=rules))
    except ValueError:
        grant = None
    return [bool(grant and is_granted([grant], question.call, each)) for each in question.accesses]


async def _fill(question: Question, display: Display) -> Supply | Refuse:
    """Ask for a value, such as the form of an MCP server, one line for each field."""
    schema, given = question.schema or {}, {}
    note(f"{line(question.agent)} asks: {visible(str(question))}", YELLOW)
    note("  /no declines, and may be followed by a reason", DIM)
    if not isinstance(fields := schema.get("properties"), Mapping):
        value = await _field("answer", schema, True, display)
        return value if isinstance(value, Refuse) else Supply(value)
    if not fields and (go := await _field("go on", {"type": "boolean"}, True, display)) is not True:
        return go or Refuse()
    for name in fields:
        required = name in (schema.get("required") or ())
        given[name] = await _field(name, fields[name], required, display)
        if isinstance(refusal := given[name], Refuse):
            return refusal
    return Supply({name: value for name, value in given.items() if value is not _SKIPPED})


async def _field(name: str, schema: Any, required: bool, display: Display) -> Any:
    schema = schema if isinstance(schema, Mapping) else {}
    constants = [each["const"] for each in schema.get("oneOf", ()) if "const" in each]
    choices, kind = [*schema.get("enum", ()), *constants], str(schema.get("type", "string"))
    what = " | ".join(map(str, choices)) or {"boolean": "y/n", "string": ""}.get(kind, kind)
    usual = f"default {schema['default']}" if "default" in schema else "optional" * (not required)
    hint = ", ".join(filter(None, (what, usual)))
    label = line(f"{schema.get('title', name)}{hint and f' ({hint})'}", 300)
    if about := schema.get("description"):
        note(f"  {line(str(about), 500)}", DIM)
    while True:
        text = await display.ask(f"{label}: ")
        if text is None or text.partition(" ")[0] == "/no":
            return Refuse((text or "").partition(" ")[2])
        if not text and ("default" in schema or not required):
            return schema.get("default", _SKIPPED)
        if (value := _parsed(text, kind)) is not None and (value in choices or not choices):
            return value


def _parsed(text: str, kind: str) -> Any:
    """None if the text is no value of that kind."""
    if kind not in _TYPES:
        return _TRUTHS.get(text.lower()) if kind == "boolean" else text or None
    if kind == "array" and not text.startswith("["):
        return [item.strip() for item in text.split(",") if item.strip()]
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(text, type=_TYPES[kind])
    return None
