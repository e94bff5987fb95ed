"""Bytes as text, however people saved it."""

from __future__ import annotations

import codecs
import io
import re

_MARKS = ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_LEGACY = ["cp1252", "cp1251", "koi8_r", "gb18030", "big5", "cp932", "euc_jp", "cp949"]
_SAMPLE = 1 << 16
_CONTROLS = bytes(set(range(32)) - set(b"\a\b\t\n\v\f\r\x1b"))
_HIGH = re.compile(rb"[\x80-\xff]+")
BOM = "\ufeff"


def encoding_of(data: bytes) -> str | None:
    """The codec of a file that starts with `data`, or None if it is not text.

    No codec here drops a byte order mark, so writing the text back keeps it.
    """
    for name in _MARKS:
        if data.startswith(BOM.encode(name)):
            return name
    start = data[:8192]
    if b"\0" in start:
        return _unmarked_utf16(start)
    if data.startswith(b"%PDF-"):
        return None
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(data, len(data) < _SAMPLE)
    broken = text.count("\ufffd") - data.count("\ufffd".encode())
    # Other encodings seldom form valid UTF-8 by chance, so a few bad bytes are only damage.
    if not broken or 3 * broken <= len(text) - len(text.encode("ascii", "ignore")):
        return "utf-8"
    if len(start) - len(start.translate(None, _CONTROLS)) > len(start) // 20:
        return None
    return _legacy(data)


def _unmarked_utf16(start: bytes) -> str | None:
    even, odd = start[::2].count(0), start[1::2].count(0)
    if len(start) < 4 or max(even, odd) < len(start) // 8 or min(even, odd) * 8 > max(even, odd):
        return None
    name = "utf-16-le" if odd > even else "utf-16-be"
    text = start.decode(name, "ignore")
    return None if set(text) & set(_CONTROLS.decode()) else name


def _legacy(data: bytes) -> str:
    first = _HIGH.search(data)
    start = data.rfind(b"\n", 0, first.start()) + 1 if first else 0
    sample = data[start : start + _SAMPLE]
    if len(sample) == _SAMPLE:  # It may end inside a character.
        sample = sample.rpartition(b"\n")[0] or sample
    runs = _HIGH.findall(sample)
    # Accents stand alone among ASCII letters. Detectors often misjudge such text when it is short.
    if sum(map(len, runs)) > 1.5 * len(runs) and max(map(len, runs)) > 3:
        import charset_normalizer

        if best := charset_normalizer.from_bytes(sample, cp_isolation=_LEGACY).best():
            return best.encoding
    return "cp1252"


class Decoder:
    """Decodes a file piece by piece, with no byte order mark and with `\\n` for every line end."""

    def __init__(self) -> None:
        self._codec: codecs.IncrementalDecoder | None = None
        self._newlines = io.IncrementalNewlineDecoder(None, translate=True)
        self._started = False
        self.encoding = "utf-8"

    def feed(self, data: bytes, last: bool) -> str | None:
        """The next text, or None if the file is not text."""
        first, self._started = not self._started, True
        # ASCII fits every encoding, so the choice waits for the first piece that is more.
        if self._codec is None and (not data.isascii() or (first and not _is_plain(data))):
            encoding = encoding_of(data if first else b"\n" + data.replace(b"\0", b""))
            if encoding is None and first:
                return None
            self.encoding = encoding or "utf-8"
            self._codec = codecs.getincrementaldecoder(self.encoding)("replace")
        text = self._codec.decode(data, last) if self._codec else data.decode()
        return self._newlines.decode(text.removeprefix(BOM) if first else text, last)


def _is_plain(data: bytes) -> bool:
    return b"\0" not in data and not data.startswith(b"%PDF-")
