"""What a model probably meant, when the text or the name that it gave is not there."""

import heapq
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches
from itertools import islice

_MAX_LINES = 100_000  # Of the file that are looked at.
_MAX_NAMES = 5_000
_COMPARED = 1_500  # Characters, since comparing takes quadratic time.
_WORDS = re.compile(r"\w+").findall
_LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|\Z)").finditer
_BLANKS = {" ": "space", "\t": "tab", "\n": "line break"}


def nearest_text(text: str, old: str) -> str:
    """A hint that shows the lines of `text` most like `old`. Empty if none is much like it."""
    lines = [found[1][:_COMPARED] for found in islice(_LINE(text), _MAX_LINES)]
    wanted = old.replace("\r\n", "\n")[:_COMPARED].strip("\n").split("\n")
    old = "\n".join(wanted)
    # Each word of `old` votes for the line where `old` would then start.
    places = {word: at for at, line in enumerate(wanted) for word in _WORDS(_plain(line))}
    votes = Counter(
        max(at - places[word], 0)
        for at, line in enumerate(lines)
        for word in places.keys() & _WORDS(_plain(line))
    )
    matchers = {
        start: SequenceMatcher(
            None, old, "\n".join(lines[start:][: len(wanted)])[:_COMPARED], False
        )
        for start in heapq.nlargest(5, votes, key=votes.__getitem__)
    }
    start = max(matchers, key=lambda at: (_shared(matchers[at]), matchers[at].ratio()), default=-1)
    if start < 0 or _shared(matchers[start]) < 0.6 * len(old):
        return ""
    near = lines[start : start + len(wanted)]
    numbered = "\n".join(f"{at}\t{line}" for at, line in enumerate(near, start + 1))
    return f"{_unseen(old, chr(10).join(near))} The nearest match:\n{numbered[: 2 * _COMPARED]}"


def nearest_name(name: str, names: Iterable[str]) -> tuple[str, str] | None:
    """The one of `names` most like `name`, and a hint at how it differs, if that is hard to see."""
    plain = {_plain(each): each for each in names}
    wanted = _plain(name)
    close = get_close_matches(wanted, islice(plain, _MAX_NAMES), 1, 0.75)
    found = plain.get(wanted) or (plain[close[0]] if close else None)
    return (found, _unseen(name, found)) if found else None


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _shared(matcher: SequenceMatcher[str]) -> int:
    return sum(block.size for block in matcher.get_matching_blocks())


def _unseen(given: str, real: str) -> str:
    """Names the first difference that does not show on the page, if there is one."""
    changes = SequenceMatcher(None, given, real[:_COMPARED], False).get_opcodes()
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
