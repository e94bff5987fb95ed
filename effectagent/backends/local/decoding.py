"""Bytes as text, however people saved it. Every reading comes from one call of a library."""

from __future__ import annotations

import math

from attrs import frozen

_COMMON = ["ascii", "utf_8", "utf_16", "utf_32", "cp1252"]
# The other Latin code pages are left out, because they win every tie against cp1252.
_RARER = [
    *("utf_16_le", "utf_16_be", "cp874", "cp1251", "cp1253", "cp1255", "cp1256"),
    *("cp932", "cp949", "cp950", "gb18030"),
]
_FEW_BYTES = 12  # Fewer than these make sense in almost any encoding.
_SAMPLE, _SAMPLES = 56, 64  # With many small samples, one line of symbols cannot decide.
_MESSY = 1.0  # A reading with this much disorder is not text. A line of French can come near.
_START = 8192


@frozen
class Decoded:
    text: str  # With no byte order mark.
    encoding: str
    marked: bool  # The bytes began with a byte order mark.


def decode(data: bytes) -> Decoded | None:
    """The text that `data` holds, or None if it holds none."""
    from charset_normalizer import from_bytes

    readings = from_bytes(
        data,
        steps=min(max(len(data) // (_SAMPLE + 1), 1), _SAMPLES),
        chunk_size=_SAMPLE,
        threshold=math.inf,  # With any limit, one emoji can rule UTF-8 out of a short file.
        cp_isolation=_COMMON if len(data) < _FEW_BYTES else _COMMON + _RARER,
        preemptive_behaviour=False,  # A file may speak of an encoding that it is not saved in.
    )
    # Bytes are hardly ever valid UTF-8 by chance, so that reading wins however odd it looks.
    # The exception is UTF-16 with no mark, which is valid UTF-8 full of NULs.
    sure = () if b"\0" in data[:_START] else ("ascii", "utf_8")
    certain = [each for each in readings if each.bom or each.encoding in sure]
    plausible = [each for each in readings if each.chaos < _MESSY]
    plausible.sort(key=lambda each: "cp1252" not in each.could_be_from_charset)  # It wins a tie.
    best = min(certain or plausible, default=None)
    return None if best is None else Decoded(str(best), best.encoding, best.bom)


def is_unicode(encoding: str) -> bool:
    """Whether the encoding is ASCII or a UTF. Any other is a code page, and only a guess."""
    return encoding.startswith(("ascii", "utf"))
