"""Tools as a program sees them: their names, their signatures and their values."""

import builtins
import json
from collections.abc import Generator, Iterable, Mapping
from keyword import iskeyword
from typing import Any, get_args, get_origin

from effectagent.domain import ToolResult, ToolSpec
from effectagent.features.function_tools.function import hint_of
from effectagent.features.function_tools.schema import Shape
from effectagent.kernel import Do, Effect
from effectagent.services import Tool, ToolOutput

_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_CLASSES: dict[str, type] = {"string": str, "array": list, "object": dict}
_DEEPEST = 4


def named(specs: Iterable[ToolSpec]) -> dict[str, ToolSpec]:
    """By their names in Python. Sorting lets `a_b` keep its name from `a-b`."""
    found = {}
    for spec in sorted(specs, key=lambda spec: spec.name):
        if not (spec.hosted or spec.nests):
            name = spec.name.replace("-", "_")
            found[name + "_" * (iskeyword(name) or hasattr(builtins, name))] = spec
    return found


def signature(name: str, spec: ToolSpec, tool: Tool | None) -> str:
    return f"{name}({_fields(spec.parameters, 0, ' = ...')}) -> {_type(result_schema(tool))}"


def result_schema(tool: Tool | None) -> Mapping[str, Any]:
    hint = hint_of(tool.function, "return") if tool and tool.function else Any
    if (origin := get_origin(hint)) in (Do, Effect, Generator):
        hint = get_args(hint)[-1 if origin is Generator else 0]
    try:
        return Shape[Any](str if hint is ToolOutput else hint).schema
    except (TypeError, NameError):
        return {}


def outcome(result: ToolResult, schema: Mapping[str, Any], delegates: bool) -> dict[str, Any]:
    """What the call gives or raises. Any value but a `str` was stored as JSON."""
    text = result.text
    if result.is_error:
        kind = PermissionError if text.startswith("Permission denied") else RuntimeError
        return {"exception": kind(f"{result.name}: {text}")}
    kinds = [each for each in schema.get("anyOf", [schema]) if each != {"type": "null"}]
    if text == "(no text)":
        return {"return_value": "" if schema == {"type": "string"} else None}
    if kinds == [{"type": "string"}]:
        return {"return_value": text.rpartition("\n\n[task_id: ")[0] if delegates else text}
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = text
    # The "12" of a `Literal["12"]` or of a `str | dict` only looks like JSON.
    is_text = any(_fits(text, each) for each in kinds) and not any(_fits(value, k) for k in kinds)
    return {"return_value": text if is_text else value}


def _fits(value: object, schema: Mapping[str, Any]) -> bool:
    return value in schema.get("enum", [value]) and isinstance(
        value, _CLASSES.get(str(schema.get("type")), object)
    )


def _fields(schema: Mapping[str, Any], depth: int, optional: str) -> str:
    required = schema.get("required") or ()
    return ", ".join(
        f"{repr(name) if depth else name}: {_type(part, depth)}{optional * (name not in required)}"
        for name, part in (schema.get("properties") or {}).items()
    )


def _type(schema: Any, depth: int = 0) -> str:
    if not isinstance(schema, Mapping) or depth > _DEEPEST:
        return "Any"
    kind, depth = schema.get("type"), depth + 1
    if values := schema.get("enum"):
        return " | ".join(map(repr, values))
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(_type(each, depth) for each in choices)
    if isinstance(kind, list):
        return " | ".join(_type({**schema, "type": each}, depth) for each in kind)
    if kind == "array":
        return f"list[{_type(schema.get('items'), depth)}]"
    if kind == "object":
        return f"{{{_fields(schema, depth, '')}}}" if schema.get("properties") else "dict"
    return _TYPES.get(str(kind), "Any")
