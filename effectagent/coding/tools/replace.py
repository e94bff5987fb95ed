"""Changing a file's text, and keeping its form: its encoding, its mark and its line ends."""

import re
from collections import Counter
from itertools import chain

from effectagent.backends.local.decoding import BOM, Decoded, document
from effectagent.coding.tools.nearest import nearest_text

_LONGEST = 50 << 20
_BREAK = re.compile(r"\r\n|\r|\n")
_SCRIPTS = {
    "Cyrillic": r"[\u0400-\u04ff]",
    "Korean": r"[\uac00-\ud7af]",
    "Chinese or Japanese": r"[\u3040-\u30ff\u4e00-\u9fff]",
}


def rewrite(data: bytes, content: str) -> bytes | str:
    """`content` with the encoding and the usual line end of `data`, or why it cannot have them."""
    found = document(data)
    if found is None:
        return content.encode()
    ends = Counter(_BREAK.findall(found.text) if "\r" in found.text else "\n")
    if (end := ends.most_common(1)[0][0]) != "\n":
        content = _plain(content).replace("\n", end)
    return _encoded(found, content.removeprefix(BOM * found.marked))


def replace(data: bytes, old: str, new: str, every: bool, hints: bool) -> tuple[bytes, int] | str:
    """The new bytes and the number of replacements, or why there are none. No other byte changes.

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
    if _encoded(found, found.text) != data:
        return f"saving it as {found.encoding} would change other text. Convert it to UTF-8 first."
    text, old, new = _plain(found.text), _plain(old), _plain(new)
    if (first := text.find(old)) < 0:
        problem = "old was not found. Copy it exactly, with its indentation and no line numbers."
        return problem + (nearest_text(text, old) if hints else "")
    if not every and (second := text.find(old, first + 1)) > 0:
        one, two = (text.count("\n", 0, at) + 1 for at in (first, second))
        return (
            f"old occurs more than once, first at lines {one} and {two}. "
            "Add the text around it, or set all."
        )
    count = text.count(old)
    if len(text) + count * (len(new) - len(old)) > _LONGEST:
        return "it would grow to over 50 MB."
    changed = text.replace(old, new)
    if "\r" in found.text:
        ends = _line_ends(_BREAK.findall(found.text), text, old, new)
        changed = "".join(chain.from_iterable(zip(changed.split("\n"), [*ends, ""], strict=True)))
    after = _encoded(found, changed)
    return after if isinstance(after, str) else (after, count)


def _line_ends(ends: list[str], text: str, old: str, new: str) -> list[str]:
    """A line that stays keeps its line end. A new one takes that of the line that it replaces."""
    olds, news = old.split("\n"), new.split("\n")[:-1]
    last, places = len(olds) - 1, {line: at for at, line in enumerate(olds)}
    nearest = ((min(at, last), line) for at, line in enumerate(news))
    sources = [at if olds[at] == line else places.get(line, at) for at, line in nearest]
    found, done = [], 0
    for between in text.split(old)[:-1]:
        start = done + between.count("\n")
        found += ends[done:start] + [ends[(start + at) % len(ends)] for at in sources]
        done = start + last
    return found + ends[done:]


def _encoded(found: Decoded, text: str) -> bytes | str:
    encoding = found.encoding
    if not encoding.startswith(("utf", "cp1252")) and not _scripts(text) <= _scripts(found.text):
        # A wrong guess would write other letters than those that were asked for.
        return f"it is not Unicode, and the text does not suit {encoding}, the guess. Convert it."
    try:
        return found.encode(text)
    except UnicodeEncodeError as error:
        lacking = error.object[error.start]
        return f"it is in {encoding}, which cannot hold {lacking!r}. Convert it to UTF-8 first."


def _scripts(text: str) -> set[str]:
    """Which of the scripts that tell one legacy encoding from another it has."""
    return {name for name, letters in _SCRIPTS.items() if re.search(letters, text)}


def _plain(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
