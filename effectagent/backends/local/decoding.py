"""Bytes as text, however people saved it."""

import codecs
import io

from attrs import frozen

BOM = "\ufeff"
# Those that files are still saved in. Each rarer one would win some short file by chance.
_ENCODINGS = [
    *("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("iso8859-2", "koi8-r", "cp932", "euc_jis_2004", "cp949", "big5hkscs", "gb18030"),
]
_START = 8192


@frozen
class Decoded:
    text: str  # With no byte order mark.
    encoding: str
    marked: bool  # The bytes began with a byte order mark.

    def encode(self, text: str) -> bytes:
        """Other text, saved in the same way."""
        return (BOM * self.marked + text).encode(self.encoding)


def decode(data: bytes) -> Decoded | None:
    """The text that `data` holds, or None if it holds none."""
    if (encoding := encoding_of(data)) is None:
        return None
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        return None
    return Decoded(text.removeprefix(BOM), encoding, text.startswith(BOM))


def encoding_of(data: bytes, whole: bool = True) -> str | None:
    """The codec of a file, or of one that starts so. It leaves a byte order mark in the text."""
    # UTF-16 with no mark can be valid UTF-8, but is full of NULs.
    if b"\0" not in data[:_START].rstrip(b"\0\x1a"):
        try:
            codecs.utf_8_decode(data, "strict", whole)
        except UnicodeDecodeError:  # Lines of ASCII tell nothing, and would drown a few comments.
            lines = data.split(b"\n")
            data = b"\n".join(line for line in lines[: None if whole else -1] if not line.isascii())
            data = data or lines[-1]
        else:
            return "utf-8"
    import chardet

    guess = chardet.detect(data, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
    if guess in ("utf-16", "utf-32"):
        return guess + ("-le" if data[0] == 0xFF else "-be")
    if guess and guess.endswith(("-le", "-be")):  # A table of numbers has no spaces or lines.
        return guess if any(blank.encode(guess) in data for blank in " \r\n") else None
    return guess and guess.removesuffix("-sig")


def is_unicode(encoding: str) -> bool:
    """Whether the encoding is a UTF. Any other is a code page, and only a guess."""
    return encoding.startswith("utf")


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
