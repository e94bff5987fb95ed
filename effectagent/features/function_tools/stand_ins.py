"""Classes that stand for a hint, and bring its schema and its check with them.

msgspec and pydantic can each hold one, so either library can hand a part to the other.
"""

from __future__ import annotations

import functools
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeAlias, get_args, get_origin

import msgspec

Json: TypeAlias = dict[str, Any]
_PLACES = re.compile(r" - at `\$([^`]*)` - at `\$([^`]*)`\Z")


class StandIn(type):
    """In a schema it is `{"$for": itself}`, until `flattened` writes it out."""

    describe: Callable[[], Json]
    check: Callable[[Any], Any]  # From JSON data to the value. It raises `ValueError`.

    @classmethod
    def of(cls, hint: Any, describe: Callable[[], Json], check: Callable[[Any], Any]) -> StandIn:
        return cls(_name(hint), (), {"describe": functools.cache(describe), "check": check})

    def __instancecheck__(cls, value: object) -> bool:
        return True  # msgspec asks this of what `check` gave.

    def __get_pydantic_core_schema__(cls, *_: object) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_plain_validator_function(cls.check)

    def __get_pydantic_json_schema__(cls, *_: object) -> Json:
        return {"$for": cls}


def by_msgspec(hint: Any, then: Callable[[Any], Any] = lambda value: value) -> StandIn:
    decode = decoder(hint)
    return StandIn.of(
        hint,
        lambda: msgspec.json.schema(hint, schema_hook=lambda kind: {"$for": _custom(kind)}),
        lambda data: then(decode(msgspec.json.encode(data))),
    )


def decoder(hint: Any) -> Callable[[str | bytes], Any]:
    """Read JSON as the hint says. It raises `ValueError`, in words for a model."""
    reader = msgspec.json.Decoder(  # Not strict: models often write "5" for 5.
        hint, strict=False, dec_hook=lambda kind, data: _custom(kind).check(data)
    )

    def decode(text: str | bytes) -> Any:
        try:
            return reader.decode(text)
        except (TypeError, AssertionError, RecursionError, msgspec.MsgspecError) as error:
            raise ValueError(_PLACES.sub(r" - at `$\2\1`", str(error))) from None

    return decode


@functools.lru_cache(maxsize=1024)
def _custom(kind: Any) -> StandIn:
    """pydantic knows many classes that msgspec does not, such as its own models and `Path`."""
    return kind if isinstance(kind, StandIn) else by_pydantic(kind)


def by_pydantic(hint: Any) -> StandIn:
    from pydantic import PydanticUserError, TypeAdapter, ValidationError
    from pydantic_core import SchemaError

    try:
        with warnings.catch_warnings(action="ignore"):  # Of a `Field`'s default, which we read.
            try:  # A model takes no settings from outside, and a tuple around it does.
                adapter = TypeAdapter[Any](tuple[hint])
            except SchemaError:  # Its own engine has no look-around.
                adapter = TypeAdapter[Any](tuple[hint], config={"regex_engine": "python-re"})
            whole = adapter.json_schema()
    except PydanticUserError as error:
        if error.code in ("schema-for-unknown-type", "invalid-for-json-schema"):
            raise TypeError(f"{_name(hint)} is not data that a model can write") from None
        raise TypeError(error.message) from None

    shared = whole.get("$defs", {})

    def check(data: Any) -> Any:
        try:  # As JSON, so that a strict model takes a date as text.
            return adapter.validate_json(msgspec.json.encode([data]))[0]
        except ValidationError as error:
            said = ([".".join(map(str, e["loc"][1:])), e["msg"]] for e in error.errors())
            raise ValueError("; ".join(": ".join(filter(None, each)) for each in said)) from None

    return StandIn.of(hint, lambda: {**whole["prefixItems"][0], "$defs": shared}, check)


def literal(hint: Any) -> StandIn:
    """pydantic reads floats there, but would want an enum's member, which JSON cannot hold."""
    from pydantic import BeforeValidator

    def member(data: Any) -> Any:
        return next((each for each in get_args(hint) if getattr(each, "value", ...) == data), data)

    return by_pydantic(Annotated[hint, BeforeValidator(member)])


def flattened(root: StandIn) -> Json:
    """Inline references, which some providers refuse, and drop titles, which only cost tokens."""
    names: dict[int, str] = {}  # Of the schemas that hold themselves, which cannot be inlined.
    shared: Json = {}

    def walk(node: Any, scope: Json, path: tuple[int, ...]) -> Any:
        if isinstance(node, list):
            return [walk(value, scope, path) for value in node]
        if not isinstance(node, dict):
            return node
        flat: Json = {}
        scope = node.get("$defs", scope)
        name, target = _target(node, scope)
        if id(target) in path:
            if id(target) not in names:
                while name in names.values():
                    name += "_"
                names[id(target)] = name
                shared[name] = walk(target, scope, (id(target),))
            flat = {"$ref": f"#/$defs/{names[id(target)]}"}
        elif target is not None:
            flat = walk(target, scope, (*path, id(target)))
        for key, value in node.items():
            if key in ("properties", "patternProperties"):
                flat[key] = {field: walk(inner, scope, path) for field, inner in value.items()}
            elif key in ("default", "enum", "const", "examples"):
                flat[key] = value
            elif key not in ("title", "discriminator", "$for", "$ref", "$defs"):
                flat[key] = walk(value, scope, path)
        return flat

    result: Json = walk({"$for": root}, {}, ())
    return {**result, "$defs": shared} if shared else result


def _target(node: Json, scope: Json) -> tuple[str, Json | None]:
    if "$for" in node:
        return re.sub(r"\W", "", node["$for"].__name__), node["$for"].describe()
    name = node.get("$ref", "").rpartition("/")[2]
    return name, scope.get(name)


def _top(schema: Json) -> Json:
    """The schema with the references at its top followed."""
    while (target := _target(schema, schema.get("$defs", {}))[1]) is not None:
        schema = {k: v for k, v in schema.items() if k not in ("$for", "$ref")} | target
    return schema


def choice(members: Sequence[Any], adapted: Sequence[Any], tags: dict[Any, Any]) -> StandIn:
    """A union of classes. A model names the one that it means in a field that we add."""
    names, options = list(map(_name, members)), list(map(by_msgspec, adapted))
    tag, schemas = "", list[Json]()

    def describe() -> Json:
        """It also settles the tag. That waits until now, since a member may hold the union."""
        nonlocal tag
        schemas[:] = [_top(option.describe()) for option in options]
        classes = [(m, s) for m, s in zip(members, schemas, strict=True) if "properties" in s]
        if len(classes) > 1 and not _name_themselves([schema for _, schema in classes]):
            tag = "type"
            while any(tag in schema["properties"] for _, schema in classes):
                tag += "_"
            for member, schema in classes:
                tags[_bare(member)] = {tag: _name(member)}
                named = {tag: {"type": "string", "enum": [_name(member)]}}
                required = [tag, *schema.get("required", ())]
                schema |= {"properties": named | schema["properties"], "required": required}
        return {"anyOf": schemas}

    def choose(data: Any) -> Any:
        """The member that is named, or else the one that has a place for most of the fields."""
        is_object, meant = isinstance(data, dict), names
        if tag and is_object and tag in data:
            meant, data = [data[tag]], {k: v for k, v in data.items() if k != tag}
            if meant[0] not in names:
                raise ValueError(f"`{tag}` must be {' or '.join(names)}, not {meant[0]!r:.60}")
        fits, problems = defaultdict[int, list[Any]](list), []
        for name, option, schema in zip(names, options, schemas, strict=True):
            try:
                if name in meant:
                    value, fields = option.check(data), schema.get("properties", ())
                    fit = len(data.keys() & fields) if is_object else type(value) is type(data)
                    fits[fit].append((name, value))
            except ValueError as error:
                problems.append(f"as {name}: {error}")
        if not fits:
            raise ValueError("; ".join(problems))
        alike, (first, *others) = zip(*fits[max(fits)], strict=True)
        if tag and is_object and any(other != first for other in others):
            raise ValueError(f"this could be {' or '.join(alike)}: say which in `{tag}`")
        return first

    return StandIn.of(choice, describe, choose)


def _name_themselves(classes: Sequence[Json]) -> bool:
    """Whether each has a `Literal` field of one name, in which they all differ."""
    for key in classes[0]["properties"]:
        fields = [_top(each | each["properties"].get(key, {})) for each in classes]
        marks = {repr(field.get("enum", [field.get("const")])) for field in fields}
        if len(marks - {"[None]"}) == len(classes):
            return True
    return False


def _bare(hint: Any) -> Any:
    return get_args(hint)[0] if get_origin(hint) is Annotated else hint


def _name(hint: Any) -> str:
    hint = _bare(hint)
    return str(hint) if get_args(hint) else getattr(hint, "__name__", type(hint).__name__)
