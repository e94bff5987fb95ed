"""The files that go with a prompt."""

import base64
import json
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TypeAlias

from effectagent.backends.local.decoding import decode
from effectagent.domain import Image, RunError, UserMessage
from effectagent.kernel import Effect, blocking, succeed

File: TypeAlias = Image | os.PathLike[str]
MAX_BYTES = 50_000_000  # Each file is stored, and sent with every request. No API takes more.
_MORE_TYPES = {".webp": "image/webp"}  # Python knows it only from 3.13.


def attached(prompt: str, files: Sequence[File]) -> Effect[UserMessage, RunError]:
    """The prompt with its files. Every model reads text, so a text file joins the prompt's."""
    # A str could be a user's text, which must never be taken for a path on the server.
    if isinstance(files, str) or not all(isinstance(f, Image | os.PathLike) for f in files):
        raise TypeError("files takes a list of Path or Image(media_type, data) values")
    message = partial(_message, prompt, tuple(files))
    return blocking(message) if files else succeed(message())


def _message(prompt: str, files: Sequence[File]) -> UserMessage:
    contents = []
    for file in files:
        try:
            contents.append(_content(*(_given(file) if isinstance(file, Image) else _read(file))))
        except (OSError, ValueError) as error:
            why = getattr(error, "strerror", None) or error
            raise RunError(f"cannot attach {file}: {why}") from None
    texts = (text for text in (prompt, *contents) if text and isinstance(text, str))
    return UserMessage("\n\n".join(texts), tuple(c for c in contents if isinstance(c, Image)))


def _content(name: str, media_type: str, data: bytes) -> Image | str:
    if not 0 < len(data) <= MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES // 10**6} MB" if data else "it is empty")
    is_picture = media_type.startswith("image/") and media_type != "image/svg+xml"
    if is_picture or media_type == "application/pdf":
        return Image(media_type, data)
    if (decoded := decode(data)) is None or "\0" in decoded.text:
        raise ValueError("it is no picture, PDF or text")
    return f"<file name={json.dumps(name, ensure_ascii=False)}>\n{decoded.text}\n</file>"


def _given(file: Image) -> tuple[str, str, bytes]:
    media_type = file.media_type.partition(";")[0].strip().lower()
    try:
        return media_type, media_type, base64.b64decode(file.data, validate=True)
    except ValueError:
        raise ValueError("its data is text that is not plain base64") from None


def _read(file: os.PathLike[str]) -> tuple[str, str, bytes]:
    import mimetypes

    path = Path(file)
    media_type = _MORE_TYPES.get(path.suffix.lower()) or mimetypes.guess_type(path.name)[0] or ""
    if not (path.stat().st_size or path.is_file()):  # A pipe or a device might never end.
        raise ValueError("it is no ordinary file")
    with path.open("rb") as opened:
        return path.name, media_type, opened.read(MAX_BYTES + 1)
