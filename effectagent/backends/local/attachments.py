"""The files that go with a prompt."""

from __future__ import annotations

import base64
import os
from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

from effectagent.domain import Image, RunError
from effectagent.kernel import Do, Effect, blocking, effect, fail

File: TypeAlias = Image | os.PathLike[str]
MAX_BYTES = 50_000_000  # Each file is stored, and sent with every request. No API takes more.
_MORE_TYPES = {".webp": "image/webp"}  # Python knows it only from 3.13.


def attached(files: Sequence[File]) -> Effect[list[Image], RunError]:
    # A str could be a user's text, which must never be taken for a path on the server.
    if isinstance(files, str) or not all(isinstance(f, Image | os.PathLike) for f in files):
        raise TypeError("files takes a list of Path or Image(media_type, data) values")
    return _attached(tuple(files))


@effect
def _attached(files: Sequence[File]) -> Do[list[Image], RunError]:
    found = []
    for file in files:
        read = file if isinstance(file, Image) else (yield from blocking(partial(_read, file)))
        if isinstance(read, str):
            return (yield from fail(RunError(f"cannot attach {file}: {read}")))
        media_type = read.media_type.partition(";")[0].strip().lower()
        try:
            problem = _problem(media_type, len(base64.b64decode(read.data, validate=True)))
        except ValueError:
            problem = "its data is text that is not plain base64"
        if problem:
            return (yield from fail(RunError(f"cannot attach {file}: {problem}")))
        found.append(Image(media_type, read.data))
    return found


def _read(file: os.PathLike[str]) -> Image | str:
    import mimetypes
    from pathlib import Path

    path = Path(file)
    media_type = _MORE_TYPES.get(path.suffix.lower()) or mimetypes.guess_type(path.name)[0] or ""
    try:
        size = path.stat().st_size
        return _problem(media_type, size) or Image(media_type, path.read_bytes())
    except OSError as error:
        return error.strerror or str(error)


def _problem(media_type: str, size: int) -> str | None:
    if not (media_type.startswith("image/") or media_type == "application/pdf"):
        return "it is no picture or PDF, so put its text in the prompt"
    if size > MAX_BYTES:
        return f"it is larger than {MAX_BYTES // 1_000_000} MB"
    return None if size else "it is empty"
