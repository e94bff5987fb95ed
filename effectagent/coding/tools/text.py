"""Reading a file of any size as text, one piece at a time."""

from __future__ import annotations

import codecs
import io

from effectagent.backends.local.decoding import BOM, Decoded, decode, encoding_of

_START = 8192


def document(data: bytes) -> Decoded | None:
    """`data` as text, unless it is a kind of file that a model should not read or edit as text."""
    found = decode(data)
    return found if found and _is_text(found.text) else None


def _is_text(text: str) -> bool:
    return not text.startswith("%PDF-") and text.find("\0", 0, _START) < 0


class Decoder:
    """Decodes a file piece by piece, with no byte order mark and with `\\n` for every line end."""

    def __init__(self) -> None:
        self._codec: codecs.IncrementalDecoder | None = None
        self._newlines = io.IncrementalNewlineDecoder(None, translate=True)
        self.encoding = "utf-8"

    def feed(self, data: bytes, last: bool) -> str | None:
        """The next text, or None if this piece is not text."""
        if self._codec is not None:
            return self._newlines.decode(self._codec.decode(data, last), last)
        if data.isascii() and b"\0" not in data:  # It fits any encoding, so the choice stays open.
            text = data.decode()
        elif encoding := encoding_of(data, last):
            self.encoding = encoding
            self._codec = codecs.getincrementaldecoder(encoding)("replace")
            text = self._codec.decode(data, last).removeprefix(BOM)
        else:
            return None
        return self._newlines.decode(text, last) if _is_text(text) else None
