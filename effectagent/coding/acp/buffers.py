"""A layer over `Files` through which the tools see and change an editor's unsaved buffers."""

import os
from pathlib import Path

from acp import Client, RequestError, schema
from attrs import frozen

from effectagent.backends.local.decoding import decode
from effectagent.domain import ToolError
from effectagent.kernel import Interpreter, Layer, around
from effectagent.services import Files

MAX_BUFFER = 2_000_000  # Bytes. A larger file is read and written on disk alone.


@frozen
class Buffers:
    client: Client
    session: str
    folder: Path
    can: schema.FileSystemCapabilities

    @property
    def layer(self) -> Layer:
        # In this order, so that `inner.read` gives both hooks the file on disk.
        return Interpreter(around(Files.write)(self.write), around(Files.read)(self.read))

    async def read(self, inner: Files, path: str, start: int, size: int) -> bytes:
        if (unsaved := await self._unsaved(inner, path)) is not None:
            return unsaved[start : start + size]
        return await inner.read(path, start, size)

    async def write(
        self, inner: Files, path: str, data: bytes, replacing: bytes | None = None
    ) -> bool:
        exists = os.path.lexists(path)
        unsaved = await self._unsaved(inner, path) if exists else None
        if (text := self._for_editor(path, data)) is None:
            if unsaved is not None:
                raise ToolError(f"{path} has unsaved changes. Ask the user to save it.")
            return await inner.write(path, data, replacing)
        if exists:  # Reading also refuses what no tool may touch, such as the session database.
            now = await inner.read(path, 0, len(replacing or b"") + 1)
            if replacing is not None and replacing != (now if unsaved is None else unsaved):
                return False
        try:
            await self.client.write_text_file(session_id=self.session, path=path, content=text)
        except RequestError as error:
            raise ToolError(f"The editor did not write {path}: {error}.") from None
        # An editor need not save, but no other tool can find a file that is not on disk.
        return os.path.lexists(path) or await inner.write(path, data)

    def _for_editor(self, path: str, data: bytes) -> str | None:
        """The text to send, or None if the editor could not write these very bytes."""
        locked = os.path.lexists(path) and not os.access(path, os.W_OK)
        if not (self.can.write_text_file and Path(path).is_relative_to(self.folder)) or locked:
            return None
        text = data.decode(errors="replace")
        plain = text.encode() == data and "\0" not in text and not text.startswith("\ufeff")
        return text if plain and len(data) <= MAX_BUFFER else None

    async def _unsaved(self, inner: Files, path: str) -> bytes | None:
        """The editor's text, if it differs from the file. Otherwise the file's own bytes count."""
        if not (self.can.read_text_file and Path(path).is_relative_to(self.folder)):
            return None
        saved = await inner.read(path, 0, MAX_BUFFER + 1)
        if len(saved) > MAX_BUFFER or b"\0" in saved:
            return None
        try:
            reply = await self.client.read_text_file(session_id=self.session, path=path)
        except RequestError:  # Editors refuse the files that they cannot or will not open.
            return None
        text = reply.content.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        if text.encode() == saved:
            return None
        decoded = decode(saved)
        readings = saved.decode(errors="replace"), decoded.text if decoded else None
        if any(each is not None and _plain(each) == _plain(text) for each in readings):
            return None
        return text.encode()


def _plain(text: str) -> str:
    """Editors hide the byte order mark, and how lines end."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n")
