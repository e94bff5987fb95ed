"""Bytes as text, however people saved it. charset-normalizer decides, and nothing else does."""

from __future__ import annotations

from attrs import frozen

_COMMON = ["ascii", "utf_8", "utf_16", "utf_32", "cp1252"]
# The other Latin code pages are left out, because they win every tie against cp1252.
_RARER = [
    *("utf_16_le", "utf_16_be", "cp874", "cp1251", "cp1253", "cp1255", "cp1256"),
    *("cp932", "cp949", "cp950", "gb18030"),
]
_FEW_BYTES = 24  # Fewer than these make sense in almost any encoding.
_SAMPLE, _SAMPLES = 56, 64  # With many small samples, one line of symbols cannot decide.


@frozen
class Decoded:
    text: str  # With no byte order mark.
    encoding: str
    marked: bool  # The bytes began with a byte order mark.


def decode(data: bytes) -> Decoded | None:
    """The text that `data` holds, or None if it holds none."""
    from charset_normalizer import from_bytes

    best = from_bytes(
        data,
        steps=min(max(len(data) // (_SAMPLE + 1), 1), _SAMPLES),
        chunk_size=_SAMPLE,
        threshold=0.3,
        cp_isolation=_COMMON if len(data) < _FEW_BYTES else _COMMON + _RARER,
        preemptive_behaviour=False,  # A file may speak of an encoding that it is not saved in.
    ).best()
    return None if best is None else Decoded(str(best), best.encoding, best.bom)


def is_unicode(encoding: str) -> bool:
    """Whether the encoding is ASCII or a UTF. Any other is a code page, and only a guess."""
    return encoding.startswith(("ascii", "utf"))
