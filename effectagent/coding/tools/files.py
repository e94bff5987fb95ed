"""The tools `read`, `write` and `edit`."""

from __future__ import annotations

import base64
import functools
import hashlib
import posixpath
import re
from collections.abc import Mapping
from typing import Annotated

from attrs import evolve

from effectagent import State
from effectagent.backends.local.decoding import is_unicode
from effectagent.coding.tools.nearest import nearest_name
from effectagent.coding.tools.paths import child, may_quote, needs, permitted, shown
from effectagent.coding.tools.replace import replace, rewrite
from effectagent.coding.tools.text import Decoder
from effectagent.domain import Access, Image, StoreError, ToolError, View
from effectagent.features.function_tools.function import tool
from effectagent.kernel import Do, Effect, blocking, catch, effect, fail, service
from effectagent.rules import INSTRUCTIONS, Limits, estimate, verdict
from effectagent.services import Files, Location, Project, ToolContext, ToolOutput

CHUNK = 1 << 20
MAX_TEXT = 1_000_000  # Characters in one result.
_LEAST_PAGE = 200
_MAX_IMAGE = 3_750_000  # Providers take 5 MB of base64.
_MAX_EDIT = 50 << 20
_MISSING_NAMES = 8  # At the end of a path, for which a suggestion is still looked for.
_IMAGES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a.{0,20}\x00",
    "image/webp": rb"RIFF....WEBPVP8",
}

_files = service(Files)
_or_error = catch(ToolError)
# A digest of each file as the model last saw it.
_SEEN = State("files seen", dict[str, str], default={})


@effect
def existing(path: str, context: ToolContext) -> Do[Location, ToolError]:
    """Locate a file or a folder."""
    at = yield from _files.locate(path)
    if at.kind == "missing":
        hint = yield from _meant(at, context)
        yield from fail(
            ToolError(f"{shown(at)} does not exist. {hint or 'Look for it with glob.'}")
        )
    if at.kind == "special":
        yield from fail(ToolError(f"{shown(at)} is a pipe, socket or device, not a file."))
    return at


def _meant(at: Location, context: ToolContext) -> Do[str]:
    """Suggests a path that differs from a missing one in its first missing name."""
    folder, name, rest = *posixpath.split(at.named), ""
    for _ in range(_MISSING_NAMES):
        above = yield from _or_error(_files.locate(folder))
        if not (isinstance(above, Location) and above.kind == "missing"):
            break
        folder, name, rest = *posixpath.split(folder), f"/{name}{rest}"
    if isinstance(above, ToolError):
        return ""
    names = yield from _or_error(_files.entries(above.path))
    if isinstance(names, ToolError):
        return ""
    near = yield from blocking(lambda: nearest_name(name, names))
    meant = near and (yield from _or_error(_files.locate(posixpath.join(folder, near[0] + rest))))
    if (
        near
        and isinstance(meant, Location)
        and meant.kind != "missing"
        and may_quote(meant, context)
    ):
        return f"Did you mean {shown(meant)}?{near[1]}"
    return ""


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _key(at: Location) -> str:
    return shown(evolve(at, named=at.path)).encode(errors="backslashreplace").decode()


def _seen(at: Location, context: ToolContext) -> Effect[str, StoreError]:
    return _SEEN.get(context.view.info.id).map(lambda digests: digests.get(_key(at), ""))


def _note_seen(at: Location, data: bytes, context: ToolContext) -> Effect[None, StoreError]:
    return _SEEN.put(context.view.info.id, _key(at), _digest(data))


def _whole(at: Location) -> Do[bytes, ToolError]:
    data = yield from _files.read(at.path, 0, _MAX_EDIT + 1)
    if len(data) > _MAX_EDIT:
        yield from fail(ToolError(f"{shown(at)} is over 50 MB, too large to change."))
    return data


@tool(local=True, read_only=True, repeatable=True, needs=needs("read"))
def read(
    context: ToolContext,
    path: str,
    offset: Annotated[int, "first line"] = 1,
    limit: Annotated[int, "lines, 0 for all"] = 0,
    column: int = 1,
) -> Do[ToolOutput, ToolError | StoreError]:
    """Read a text file as numbered lines, or an image or folder."""
    if min(offset, limit, column) < 0:
        yield from fail(ToolError("offset, limit and column cannot be negative."))
    at = yield from existing(path, context)
    notes = yield from _instructions(at, context)
    images: tuple[Image, ...] = ()
    if at.kind == "folder":
        text = yield from _listing(at, context, max(offset, 1), limit)
    else:
        data = yield from _files.read(at.path, 0, CHUNK)
        whole = data if len(data) < CHUNK else (yield from _files.read(at.path, 0, _MAX_EDIT))
        yield from _note_seen(at, whole, context)
        kind = next((k for k, mark in _IMAGES.items() if re.match(mark, data, re.DOTALL)), None)
        if kind:
            text, images = f"{shown(at)} ({kind})", ((yield from _image(at, kind)),)
        else:
            page = _Page(max(offset, 1), limit, max(column, 1), _room(notes, context.view))
            text = yield from _lines(at, data, page)
    text += "".join(f"\n\n{note}" for note in notes.values())
    return ToolOutput(text, images, pins=notes, protected=bool(notes))


def _instructions(at: Location, context: ToolContext) -> Do[dict[str, str], ToolError]:
    """Those that apply to this file and that the model has not had, by the name of their pin."""
    notes = {}
    for found in (yield from service(Project).instructions_for(at.path)):
        if (key := INSTRUCTIONS + found.origin) not in context.view.pins:
            origin = yield from _files.locate(found.origin)
            if permitted("read", at, context)(origin):
                notes[key] = f"Instructions from {shown(origin)}:\n{found.text}"
    return notes


def _room(notes: Mapping[str, str], view: View) -> int:
    """The characters that a page may take. It is the page that gives way to instructions."""
    if not (text := "".join(notes.values())):
        return MAX_TEXT
    limits = Limits(view)
    tokens = min(limits.result, limits.results // max(len(view.calls), 1)) - estimate(text) - 100
    lines = limits.lines - text.count("\n") - 10
    return max(min(tokens, (limits.bytes - len(text.encode())) // 4, lines * 3), _LEAST_PAGE)


def _listing(at: Location, context: ToolContext, offset: int, limit: int) -> Do[str, ToolError]:
    allowed = permitted("read", at, context)
    entries = yield from _files.entries(at.path)
    names = [
        name + "/" * (kind == "folder")
        for name, kind in sorted(entries.items())
        if allowed(child(at, name))
    ]
    page = names[offset - 1 :][: min(limit or 10_000, 10_000)]
    if (rest := offset + len(page)) <= len(names):
        page.append(f"[More follows. Continue with offset={rest}.]")
    return "\n".join(page) or "[Nothing to list.]"


def _image(at: Location, kind: str) -> Do[Image, ToolError]:
    data = yield from _files.read(at.path, 0, _MAX_IMAGE + 1)
    if len(data) > _MAX_IMAGE:
        yield from fail(ToolError(f"{shown(at)} is over 3.75 MB. Read a smaller copy of it."))
    return Image(kind, base64.b64encode(data).decode())


class _Page:
    """Collects the wanted lines from text that arrives in pieces."""

    def __init__(self, offset: int, limit: int, column: int, room: int) -> None:
        self.offset, self._end, self._from = offset, limit and offset + limit, column
        self.line, self.column = 1, 1  # Of the next character.
        self.parts: list[str] = []
        self._numbered = 0
        self._room = room

    def add(self, text: str) -> bool:
        """False if some of `text` is beyond the page."""
        if self.line + (breaks := text.count("\n")) < self.offset:
            self.line += breaks
            self.column = 1 if text.endswith("\n") else self.column + len(text)
            return True
        for piece in re.findall(r"[^\n]*\n|[^\n]+", text):
            if self.line >= self.offset and not self._take(piece):
                return False
            ended = piece.endswith("\n")
            self.line, self.column = self.line + ended, 1 if ended else self.column + len(piece)
        return True

    def _take(self, piece: str) -> bool:
        fresh = self._numbered != self.line
        if self.line == self._end or (fresh and self.parts and len(piece) > self._room):
            return False
        if fresh:
            self._numbered = self.line
            self.parts.append(f"{self.line}\t")
            self._room -= len(self.parts[-1])
        skip = max(0, self._from - self.column) if self.line == self.offset else 0
        wanted = piece[min(skip, len(piece.removesuffix("\n"))) :]
        if len(wanted.removesuffix("\n")) > (room := max(self._room, 0)):
            self.parts.append(wanted[:room])
            self.column += skip + room
            return False
        self.parts.append(wanted)
        self._room -= len(wanted)
        return True


def _lines(at: Location, data: bytes, page: _Page) -> Do[str, ToolError]:
    decoder, position, notes = Decoder(), 0, ""
    while True:
        last = len(data) < CHUNK
        text = decoder.feed(data, last)
        if text is None:
            problem = f"{shown(at)} is a binary file, or damaged text."
            return (yield from fail(ToolError(problem)))
        if not page.add(text):
            column = f", column={page.column}" if page.column > 1 else ""
            notes = f"\n[More follows. Continue with offset={page.line}{column}.]"
            break
        if last:
            break
        position += CHUNK
        data = yield from _files.read(at.path, position, CHUNK)
    if not page.parts:
        if count := page.line - (page.column == 1):
            yield from fail(ToolError(f"offset is past the end: the last line is {count}."))
        return "[The file is empty.]"
    if not is_unicode(decoder.encoding):
        notes = f"\n[Not Unicode: read as {decoder.encoding}, which is a guess.]{notes}"
    return "".join(page.parts).removesuffix("\n") + notes


def _write_needs(path: str, context: ToolContext) -> Do[list[Access], ToolError]:
    """A person who is asked sees the change to the file as it is now, so that version is noted."""
    accesses = yield from needs("write")(path)
    actions = {verdict(context.view.profile.rules, access) for access in accesses}
    if "deny" in actions or "ask" not in actions:
        return accesses
    at = yield from _files.locate(path)
    data = yield from _or_error(_files.read(at.path, 0, _MAX_EDIT))
    version = _digest(data if isinstance(data, bytes) else b"")
    return [evolve(access, version=version) for access in accesses]


def _previewed(at: Location, context: ToolContext) -> str:
    """The version of the file for which a person last approved this call, if one did."""
    calls = (call for call in context.view.calls if call.key == context.key)
    asked = (access for c in calls for given in c.answers for access in given.question.accesses)
    return {access.target: access.version for access in asked}.get(_key(at), "")


@tool(local=True, concurrent=False, family="edit", needs=_write_needs)
def write(context: ToolContext, path: str, content: str) -> Do[str, ToolError | StoreError]:
    """Create or overwrite a file."""
    at = yield from _files.locate(path)
    if at.kind == "folder" or path.endswith("/"):
        yield from fail(ToolError(f"{shown(at)} names a folder. Give the path of a file."))
    before = None if at.kind == "missing" else (yield from _whole(at))
    data = yield from blocking(lambda: rewrite(before or b"", content))
    if isinstance(data, str):
        return (yield from fail(ToolError(f"{shown(at)} is unchanged: {data}")))
    seen = yield from _seen(at, context)
    known = seen or _previewed(at, context)
    stale = before and known and before != data and known != _digest(before)
    if stale or not (yield from _files.write(at.path, data, before)):
        problem = "has changed since it was read or shown, so it was not written. Read it again."
        yield from fail(ToolError(f"{shown(at)} {problem}"))
    yield from _note_seen(at, data, context)
    unread = " You had not read this file, and what it held is gone." * bool(before and not seen)
    verb = "Created" if before is None else "Overwrote"
    return f"{verb} {shown(at)} ({len(data)} bytes).{unread}"


@tool(local=True, concurrent=False, needs=needs("edit"))
def edit(
    context: ToolContext, path: str, old: str, new: str, all: bool = False
) -> Do[str, ToolError | StoreError]:
    """Replace exact text in a file. It must occur once, unless all is set."""
    at = yield from existing(path, context)
    hints = may_quote(at, context)
    for _ in range(20):  # Another writer may get in between the read and the write.
        before = yield from _whole(at)
        outcome = yield from blocking(functools.partial(replace, before, old, new, all, hints))
        if isinstance(outcome, str):
            return (yield from fail(ToolError(f"{shown(at)} is unchanged: {outcome}")))
        after, count = outcome
        if (yield from _files.write(at.path, after, before)):
            # If someone else has changed it too, the model still has not seen that.
            if (yield from _seen(at, context)) == _digest(before):
                yield from _note_seen(at, after, context)
            return f"Edited {shown(at)}" + (f" in {count} places." if count > 1 else ".")
    return (yield from fail(ToolError(f"{shown(at)} keeps changing. Read it and try again.")))
