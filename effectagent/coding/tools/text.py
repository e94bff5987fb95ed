"""Reading a file of any size as text, one piece at a time."""

from __future__ import annotations

import codecs
import io

from effectagent.backends.local.decoding import Decoded, decode

BOM = "\ufeff"
_HIGH = bytes(range(0x80, 0x100))


def document(data: bytes) -> Decoded | None:
    """`data` as text, unless it is a kind of file that a model should not read or edit as text."""
    found = None if data.startswith(b"%PDF-") else decode(data)
    return None if found is None or "\0" in found.text[:8192] else found


class Decoder:
    """Decodes a file piece by piece, with no byte order mark and with `\\n` for every line end."""

    def __init__(self) -> None:
        self._codec: codecs.IncrementalDecoder | None = None
        self._newlines = io.IncrementalNewlineDecoder(None, translate=True)
        self._held = b""
        self.encoding = "ascii"

    def feed(self, data: bytes, last: bool) -> str | None:
        """The next text, or None if this piece is not text."""
        if self._codec is not None:
            return self._newlines.decode(self._codec.decode(data, last), last)
        data = self._held + data
        end = len(data) if last else _whole_characters(data)
        data, self._held = data[:end], data[end:]
        found = document(data)
        if found is None:
            return None
        text, self.encoding = found.text, found.encoding
        # ASCII fits every encoding, so the choice stays open until a piece holds more than that.
        if found.encoding != "ascii" and not last:
            self._codec = codecs.getincrementaldecoder(found.encoding)("replace")
            text = self._codec.decode(data + self._held)
        return self._newlines.decode(text.removeprefix(BOM), last)


def _whole_characters(data: bytes) -> int:
    """The length of a start of `data` that ends between two characters, in any encoding."""
    return 4 * len(data[3::4].rstrip(_HIGH)) or len(data)
