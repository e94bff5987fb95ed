"""Asking for a value, such as the form of an MCP server, one line for each field."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

from effectagent.coding.cli.output import DIM, YELLOW, line, note, visible
from effectagent.domain import Question, Refuse, Supply

_Read: TypeAlias = Callable[[str], Awaitable[str | None]]
_TRUTHS = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}
_TYPES = {"integer": (int,), "number": (int, float), "array": (list,), "object": (dict,)}
_SKIPPED = object()


class _Declined(Exception):
    pass


async def fill(question: Question, read: _Read) -> Supply | Refuse:
    schema = question.schema or {}
    note(f"{line(question.agent)} asks: {visible(str(question))}", YELLOW)
    note("  /no declines, and may be followed by a reason", DIM)
    fields = schema.get("properties")
    try:
        if not isinstance(fields, Mapping):
            return Supply(await _field("answer", schema, True, read))
        if not fields and not await _field("go on", {"type": "boolean"}, True, read):
            return Refuse()
        required = schema.get("required") or ()
        given = {name: await _field(name, fields[name], name in required, read) for name in fields}
    except _Declined as declined:
        return Refuse(str(declined))
    return Supply({name: value for name, value in given.items() if value is not _SKIPPED})


async def _field(name: str, schema: Any, required: bool, read: _Read) -> Any:
    schema = schema if isinstance(schema, Mapping) else {}
    choices = [
        *schema.get("enum", ()),
        *(x["const"] for x in schema.get("oneOf", ()) if "const" in x),
    ]
    kind = str(schema.get("type", "string"))
    hints = [" | ".join(map(str, choices)) or {"boolean": "y/n", "string": ""}.get(kind, kind)]
    hints += [
        f"default {schema['default']}" if "default" in schema else "optional" * (not required)
    ]
    hint = ", ".join(filter(None, hints))
    if about := schema.get("description"):
        note(f"  {line(str(about), 500)}", DIM)
    while True:
        text = await read(line(f"{schema.get('title', name)}{hint and f' ({hint})'}", 300) + ": ")
        if text is None or text.partition(" ")[0] == "/no":
            raise _Declined((text or "").partition(" ")[2])
        if not text and ("default" in schema or not required):
            return schema.get("default", _SKIPPED)
        if (value := _parsed(text, kind)) is not None and (value in choices or not choices):
            return value


def _parsed(text: str, kind: str) -> Any:
    """None if the text is no value of that kind."""
    if kind == "boolean":
        return _TRUTHS.get(text.lower())
    if kind not in _TYPES:
        return text or None
    if kind == "array" and not text.startswith("["):
        return [item.strip() for item in text.split(",") if item.strip()]
    try:
        value = json.loads(text, parse_constant=lambda _: None)
    except (ValueError, RecursionError):
        return None
    return value if type(value) in _TYPES[kind] else None
