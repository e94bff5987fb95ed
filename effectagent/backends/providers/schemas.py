"""Bringing a JSON Schema into a form that a provider takes.

One schema that a provider dislikes gets the whole request refused. The forms here ask no more
of a call than the schema did, but for `_ANY_ITEM`, and the tool still checks its own arguments.
"""

import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import count
from typing import Any
from urllib.parse import unquote

from effectagent.backends.providers.wire import Json

MAX_DEPTH = 64
MAX_PARTS = 20_000  # With references written out, which can multiply a small schema.

_UNIONS = ("anyOf", "oneOf", "allOf")
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SHAPES: dict[str, Any] = dict.fromkeys(("description", "title", "format", "$ref"), str)
_SHAPES |= dict.fromkeys(_MAPS, Mapping) | {"additionalProperties": bool | Mapping}
_SHAPES |= dict.fromkeys((*_UNIONS, "prefixItems", "items"), object)  # Mended one by one.
_TYPES = {name: name for name in ("object", "array", "string", "integer", "number", "boolean")}
_TYPES |= {"null": "null", "dict": "object", "list": "array", "str": "string", "int": "integer"}
_TYPES |= {"float": "number", "bool": "boolean"}
# The keywords of the narrow form, with the type that each belongs to.
_NARROW = {"properties": "object", "required": "object", "items": "array", "enum": "string"}
# Gemini takes `"items": {}` for no items. An array among these would need items of its own.
_ANY_ITEM = {"anyOf": [{"type": kind} for kind in ("string", "number", "boolean", "object")]}
# Keywords that would tell a model nothing as words.
_NOISE = re.compile(r"\$.*|x-.*|title|definitions|discriminator|prefixItems").fullmatch


class Unfit(ValueError):
    """The schema has no such form. The message completes "its schema ..."."""


def plain(schema: object) -> Json:
    """The schema as an object with properties, with what no provider takes mended."""
    root = _object(schema)
    return _mended(root, root, 0)  # Mending may have moved what a reference points to.


def narrow(schema: object) -> Json:
    """The schema in the few keywords that every provider knows. The others become words."""
    return _narrowed(_object(schema), schema, (), count(), 0)


def closed(schema: object, *, all_required: bool = False) -> Json:
    """The narrow form with no room for other properties, as constrained decoding needs."""

    def close(node: Json) -> Json:
        if not node.keys() & {"type", "anyOf"}:
            raise Unfit("allows any value")
        if node.get("type") == "object":
            if not node.get("properties"):
                raise Unfit("has an object with no fixed properties")
            node = {"required": [], **node, "additionalProperties": False}
            if all_required and node["properties"].keys() - node["required"]:
                raise Unfit("has an optional property")
        return _each(node, close)

    return close(narrow(schema))


def named(schema: object, *, narrowed: bool = False) -> Json:
    """An output schema in OpenAI's form. Strict mode allows no optional property."""
    with suppress(Unfit):
        return {"name": "answer", "schema": closed(schema, all_required=True), "strict": True}
    return {"name": "answer", "schema": (narrow if narrowed else plain)(schema), "strict": False}


def _object(schema: object) -> Json:
    root = _flattened(_mended(schema, schema, 0), schema, 0)
    if "object" not in _types(root) and "type" in root:
        raise Unfit("does not describe an object")
    rest = {name: root[name] for name in root if name not in ("type", "enum", "const", "not")}
    return {"type": "object", **rest, "properties": root.get("properties", {})}


def _types(node: Json) -> list[Any]:
    kinds = node.get("type", [])
    return list(kinds) if isinstance(kinds, list | tuple) else [kinds]


def _each(node: Json, change: Callable[[Any], Json]) -> Json:
    """The node with each schema right inside it changed."""
    changed = dict(node)
    for name, value in node.items():
        if name in _MAPS:
            changed[name] = {key: change(part) for key, part in value.items()}
        elif name in (*_UNIONS, "prefixItems"):
            changed[name] = [change(part) for part in value]
        elif name == "items" or (name == "additionalProperties" and isinstance(value, Mapping)):
            changed[name] = change(value)
    return changed


def _target(reference: str, root: Any) -> Any:
    head, *steps = reference.split("/")
    try:
        if head != "#":
            raise LookupError
        for step in steps:
            step = unquote(step).replace("~1", "/").replace("~0", "~")
            root = root[int(step)] if isinstance(root, list | tuple) else root[step]
    except (LookupError, TypeError, ValueError):
        raise Unfit(f"refers to {reference!r:.80}, which is not in it") from None
    return root


def _sound(name: str, value: Any) -> bool:
    """Whether a keyword's value has the shape that the keyword takes."""
    if name in (*_UNIONS, "prefixItems", "enum") and not (value and type(value) in (list, tuple)):
        return False
    if name in _SHAPES:
        return value is not None and isinstance(value, _SHAPES[name])
    if name.startswith(("min", "max", "exclusiveM")) and type(value) not in (int, float):
        return False
    try:
        _ = json.dumps(value, allow_nan=False, default=dict)
        if name == "pattern":
            with warnings.catch_warnings(action="ignore"):
                _ = re.compile(value)
    except (TypeError, ValueError, OverflowError, RecursionError, re.error):
        return False
    return value is not None or name in ("default", "const")


def _mended(given: Any, root: Any, depth: int) -> Json:
    if depth > MAX_DEPTH:
        raise Unfit(f"is nested more than {MAX_DEPTH} deep")
    if not isinstance(given, Mapping):  # `true` allows anything, and "string" means its type.
        given = {"type": given} if isinstance(given, str) else {}
    node = {name: value for name, value in given.items() if _sound(str(name), value)}
    if "$ref" in node:
        _ = _target(node["$ref"], root)
    kinds = [_TYPES.get(str(kind).lower()) for kind in _types(node)]
    if kinds and all(kinds):
        node["type"] = kinds[0] if len(set(kinds)) == 1 else list(dict.fromkeys(kinds))
    else:
        node.pop("type", None)
    if isinstance(node.get("items"), list | tuple):  # Older drafts wrote a tuple so.
        node |= {"prefixItems": node.pop("items")}
    if "array" in kinds:
        node.setdefault("items", {})
    names = node.get("required")
    names = [n for n in names if isinstance(n, str)] if isinstance(names, list | tuple) else []
    for name, part in node.get("properties", {}).items():
        if isinstance(part, Mapping) and part.get("required") is True:  # As the third draft did.
            names.append(name)
    if names or isinstance(node.get("required"), list):
        node["required"] = list(dict.fromkeys(names))
    else:
        node.pop("required", None)
    return _each(node, lambda part: _mended(part, root, depth + 1))


def _flattened(node: Json, root: Any, depth: int) -> Json:
    """One object in place of a reference or a union, which may not stand at the top."""
    if depth > MAX_DEPTH // 8:
        raise Unfit("is a union or a reference that does not end")
    node = dict(node)
    if "$ref" in node:
        target = _mended(_target(node.pop("$ref"), root), root, 0)
        return _flattened(_joined(target, node), root, depth + 1)
    for union in _UNIONS:
        parts = [_flattened(part, root, depth + 1) for part in node.pop(union, ())]
        objects = [part for part in parts if "object" in _types(part) or "type" not in part]
        if parts and not objects:
            raise Unfit("does not describe an object")
        for part in objects if union == "allOf" or not objects else [_either(objects)]:
            node = _joined(part, node)
    return node


def _joined(first: Json, second: Json) -> Json:
    """A schema with the properties and the requirements of both."""
    both = first | second
    if "properties" in first and "properties" in second:
        shared = first["properties"].keys() & second["properties"].keys()
        both["properties"] = first["properties"] | second["properties"]
        for name in sorted(shared):
            both["properties"][name] = first["properties"][name] | second["properties"][name]
    if "required" in first and "required" in second:
        both["required"] = list(dict.fromkeys(first["required"] + second["required"]))
    return both


def _either(objects: list[Json]) -> Json:
    """An object that takes what any of these does."""
    choices: dict[str, list[Json]] = {}
    for each in objects:
        for name, part in each.get("properties", {}).items():
            if part not in choices.setdefault(name, []):
                choices[name].append(part)
    properties = {
        name: some[0] if len(some) == 1 else {"anyOf": some} for name, some in choices.items()
    }
    first, *others = (each.get("required", []) for each in objects)
    required = [name for name in first if all(name in other for other in others)]
    return {"properties": properties} | ({"required": required} if required else {})


def _narrowed(
    node: Json, root: Any, open: tuple[str, ...], made: Iterator[int], depth: int
) -> Json:
    """`open` holds the references that are being written out, and `made` counts the parts."""
    if next(made) >= MAX_PARTS or depth > MAX_DEPTH:
        raise Unfit("is too large with its references written out")

    def inner(part: Json, *more: str) -> Json:
        return _narrowed(part, root, (*open, *more), made, depth + 1)

    node = dict(node)
    if reference := node.pop("$ref", None):
        target = _mended(_target(reference, root), root, 0)
        if reference in open:  # It holds itself, so only its type is given from here on.
            target = {name: target[name] for name in ("type", "description") if name in target}
            target = _mended(target, root, 0)
        return inner(_joined(target, node), reference)
    if parts := node.pop("allOf", None):
        for part in parts:
            node = _joined(inner(part), node)
        return inner(node)
    if "const" in node:
        node["enum"] = [node.pop("const")]
    implied = [_NARROW[name] for name in ("properties", "items") if name in node]
    listed = (_TYPES.get(type(value).__name__, "null") for value in node.get("enum", ()))
    kinds = _types(node) or implied or list(dict.fromkeys(listed))
    options = node.pop("anyOf", None) or node.pop("oneOf", None)
    shape = {name: node.pop(name) for name in _NARROW if name in node}
    if values := shape.pop("enum", None):  # Gemini takes only strings there.
        if strings := [value for value in values if isinstance(value, str) and value]:
            shape["enum"] = strings
        if len(strings) < len(values):
            node["enum"] = values
    if node.get("prefixItems"):
        shape["items"] = {"anyOf": [*node["prefixItems"], *filter(None, [shape.get("items")])]}
    told = {k: v for k, v in node.items() if k not in ("type", "description") and not _NOISE(k)}
    if isinstance(told.get("additionalProperties"), bool):
        del told["additionalProperties"]
    words = [node.get("description", "")]
    words += [json.dumps(told, ensure_ascii=False, default=dict)] if told else []
    described = {"description": " ".join(words).lstrip()} if any(words) else {}
    if options:  # Kimi refuses a type beside a union, so it moves into each member.
        shape |= {"type": kinds} if kinds else {}
        return {"anyOf": [inner(_joined(shape, option)) for option in options], **described}
    if len(kinds) > 1:
        return {"anyOf": [inner(shape | {"type": kind}) for kind in kinds], **described}
    shape = {name: value for name, value in shape.items() if _NARROW[name] in kinds}
    if "required" in shape:
        shape["required"] = [n for n in shape["required"] if n in shape.get("properties", {})]
    shape = _each(shape, inner)
    if kinds == ["array"] and not shape.get("items", {}).keys() & {"type", "anyOf"}:
        shape["items"] = _ANY_ITEM | shape.get("items", {})
    return ({"type": kinds[0]} if kinds else {}) | described | shape
