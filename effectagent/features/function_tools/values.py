"""Values as JSON, for a model to read or for the log to keep."""

import dataclasses
import json
import marshal
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, MappingView
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import attrs
import msgspec

from effectagent.domain import Image, ToolError

_NOT_FINITE = re.compile('NaN"|Infinity"').findall
_exact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_LISTS: tuple[Any, ...] = (MappingView, deque, range)


def shown(value: Any) -> Any:
    if hasattr(value, "keys") and hasattr(value, "__getitem__"):  # Such as a database row.
        return dict(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers.
        return value.tolist()
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value.real  # That of a subclass is a plain number.
    return list(value) if isinstance(value, _LISTS) else str(value)


def to_json(value: object, hook: Callable[[Any], Any] = shown, **options: Any) -> str:
    """Non-ASCII text stays as it is, since escapes cost tokens."""
    if "null" in (text := msgspec.json.encode(value, enc_hook=hook, **options).decode()):
        with suppress(TypeError):  # msgspec writes NaN and infinity as null, but takes more keys.
            exact = _exact(msgspec.to_builtins(value, enc_hook=hook, str_keys=True, **options))
            return text if quoted(exact) == exact else exact
    return text


def quoted(text: str) -> str:
    """JSON has no NaN or infinity, so they become text, which a `float` reads."""
    may_have = "NaN" in text or "Infinity" in text
    return _exact(json.loads(text, parse_constant=str)) if may_have else text


def for_model(value: object) -> tuple[str, tuple[Image, ...]]:
    """A result as JSON, and the pictures that were in it."""
    with suppress(ValueError):
        marshal.dumps(value)  # type: ignore[arg-type]  # The quickest test for built-in data.
        return to_json(value), ()
    images: list[Image] = []

    def taken(part: Any) -> Any:
        if isinstance(part, Image):
            images.append(part)
            return f"[picture {len(images)}]"
        if isinstance(part, Iterator):
            raise ToolError("The tool returned an iterator, where a list is needed.")
        if own := getattr(type(part), "__pydantic_serializer__", None):  # A dataclass has one too.
            dump: Any = getattr(part, "model_dump", None) or partial(own.to_python, part)
            return dump(mode="json", fallback=lambda inner: json.loads(written(inner)))
        if attrs.has(type(part)):
            return {key: inner for key, inner in _as_dict(part).items() if key[0] != "_"}
        return part

    def written(part: Any) -> str:
        data = rebuilt(part, taken)
        try:
            return to_json(data)
        except UnicodeEncodeError:  # A file's name may hold bytes that are no text.
            return _exact(msgspec.to_builtins(data, enc_hook=shown, str_keys=True))

    return written(value), tuple(images)


def for_log(value: Any, tags: dict[Any, Any], private: bool, read: Callable[[str], Any]) -> str:
    """The JSON that `read` gives the value back from. `tags` name the classes of its unions."""

    def tagged(part: Any) -> Any:
        if (tag := tags.get(type(part))) is None:
            return part
        return tag | (_stored(part) if hasattr(part, "model_dump") else _as_dict(part))

    text = to_json(rebuilt(value, tagged) if tags or private else value, _stored)
    if (valid := quoted(text)) != text:
        back = to_json(read(valid), _stored)
        if len(_NOT_FINITE(back)) > len(_NOT_FINITE(text)):
            raise TypeError("NaN and infinity can be stored only where the type is `float`")
    return valid


def _stored(value: Any) -> Any:
    from pydantic_core import PydanticSerializationError, to_jsonable_python

    if isinstance(value, (Mapping, *_LISTS)):
        return shown(value)
    try:
        return to_jsonable_python(value, by_alias=False, round_trip=True)
    except PydanticSerializationError:
        raise TypeError(f"{type(value).__name__} has no JSON form") from None


def check_whole(value: Any, back: Any) -> None:
    """Refuse a value that came back from the log without some fields, such as a subclass's."""
    if back != value:
        before, after = _classes_in(value), _classes_in(back)
        for (kind, fields), (base, kept) in product(before - after, after - before):
            if issubclass(kind, base) and (lost := ", ".join(sorted(fields - kept))):
                name = kind.__name__ + f" as {base.__name__}" * (kind is not base)
                raise TypeError(f"{name} would lose its {lost}")


def _classes_in(value: Any) -> Counter[tuple[type, frozenset[str]]]:
    found = Counter[tuple[type, frozenset[str]]]()

    def counted(part: Any) -> Any:
        is_model = hasattr(part, "model_extra")
        fields = vars(part) | (part.model_extra or {}) if is_model else _as_dict(part)
        if fields is not part:
            found[type(part), frozenset(fields)] += 1
        if is_model:  # A field that was not written, or not read, comes back unset.
            found[type(part), frozenset(part.model_fields_set)] += 1
            for name, field in type(part).model_fields.items():  # They are stored by their names.
                if (alias := field.validation_alias) != name and alias in list(vars(part)):
                    raise TypeError(f"the alias of {name} is {alias!r}, which names another field")
        return fields

    rebuilt(value, counted)
    return found


def rebuilt(value: Any, change: Callable[[Any], Any]) -> Any:
    """A value's data, after what `change` does to it and to each part.

    It has every field. msgspec would leave out one whose value is only the class's default.
    """
    if isinstance(value := change(value), str | int | float):
        return value
    if isinstance(value := _as_dict(value), Mapping):
        return {key: rebuilt(part, change) for key, part in value.items()}
    is_list = isinstance(value, (list, tuple, set, frozenset, *_LISTS))
    return [rebuilt(part, change) for part in value] if is_list else value


def _as_dict(value: Any) -> Any:
    kind, tag = type(value), {}
    if dataclasses.is_dataclass(kind):
        keys = names = [field.name for field in dataclasses.fields(kind)]
    elif hasattr(kind, "__attrs_attrs__"):
        keys = names = list(attrs.fields_dict(kind))
    elif isinstance(value, msgspec.Struct) and not (config := kind.__struct_config__).array_like:
        keys, names = kind.__struct_encode_fields__, kind.__struct_fields__
        tag = {config.tag_field: config.tag} if config.tag_field else {}
    else:
        return value
    parts = zip(keys, (getattr(value, name, msgspec.UNSET) for name in names), strict=True)
    return tag | {key: part for key, part in parts if part is not msgspec.UNSET}
