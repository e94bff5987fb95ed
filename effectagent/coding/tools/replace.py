"""Replacing text in a file's bytes, and changing no other byte."""

from __future__ import annotations

import re

from effectagent.backends.local.decoding import Decoded
from effectagent.coding.tools.nearest import nearest_text
from effectagent.coding.tools.text import BOM, document

_BREAK = re.compile(r"\r\n|\r|\n")
_ANY_BREAK = r"(?:\r\n|\r(?!\n)|(?<!\r)\n)"
_SCRIPTS = {
    "Cyrillic": r"[\u0400-\u04ff]",
    "Korean": r"[\uac00-\ud7af]",
    "Chinese or Japanese": r"[\u3040-\u30ff\u4e00-\u9fff]",
}


def replace(data: bytes, old: str, new: str, every: bool, hints: bool) -> tuple[bytes, int] | str:
    """The new bytes and the number of replacements, or why there are none.

    A line end in `old` matches any kind, since `read` shows them all as `\\n`.
    With `hints`, a refusal may quote the file.
    """
    if not old:
        return "old is empty. To create or overwrite a file, use write."
    if old == new:
        return "old and new are the same."
    found = document(data)
    if found is None:
        return "it is a binary file, or damaged text."
    text, encoding = found.text, _codec(found, data)
    if encoding is None:
        return f"saving it as {found.encoding} would change other text. Convert it to UTF-8 first."
    if not encoding.startswith(("utf", "cp1252")) and not _scripts(new) <= _scripts(text):
        # A wrong guess would write other letters than those that were asked for.
        return f"it is not Unicode, and new does not suit {encoding}, the guess. Convert it first."
    olds, news = _BREAK.split(old), _BREAK.split(new)
    pattern = re.compile(_ANY_BREAK.join(map(re.escape, olds)))
    first = pattern.search(text)
    if first is None:
        hint = nearest_text(text, old) if hints else ""
        return (
            f"old was not found. Copy it exactly, with its indentation and no line numbers.{hint}"
        )
    if not every and (second := pattern.search(text, first.start() + 1)):
        one, two = (len(_BREAK.findall(text, 0, m.start())) + 1 for m in (first, second))
        return (
            f"old occurs more than once, first at lines {one} and {two}. "
            "Add the text around it, or set all."
        )
    changed, count = pattern.subn(lambda match: _joined(news, olds, match), text)
    try:
        return (BOM * found.marked + changed).encode(encoding), count
    except UnicodeEncodeError as error:
        return f"it is in {encoding}, which cannot hold {error.object[error.start]!r}."


def _codec(found: Decoded, data: bytes) -> str | None:
    """The codec that writes the text back as the very same bytes, if there is one."""
    name = "utf_8" if found.encoding == "ascii" else found.encoding
    orders = ("_le", "_be") if name in ("utf_16", "utf_32") else ("",)
    whole = BOM * found.marked + found.text
    return next((name + o for o in orders if whole.encode(name + o, "replace") == data), None)


def _scripts(text: str) -> set[str]:
    """Which of the scripts that tell one legacy encoding from another it has."""
    return {name for name, letters in _SCRIPTS.items() if re.search(letters, text)}


def _joined(news: list[str], olds: list[str], match: re.Match[str]) -> str:
    """A line that stays keeps its line end. A new one takes that of the line that it replaces."""
    if len(news) == 1:
        return news[0]
    text = match.string
    nearest = _BREAK.search(text, match.end()) or _BREAK.search(text)
    ends = [*_BREAK.findall(match[0]), nearest[0] if nearest else "\n"]
    kept = dict(zip(olds, ends, strict=True))
    parts = []
    for index, line in enumerate(news[:-1]):
        at = min(index, len(olds) - 1)
        parts += [line, ends[at] if olds[at] == line else kept.get(line, ends[at])]
    return "".join(parts) + news[-1]
