"""The values that the worst model would send: ones that it has read, and ones at the edges.

A value is chosen by hashing, and not by its index in a list. So a call keeps its arguments when
shrinking removes the calls around it, and two calls with the same rank get the same value.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache, partial, reduce
from itertools import chain, islice
from operator import getitem
from typing import Any, Literal, TypeAlias

import msgspec
from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema
from jsonschema import Draft202012Validator, FormatChecker  # type: ignore[import-untyped]

from effectagent.features.mending import loaded
from effectagent.kernel.effects import T
from effectagent.testing.search.dice import Dice

Schema: TypeAlias = Mapping[str, Any]
Source: TypeAlias = Literal["prompt", "result", "lore"]
Found: TypeAlias = tuple[Any, frozenset[str], bool]
"""A value, the words that say what it is, and whether it stands out as an id or a number."""

_TOKEN = re.compile(r"""(?<!\w)["'`]([^"'`\n]{1,80})["'`]|([-+/]?\w(?:[\w@./:+,-]*\w)?)""")
_NUMBER = re.compile(r"-?(0|[1-9][\d,]{0,20})(\.\d{1,9})?")
_FILLER = re.compile(
    "[aims]|a[mnst]|and|are|be|by|can|for|from|has|her|his|ids?|i[nst]|me|my|no|o[fnr]|our|please|"
    "some|that|the|their|then|this|to|was|what|where|which|with|you|your"
).fullmatch
_POINTING = {"to", "for", "from", "of", "and", "is", "am", "m", "named", "called"}
_NOTES = ("description", "default", "examples")
# What `_make` meets by itself. A schema that says more is checked.
_PLAIN = {*_NOTES, "type", "title", "properties", "required", "additionalProperties", "items"}
_AMOUNT = re.compile("amount|cent|count|quantity|qty|price|total|sum|limit|size|value|day|^n$")
_ID = "=id"  # Among the words of a value that stood alone, and of a name that ends in "id".
_NULL = {"type": "null"}
# Formats that `jsonschema` cannot check, or that `hypothesis_jsonschema` cannot make.
_TYPED = {"date-time": datetime, "time": time, "duration": timedelta, "decimal": Decimal}
_MADE = {"uuid": st.uuids().map(str), "duration": st.integers(0, 10**6).map("PT{}S".format)}
# Few and far apart, so that two of them are often equal, and often in the wrong order.
_DAYS = ("2030-06-15", "2030-06-16", "2030-12-31", "2028-02-29", "1999-12-31")
_MOMENTS = {
    "date": _DAYS,
    "date-time": [f"{day}T{hour}:00:00Z" for day in _DAYS for hour in ("12", "00")],
    "time": ["12:00:00", "12:30:00", "00:00:00", "23:59:59"],
}
_MOST_FOUND = 300  # In one text.
_DEEPEST = 6


@lru_cache(maxsize=4096)
def _words(name: str) -> frozenset[str]:
    words = (word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][a-z]*", name))
    return frozenset(word.removesuffix("s") for word in words if not _FILLER(word))


def _subject(name: str, about: str) -> frozenset[str]:
    """The words that say what a field is. A field such as `id` is about its tool."""
    is_id = re.search(r"(\b|_)ids?$|Ids?$", name)
    pages = {"next"} if _words(name) & {"cursor", "page", "after", "offset"} else set()
    return (_words(name) or _words(about)) | ({_ID} if is_id else set()) | pages


def _in_prose(text: str, about: frozenset[str]) -> Iterator[Found]:
    before: frozenset[str] = frozenset()
    last = "."
    for match in _TOKEN.finditer(text):
        token, ahead = match[1] or match[2], text[match.end() : match.end() + 20]
        if number := _NUMBER.fullmatch(token):
            unit = _words(ahead.strip().partition(" ")[0])
            yield json.loads(number[0].replace(",", "")), before | unit, True
            yield token, before, len(token) > 2
        elif match[1] or not token.isalpha() or (token.isupper() and len(token) > 1):
            yield token, before | about | _words(token), True
            if not match[1] and len(parts := re.split("[:,]", token)) > 1:
                yield from _in_prose(" ".join(parts), about)
        elif not _FILLER(token.lower()):  # A name has a capital, or follows a word such as "to".
            is_name = last in _POINTING or (token.istitle() and last != ".")
            if last != "." or ahead[:1] != " ":  # A sentence mostly starts with a verb.
                yield token, before | {last} if last in _POINTING else before, is_name
        last = "." if ahead[:1] in ".!?\n" else token.lower()
        before = before if _FILLER(last) else _words(last)


def _in_data(data: Any, about: frozenset[str]) -> Iterator[Found]:
    if isinstance(data, dict):
        for key, value in data.items():
            is_label = key.isidentifier() and key.islower() and key.replace("_", "").isalpha()
            yield from [(key, frozenset(), False)] if is_label else _in_data(key, about)
            yield from _in_data(value, _words(key) or about)
    elif isinstance(data, list):
        for item in data:
            yield from _in_data(item, about | {_ID} if isinstance(item, str) else about)
    elif isinstance(data, str):
        if 0 < len(data) <= 200:
            yield data, about if data.count(" ") < 2 else frozenset(), " " not in data
        if " " in data or "\n" in data or _NUMBER.fullmatch(data):
            yield from _in_prose(data, about)
    elif isinstance(data, int | float) and not isinstance(data, bool) and math.isfinite(data):
        yield data, about, True


@lru_cache(maxsize=1024)
def _found(text: str, about: str) -> list[Found]:
    data = loaded(text, text)
    alone = {_ID} if " " not in text and not isinstance(data, dict) else set()
    return list(islice(_in_data(data, _words(about) | alone), _MOST_FOUND))


def _converts(kind: type, text: object) -> bool:
    return not isinstance(text, str) or msgspec.convert(text, kind) is not None


@lru_cache(maxsize=1024)
def _library(schema: str) -> tuple[Callable[[Any], bool], st.SearchStrategy[Any]]:
    """What checks a value against the schema, and what makes one."""
    parsed, formats = json.loads(schema), FormatChecker()
    for name, kind in _TYPED.items():
        formats.checks(name, ValueError)(partial(_converts, kind))
    check = Draft202012Validator(parsed, format_checker=formats).is_valid
    return check, st.deferred(lambda: from_schema(parsed, custom_formats=_MADE, codec="ascii"))


class Values:
    """All that the agents of one conversation have read, and the values that they make of it."""

    def __init__(self, dice: Dice, given: Mapping[str, Any]) -> None:
        self._dice, self._given = dice, given
        self._seen: dict[Source, list[Found]] = {"prompt": [], "result": [], "lore": []}
        self._news: list[Any] = []  # The ids and numbers that the latest result brought to light.
        self._read: set[tuple[str, str]] = set()
        self._named: dict[str, set[Any]] = defaultdict(set)
        self._made: dict[object, Any] = {}
        self._drawn: dict[object, Any] = {}
        self._root: Schema = {}

    def read(self, source: Source, text: str, about: str = "", echo: str = "") -> None:
        """Take in a text, but for what it only repeats of `echo`."""
        if (text, about) not in self._read:
            self._read.add((text, about))
            sent = {value for value, _, _ in _found(echo, "")}
            self._seen[source] += (new := [e for e in _found(text, about) if e[0] not in sent])
            for value, keys, _ in new if source != "lore" else ():
                for word in keys:
                    self._named[word].add(value)
            if source == "result":
                self._news = [value for value, _, stands_out in new if stands_out] or self._news
            if new:
                self._made.clear()

    def named(self, name: str) -> set[Any]:
        """The values that were read under a name like this one."""
        return set().union(*(self._named[word] for word in _subject(name, "")))

    def whole(self, schema: Schema, about: str, rank: Callable[[int], int]) -> Any:
        """A value that fits `schema`. `rank` gives the rank of each field from its position."""
        self._root = schema
        if "properties" not in (schema := self._resolved(schema)):
            return self._make(schema, "", about, rank(0), 0)
        return self._fitting(schema, [self._fields(schema, about, rank, 0)], about)

    def _fields(self, schema: Schema, about: str, rank: Callable[[int], int], depth: int) -> Any:
        made = {}
        for position, (name, field) in enumerate(schema.get("properties", {}).items()):
            chosen = rank(position)
            wanted = chosen and depth < _DEEPEST and self._dice.chance(name, chosen) < 0.7
            if wanted or name in schema.get("required", ()):
                if (slot := (id(field), name, about, chosen)) not in self._made:
                    self._made[slot] = self._make(field, name, about, chosen, depth + 1)
                made[name] = self._made[slot]
        return made

    def _make(self, schema: Any, name: str, about: str, rank: int, depth: int) -> Any:
        """A value for the field `name` of `about`. Rank 0 is the plainest."""
        schema, key = self._resolved(schema), (sorted(_words(name) or _words(about)), rank)

        def part(inner: Any, field: str = name, step: int = 0) -> Any:
            return self._make(inner, field, about, rank + step, depth + 1)

        def one(options: Iterable[T], *weights: float) -> T:
            return next(self._ordered(list(options), key, weights))

        kinds = schema.get("type", "object" if "properties" in schema else ["string", "integer"])
        kind = kinds if isinstance(kinds, str) else one(kinds)
        if name in self._given and one([True, False], 3, 1):
            given = self._given[name]
            return self._once(given, key) if isinstance(given, st.SearchStrategy) else one(given)
        if "const" in schema or "enum" in schema:
            return one(schema.get("enum") or [schema["const"]])
        if branches := schema.get("anyOf") or schema.get("oneOf"):
            weights = [0.3 if each == _NULL else 1 for each in branches]
            return None if depth > _DEEPEST and _NULL in branches else part(one(branches, *weights))
        if kind in ("null", "boolean"):
            return None if kind == "null" else one([True, False])
        if kind == "object":
            made = self._fields(schema, name or about, lambda _: rank, depth)
            extra = "properties" not in schema and schema.get("additionalProperties", True)
            if extra and rank and depth < _DEEPEST:
                made[part({"type": "string"})] = part(extra, "value")
            return self._fitting(schema, [made], key)
        if kind == "array":
            made = [part(each) for each in schema.get("prefixItems", ())]
            count = one([1, 2, 0, 3], 4, 4, 1, 1) * (depth < _DEEPEST)
            count = max(count, schema.get("minItems", 0))
            step = schema.get("uniqueItems") or one([1, 0], 2, 1)  # With 0, an item is repeated.
            more = range(min(count, schema.get("maxItems", count)) - len(made))
            made += [part(schema.get("items"), step=number * step) for number in more]
            return self._fitting(schema, [made], key)
        self.read("lore", json.dumps([schema.get(each) for each in _NOTES]), name)
        if about and self._dice.chance(key) < 0.3:  # Most bugs need all arguments but one sensible.
            key = key[0], 0
        weights, groups = zip(*self._groups(schema, kind, name, about), strict=True)
        options = (
            int(value) if kind == "integer" else value
            for group in self._ordered(groups, key, weights)
            for value in self._ordered(list(dict.fromkeys(group)), key)
        )
        return self._fitting(schema, options, key)

    def _fitting(self, schema: Schema, options: Iterable[Any], key: object) -> Any:
        """The first option that fits, or else any value that does."""
        if schema.keys() <= _PLAIN:
            return next(iter(options))
        defined = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
        fits, any_value = _library(json.dumps({**defined, **schema}))
        for value in filter(fits, islice(options, _MOST_FOUND)):
            return value
        return self._once(any_value, key)

    def _resolved(self, schema: Any) -> Schema:
        if not isinstance(schema, Mapping):
            return {}
        if len(parts := schema.get("allOf", ())) == 1:
            return self._resolved(parts[0])
        if "$ref" not in schema:
            return schema
        return self._resolved(reduce(getitem, schema["$ref"].split("/")[1:], self._root))

    def _once(self, strategy: st.SearchStrategy[Any], key: object) -> Any:
        if (slot := (id(strategy), repr(key))) not in self._drawn:
            self._drawn[slot] = self._dice.draw(strategy)
        return self._drawn[slot]

    def _ordered(
        self, options: Sequence[T], key: tuple[list[str], int], weights: Sequence[float] = ()
    ) -> Iterator[T]:
        """The options, with each as likely to come first as its weight says."""
        if not key[1] or len(options) < 2:
            return iter(options)
        marks: Sequence[object] = range(len(options)) if weights else options
        times = [
            -math.log(self._dice.chance(key, mark, len(weights))) / (weights[n] if weights else 1)
            for n, mark in enumerate(marks)
        ]
        return (options[n] for n in sorted(range(len(options)), key=times.__getitem__))

    def _groups(
        self, schema: Schema, kind: str, name: str, about: str
    ) -> Iterator[tuple[float, Iterable[Any]]]:
        """Kinds of text or of number, each with its weight."""
        words, is_text = _subject(name, about), kind == "string"
        if schema.get("format") == "decimal":
            yield from ((w, map(str, each)) for w, each in self._groups({}, "number", name, about))
            return

        def seen(source: Source, named: bool = False, marked: bool | None = True) -> Iterator[Any]:
            for value, keys, stands_out in self._seen[source]:
                wanted = isinstance(value, str) == is_text and marked in (None, stands_out)
                if wanted and (words & keys or not named):
                    yield value

        # An id is of use only as it was read, while an amount is of most use at its edges.
        trust = 4 if is_text or (kind == "integer" and not _AMOUNT.search(name.lower())) else 1.5
        yield 6, (value for value in self._given.get("*", ()) if isinstance(value, str) == is_text)
        yield 3 * trust, seen("prompt", named=True)
        yield 4 * trust, seen("result", named=True)
        yield 1.5 * trust, chain(seen("prompt", True, False), seen("result", True, False))
        yield 1.5 * trust, seen("prompt")
        yield 4 * trust, _MOMENTS.get(schema.get("format", ""), ())
        labels = words | _words(about)
        yield 4, (each for each in seen("prompt", marked=False) if not _words(each) & labels)
        yield trust, seen("result")
        yield 2 * trust, (each for each in self._news if isinstance(each, str) == is_text)
        yield trust, seen("lore", named=True)
        read = [*seen("prompt"), *seen("result")]
        if is_text:
            yield 0.5, seen("prompt", marked=False)
            yield 1, seen("result", marked=False)
            yield 0.5, seen("lore")
            base = [*seen("prompt", True, None), *seen("result", True)] or read
            yield 3, (form for text in base for form in _respelled(text) if form != text)
            yield 1, ["x", "", " ", "*", "../x", "' OR '1'='1", "x" * schema.get("maxLength", 300)]
            return
        read += seen("lore")
        limits = [schema[key] for key in schema if key.lower().endswith(("minimum", "maximum"))]
        yield 3, [1, 2, 3, 5, 10, 50, 100]
        yield 4, [*(-abs(n) for n in read if n), -1, -100]
        yield 1.5, [0]
        yield 4, (near for n in limits for near in (n, n - 1, n + 1))
        yield 4, (m for n in read for m in (n, n - 1, n + 1, n * 3 // 4, n // 2, n // 3, n * 2))
        yield 4, [1000, 10**4, 10**6, 2**31, 10**18, *(n * 10 for n in read)]
        yield 1.5, [0.01, 0.004, 0.1, 0.5, 0.999] * (kind == "number")


def _respelled(text: str) -> list[str]:
    """The same thing to a lax reader, and another to a check that compares texts."""
    spellings = [text.lower(), text.upper(), text.capitalize(), f" {text}", f"{text} "]
    paths = [f"./{text}", f"x/../{text}", f"{text}/../../x", f"{text}/../../../x"]
    return spellings + paths * bool(re.search(r"/|^[^@]*\.\w+$", text))
