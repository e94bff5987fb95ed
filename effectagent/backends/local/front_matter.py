"""Markdown with YAML front matter, as people really write it.

Strict YAML is tried first. Failing that each field is read alone, so that a fault spoils only its
own field, and a description, which is seldom quoted as it should be, is taken as it stands.
"""

import re
import textwrap
from collections.abc import Callable, Container, Mapping
from typing import Any

from attrs import define, evolve, field, frozen
from returns.result import Failure, Result, Success
from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.nodes import MappingNode, ScalarNode

from effectagent.backends.local.text import Place, Warn, read_text
from effectagent.domain.messages import clean

MAX_DEPTH = 32
MAX_VALUES = 10_000

_FENCE = r"(?:-{3,}|[-–—]?[–—][-–—]?)[^\S\n]*$"  # Word processors turn hyphens into dashes.
_OPENING = re.compile(rf"^([^\S\n]*){_FENCE}", re.MULTILINE)
# Editors put a comment above the front matter, or a code fence round the whole file.
_PREAMBLE = re.compile(r"(?>[\s\u200b]+|<!--.*?-->)*+(?:(`{3,})[\w-]*\s+)?", re.DOTALL)
_KEY = re.compile(r"""["']?([A-Za-z_][\w-]*)["']?[^\S\n]*[:：][^\S\n]*""")
_ODD_INDENT = re.compile(r"^[\t\xa0\u3000][^\S\n]*|(?<=:)\xa0", re.MULTILINE)
_CURLY = re.compile(r"[“„]([^“”]*)[”“]|‘([^‘]*)’")
_PLAIN = str.maketrans("“”„‘’\t", '"""\'\' ')
_BARE_STAR = re.compile(r"((?:^|[-\[{,]) {0,40})\*(?= ?(?:[:,\]]|$))", re.MULTILINE)
# A line that YAML is sure to read as its own text. Most are, and the parser is slow.
_SIMPLE = re.compile(
    r"\n*([A-Za-z][\w-]{0,63}): +(?!(?i:true|false|null) *\n)([A-Za-z][^\n]*)\n(?=[A-Za-z]|\n*\Z)"
)
_TAG = "tag:yaml.org,2002:"


@frozen
class Field:
    key: str
    line: int
    value: Any
    text: str  # The value as it was written.
    problem: str = ""  # Why there is no value.
    lines: Mapping[str, int] = field(factory=dict)  # Of the keys in the value.
    raw: bool = False  # It was not YAML, so the value is its text.

    @property
    def words(self) -> str:
        """The value where only text makes sense: `007` and `[draft]` stay as written."""
        if self.value is None and not self.problem:
            return ""
        return (self.value if isinstance(self.value, str) else self.text).strip()


@frozen
class Document:
    fields: tuple[Field, ...]
    body: str
    note: str = ""  # What was odd about the fences.

    @property
    def words(self) -> dict[str, str]:
        """The first value of each key as one line, by the key in lower case."""
        return {f.key.lower(): clean(" ".join(f.words.split())) for f in reversed(self.fields)}

    @property
    def summary(self) -> str:
        return self.words.get("description") or self.body.partition("\n")[0].lstrip("# ")


class _Unbounded(Exception):
    """The file is refused whole."""


def parse(text: str, is_key: Callable[[str], bool]) -> Result[Document, str]:
    """Split and read a file. `is_key` says which keys can end an unquoted description."""
    start = _PREAMBLE.match(text)
    assert start is not None  # It matches the empty text.
    all_body = Success(Document((), _trimmed(text)))
    if not (opening := _OPENING.search(text, text.rfind("\n", 0, start.end()) + 1)):
        return all_body
    above = text[start.end() : opening.start()]
    begin, kept, note = opening.end(), "", ""
    if _starts_field(above, is_key):
        begin, note = start.end(), "the front matter lacks its opening --- line"
    elif above.strip():
        if above.count("\n") > 5 or "```" in above or not _starts_field(text[begin:], is_key):
            return all_body
        kept, note = above, "there is text above the front matter; move it below"
    fence = _FENCE if opening[0].strip() != "---" else r"-{3,}[^\S\n]*$"
    closing = re.compile(rf"^(?:{opening[1]})?{fence}", re.MULTILINE).search(text, begin)
    if closing is None:  # With text above, that was a heading and a rule.
        unclosed = Failure("the front matter never ends; close it with a --- line")
        return all_body if kept else unclosed
    header = text[begin : closing.start()]
    header = _ODD_INDENT.sub(lambda odd: " " * len(odd[0].expandtabs(4)), header)
    header = textwrap.dedent(header) if opening[1] else header
    body = (kept + text[closing.end() :]).rstrip()
    if start[1]:  # The code fence closes after the front matter, or at the very end.
        body, closed = re.subn(r"\A\s*`{3,}$", "", body, flags=re.MULTILINE)
        body = body if closed else body.removesuffix(start[1])
    try:
        fields = _fields(header, text.count("\n", 0, begin) + 1, is_key)
    except _Unbounded as error:
        return Failure(f"the YAML {error}")
    return Success(Document(tuple(fields), _trimmed(body), note))


def read_document(place: Place, warn: Warn, keys: Container[str]) -> Document | None:
    """A file whose keys are `keys`, in lower case. None after a warning."""
    if (text := read_text(path := place[0], warn, within=place[1])) is None:
        return None
    parsed = parse(text, lambda key: key.lower() in keys)
    return parsed.alt(lambda problem: warn(path, f"not read: {problem}")).value_or(None)


def _trimmed(body: str) -> str:
    """Without blank lines at either end. The first line keeps its indent."""
    return body[body.rfind("\n", 0, len(body) - len(body.lstrip())) + 1 :].rstrip()


def _starts_field(text: str, is_key: Callable[[str], bool]) -> bool:
    found = _KEY.match(text.lstrip())
    return found is not None and found[1][0].islower() and is_key(found[1])  # `Name:` is prose.


def _fields(header: str, line: int, is_key: Callable[[str], bool]) -> list[Field]:
    reader = _Reader()
    strict = reader.fields(header, line).value_or(None)
    if strict is not None:
        # A dialogue in a description can be valid YAML but for its repeated speakers.
        others = [found.key for found in strict if not is_key(found.key)]
        spoilt = any(found.problem and found.key == "description" for found in strict)
        glued = any(_starts_field(key.lower(), is_key) for key in others)  # `tools:{bash: no}`
        if len(others) == len(set(others)) and not spoilt and not glued:
            return strict
    return [reader.alone(*piece) for piece in _pieces(header, line, is_key)]


def _pieces(header: str, line: int, is_key: Callable[[str], bool]) -> list[tuple[str, int, str]]:
    """Each key with its line and its text. Text before the first key has the key ``."""
    pieces, seen = [("", line, list[str]())], set()
    for number, text in enumerate(header.split("\n"), line):
        key, _, lines = pieces[-1]
        if (found := _KEY.match(text)) and key.lower() == "description":
            # In prose, `Tools:` starts a sentence, unless the file's keys have capitals too.
            name = found[1]
            if name in seen or not is_key(name) or (name[0].isupper() and key[0].islower()):
                found = None
        if found:
            pieces.append((found[1], number, [text[found.end() :]]))
            seen.add(found[1])
        elif key or text.strip()[:1] not in ("", "#"):
            lines.append(text)
    return [(key, start, "\n".join(lines)) for key, start, lines in pieces if lines]


class _Composer(Composer):
    """Stops at the limits while reading, not after."""

    spend: Callable[[int, int], None]
    level = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.level += 1
        self.spend(self.level, 0)
        node = super().compose_node(parent, index)
        self.level -= 1
        return node


@define
class _Reader:
    """Reads the YAML of one file, within one budget."""

    spent: float = 0

    def spend(self, depth: int, characters: int) -> None:
        # A value is met as it is composed and as it is built, and again if strict YAML fails.
        self.spent += 0.5 + characters / 500
        if depth > MAX_DEPTH:
            raise _Unbounded(f"nests more than {MAX_DEPTH} deep, or has an alias inside itself")
        if self.spent > MAX_VALUES:
            raise _Unbounded(f"has over {MAX_VALUES:,} values once its aliases are expanded")

    def alone(self, key: str, line: int, text: str) -> Field:
        if not key:
            return Field(key, line, None, text, "is not a list of `key: value` lines")
        prose = key.lower() == "description"
        if not prose or ": " not in text or text.lstrip()[:1] in "\"'|>":
            mended = _BARE_STAR.sub(r'\1"*"', text.translate(_PLAIN))
            for attempt in dict.fromkeys((text, text if prose else mended)):
                read = self.fields(f"{key}: {attempt}\n", line)
                match read.value_or(None):
                    case [Field() as only] if not (prose and only.problem):
                        return evolve(only, text=text)
            if not prose:
                problem = read.swap().value_or("more than one key")
                return Field(key, line, None, text, f"is not valid YAML: {problem}")
        return Field(key, line, _unquoted(text.replace("\\n", "\n").strip()), text, raw=True)

    def fields(self, text: str, line: int) -> Result[list[Field], str]:
        found, at = [], 0
        while (simple := _SIMPLE.match(text, at)) and _is_plain(value := simple[2].rstrip(" ")):
            self.spend(1, 0)
            line += simple[0].count("\n")
            found.append(Field(simple[1], line - 1, value, value))
            at = simple.end()
        if not text[at:].strip("\n"):
            return Success(found)
        return self.parsed(text[at:], line).map(lambda rest: found + rest)

    def parsed(self, text: str, line: int) -> Result[list[Field], str]:
        self.spend(0, 2000)  # Setting up costs as much as several values.
        yaml = YAML(typ="safe", pure=True)
        yaml.Composer = _Composer
        yaml.composer.spend, yaml.composer.warn_double_anchors = self.spend, False
        try:
            root = yaml.compose(text)
        except _Unbounded:
            raise
        except Exception as error:  # Not only YAMLError: a bad escape gives an OverflowError.
            return Failure(str(getattr(error, "problem", None) or "an unreadable character"))
        if not isinstance(root, MappingNode):
            return Success([]) if root is None else Failure("no keys")
        found = []
        for key, node in root.value:
            written = text[node.start_mark.index : node.end_mark.index]
            try:
                value, problem = self.value(yaml, node, 1), ""
            except (ValueError, LookupError) as error:
                value, problem = None, f"is not valid YAML: {error!s:.80}"
            inner = node.value if isinstance(node, MappingNode) else ()
            at, lines = key.start_mark.line, {_name(k): line + k.start_mark.line for k, _ in inner}
            found.append(Field(_name(key), line + at, value, written, problem, lines))
        return Success(found)

    def value(self, yaml: YAML, node: Any, depth: int) -> Any:
        """Plain data. Keys are text, and so are dates."""
        scalar = isinstance(node, ScalarNode)
        self.spend(depth, len(node.value) if scalar else 0)
        kind = str(node.tag).removeprefix(_TAG)
        if scalar and kind in ("null", "bool", "int", "float") and len(node.value) < 100:
            return yaml.constructor.construct_object(node)
        if kind not in ("map", "seq", "str", "int", "float", "timestamp", "value"):
            raise ValueError(f"the tag {kind} is not supported")
        if scalar:
            return clean(node.value if node.style else _unquoted(node.value))
        if not isinstance(node, MappingNode):
            return [self.value(yaml, item, depth + 1) for item in node.value]
        own: dict[str, Any] = {}
        for key, item in node.value:
            if _name(key) in own:
                raise ValueError(f"{_name(key)} is given twice")
            own[_name(key)] = self.value(yaml, item, depth + 1)
        return {**own.pop("<<"), **own} if isinstance(own.get("<<"), dict) else own


def _is_plain(value: str) -> bool:
    return value.isprintable() and ": " not in f"{value} " and " #" not in value


def _name(key: Any) -> str:
    return clean(_unquoted(key.value)) if isinstance(key, ScalarNode) else "?"


def _unquoted(text: str) -> str:
    found = _CURLY.fullmatch(text)
    return text if found is None else found[1] or found[2] or ""
