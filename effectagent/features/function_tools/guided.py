"""Mending a model's JSON as its schema says: an answer that still grows, and decimals."""

import json
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

_EMPTY = {"string": "", "integer": 0, "number": 0, "boolean": False, "array": [], "null": None}


def filled(data: Any, schema: dict[str, Any]) -> Any:
    """Unfinished data, with an empty value for each field that it must have and has not yet."""

    def fill(part: Any, options: list[Any]) -> Any:
        only = options[0] if len(options) == 1 else {}
        if part is ...:
            part = _EMPTY.get(only.get("type", "null"), {})
        needed = dict.fromkeys(only.get("required", ()), ...)
        return needed | part if isinstance(part, dict) else part

    return _guided(data, schema, fill)


def with_sound_decimals(text: str, schema: dict[str, Any]) -> str:
    """pydantic reads a number through a float, which loses digits, and msgspec takes "NaN"."""

    def sound(part: Any, options: list[Any]) -> Any:
        kinds = {str(each.get("format", each.get("type"))) for each in options} - {"null"}
        if kinds == {"decimal"} and isinstance(part, str | Decimal):
            if "n" in str(part).lower():  # As each spelling of NaN and of infinity has.
                raise ValueError(f"Expected a finite number, got {part!r:.60}")
            return str(part)
        if not isinstance(part, Decimal):
            return part
        loses = Decimal(repr(float(part))) != part
        return str(part) if loses and kinds & {"number", "decimal"} else float(part)

    with suppress(ArithmeticError):  # No `Decimal` holds it either.
        return json.dumps(_guided(json.loads(text, parse_float=Decimal), schema, sound))
    return text


def has_more(text: str, schema: Any) -> bool:
    """Whether the text holds what its value leaves out: words around the JSON, or other keys."""

    def known(part: Any, options: list[Any]) -> Any:
        kinds = [each for each in options if each.get("type") == "object"]
        closed = [k for k in kinds if "properties" in k and not k.get("additionalProperties")]
        unfit = [kind for kind in closed if not _may_be(part, kind)]
        if isinstance(part, dict | list) and kinds and unfit == kinds:
            raise ValueError
        return part

    with suppress(ValueError, RecursionError):
        _guided(json.loads(text.strip().removeprefix("```json").strip("`")), schema, known)
        return False
    return True


def _guided(data: Any, whole: dict[str, Any], change: Callable[[Any, list[Any]], Any]) -> Any:
    """Apply `change` to the data and then to each part, with the schemas that it may follow."""

    def opened(node: Any) -> list[Any]:
        if not isinstance(node, dict):
            return []
        node = whole.get("$defs", {}).get(node.get("$ref", "").rpartition("/")[2], node)
        members = node.get("anyOf") or node.get("oneOf") or ()
        return [option for each in members for option in opened(each)] or [node]

    def walk(data: Any, nodes: list[Any]) -> Any:
        options = list({id(each): each for node in nodes for each in opened(node)}.values())
        options = [each for each in options if _may_be(data, each)] or options
        if isinstance(data := change(data, options), dict):
            return {k: walk(part, [_part(o, k) for o in options]) for k, part in data.items()}
        if isinstance(data, list):
            return [walk(part, [_part(o, n) for o in options]) for n, part in enumerate(data)]
        return data

    return walk(data, [whole])


def _may_be(data: Any, schema: dict[str, Any]) -> bool:
    if not isinstance(data, dict):
        return isinstance(data, list) and schema.get("type") == "array"
    fields = schema.get("properties", {})
    return all(
        key in fields and value in fields[key].get("enum", [fields[key].get("const", value)])
        for key, value in data.items()
    )


def _part(schema: dict[str, Any], key: str | int) -> Any:
    if isinstance(key, str):
        return schema.get("properties", {}).get(key, schema.get("additionalProperties"))
    return first[key] if key < len(first := schema.get("prefixItems", ())) else schema.get("items")
