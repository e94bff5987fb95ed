"""Changing a file's text and keeping its form: its encoding, its mark and its line ends.

If the text or the name that a model gave is not there, a hint says what it probably meant.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches
from itertools import chain, islice

from effectagent.backends.local.decoding import BOM, Decoded, document

_LONGEST = 50 << 20
_BREAK = re.compile(r"\r\n|\r|\n")
# The scripts that tell one legacy encoding from another: Cyrillic, Korean, Chinese and Japanese.
_SCRIPTS = (r"[\u0400-\u04ff]", r"[\uac00-\ud7af]", r"[\u3040-\u30ff\u4e00-\u9fff]")
_MAX_LINES = 100_000  # Of the file that are looked at.
_MAX_NAMES = 5_000
_COMPARED = 1_500  # Characters, since comparing takes quadratic time.
_WORDS = re.compile(r"\w+").findall
_BLANKS = {" ": "space", "\t": "tab", "\n": "line break"}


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
        return problem + (_nearest_text(text, old) if hints else "")
    if not every and (second := text.find(old, first + 1)) > 0:
        one, two = (text.count("\n", 0, at) + 1 for at in (first, second))
        advice = "Add the text around it, or set all."
        return f"old occurs more than once, first at lines {one} and {two}. {advice}"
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
    new = (re.search(script, text) and not re.search(script, found.text) for script in _SCRIPTS)
    if not encoding.startswith(("utf", "cp1252")) and any(new):
        # A wrong guess would write other letters than those that were asked for.
        return f"it is not Unicode, and the text does not suit {encoding}, the guess. Convert it."
    try:
        return found.encode(text)
    except UnicodeEncodeError as error:
        lacking = error.object[error.start]
        return f"it is in {encoding}, which cannot hold {lacking!r}. Convert it to UTF-8 first."


def _plain(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _nearest_text(text: str, old: str) -> str:
    """A hint that shows the lines of `text` most like `old`. Empty if none is much like it."""
    lines = [line[:_COMPARED] for line in text.split("\n", _MAX_LINES)[:_MAX_LINES]]
    wanted = old[:_COMPARED].strip("\n").split("\n")
    old = "\n".join(wanted)
    # Each word of `old` votes for the line where `old` would then start.
    places = {word: at for at, line in enumerate(wanted) for word in _WORDS(_folded(line))}
    votes = Counter(
        max(at - places[word], 0)
        for at, line in enumerate(lines)
        for word in places.keys() & _WORDS(_folded(line))
    )

    def likeness(start: int) -> tuple[int, float, int]:
        given, near = _overlap(old, "\n".join(lines[start : start + len(wanted)]))
        matcher = SequenceMatcher(None, given, near, False)
        same = sum(block.size for block in matcher.get_matching_blocks())
        return same, matcher.ratio(), len(given)

    scores = {at: likeness(at) for at, _ in votes.most_common(5)}
    start = max(scores, key=scores.__getitem__, default=-1)
    if start < 0 or scores[start][0] < 0.6 * scores[start][2]:
        return ""
    near = lines[start : start + len(wanted)]
    numbered = "\n".join(f"{at}\t{line}" for at, line in enumerate(near, start + 1))
    return f"{_unseen(old, chr(10).join(near))} The nearest match:\n{numbered[: 2 * _COMPARED]}"


def nearest_name(name: str, names: Iterable[str]) -> tuple[str, str] | None:
    """The one of `names` most like `name`, and a hint at how it differs, if that is hard to see."""
    plain = {_folded(each): each for each in names}
    wanted = _folded(name)
    close = get_close_matches(wanted, islice(plain, _MAX_NAMES), 1, 0.75)
    found = plain.get(wanted) or (plain[close[0]] if close else None)
    return (found, _unseen(name, found)) if found else None


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _overlap(given: str, real: str) -> tuple[str, str]:
    """Each around the longest piece that they share. On rows of digits, more takes cubic time."""
    one, two, size = SequenceMatcher(None, given, real[:_COMPARED], False).find_longest_match()
    return given[max(one - 100, 0) : one + size + 100], real[max(two - 200, 0) : two + size + 200]


def _unseen(given: str, real: str) -> str:
    """Names the first difference that does not show on the page, if there is one."""
    given, real = _overlap(given, real)
    changes = SequenceMatcher(None, given, real, False).get_opcodes()
    for kind, start, end, real_start, real_end in changes:
        ours, theirs = given[start:end], real[real_start:real_end]
        beyond = kind == "insert" and start in (0, len(given))  # Only the rest of the line.
        both = ours + theirs
        hidden = both.isspace() or (max(len(ours), len(theirs)) <= 2 and not both.isascii())
        if kind != "equal" and hidden and not beyond:
            return f" It has {_named(theirs)} where you wrote {_named(ours)}."
    return ""


def _named(text: str) -> str:
    names = (
        f"{count} {_BLANKS[each]}{'s' * (count > 1)}"
        if each in _BLANKS
        else f"U+{ord(each):04X} {unicodedata.name(each, '')}".strip()
        for each, count in Counter(text).items()
    )
    return " and ".join(names) or "nothing"
