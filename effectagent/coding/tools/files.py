"""The tools `read`, `write` and `edit`."""

import base64
import hashlib
import posixpath
import re
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Annotated

from attrs import evolve

from effectagent import State, tool
from effectagent.backends.local.decoding import Decoder, is_unicode
from effectagent.coding.tools.paths import child, may_quote, permitted, shown, touching
from effectagent.coding.tools.replace import nearest_name, replace, rewrite
from effectagent.domain import Access, Image, StoreError, ToolError, View
from effectagent.kernel import Do, Effect, attempt, blocking, service
from effectagent.rules import INSTRUCTIONS, Limits, estimate, verdict
from effectagent.services import Files, Location, Project, ToolContext, ToolOutput

CHUNK = 1 << 20
MAX_TEXT = 1_000_000  # Characters in one result.
_LEAST_PAGE = 200
_MAX_IMAGE = 3_750_000  # Providers take 5 MB of base64.
_MAX_EDIT = 50 << 20
_MISSING_NAMES = 8  # At the end of a path, for which a suggestion is still looked for.
_MORE = "[More follows. Continue with offset={}.]"
_IMAGES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a.{0,20}\x00",
    "image/webp": rb"RIFF....WEBPVP8",
}

_files = service(Files)
# A digest of each file as the model last saw it.
_SEEN = State("files seen", dict[str, str], default={})


def existing(path: str, context: ToolContext) -> Do[Location, ToolError]:
    """Locate a file or a folder. For a missing one, suggest a path that differs in one name."""
    at = yield from _files.locate(path)
    if at.kind == "special":
        raise ToolError(f"{shown(at)} is a pipe, socket or device, not a file.")
    if at.kind != "missing":
        return at
    hint, folder, name, rest = "Look for it with glob.", *posixpath.split(at.named), ""
    with suppress(ToolError):
        for _ in range(_MISSING_NAMES):
            if (above := (yield from _files.locate(folder))).kind != "missing":
                break
            folder, name, rest = *posixpath.split(folder), f"/{name}{rest}"
        names = yield from _files.entries(above.path)
        if near := (yield from blocking(lambda: nearest_name(name, names))):
            meant = yield from _files.locate(posixpath.join(folder, near[0] + rest))
            if meant.kind != "missing" and may_quote(meant, context):
                hint = f"Did you mean {shown(meant)}?{near[1]}"
    raise ToolError(f"{shown(at)} does not exist. {hint}")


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
        raise ToolError(f"{shown(at)} is over 50 MB, too large to change.")
    return data


@tool(local=True, read_only=True, repeatable=True, needs=lambda path: touching("read", path))
def read(
    context: ToolContext,
    path: str,
    offset: Annotated[int, "first line"] = 1,
    limit: Annotated[int, "lines, 0 for all"] = 0,
    column: int = 1,
) -> Do[ToolOutput, ToolError | StoreError]:
    """Read a text file as numbered lines, or an image or folder."""
    if min(offset, limit, column) < 0:
        raise ToolError("offset, limit and column cannot be negative.")
    at = yield from existing(path, context)
    notes = {}  # The instructions for this file that the model has not had, by their pin's name.
    is_seen = not any(each.by for each in context.view.calls)  # A program's results are not.
    for found in (yield from service(Project).instructions_for(at.path)) if is_seen else ():
        if (key := INSTRUCTIONS + found.origin) not in context.view.pins:
            origin = yield from _files.locate(found.origin)
            if permitted("read", at, context)(origin):
                notes[key] = f"Instructions from {shown(origin)}:\n{found.text}"
    images: tuple[Image, ...] = ()
    if at.kind == "folder":
        text = yield from _listing(at, context, offset or 1, limit)
    else:
        data = yield from _files.read(at.path, 0, CHUNK)
        whole = data if len(data) < CHUNK else (yield from _files.read(at.path, 0, _MAX_EDIT))
        yield from _note_seen(at, whole, context)
        kind = next((k for k, mark in _IMAGES.items() if re.match(mark, data, re.DOTALL)), None)
        if not kind:
            room = _room("".join(notes.values()), context.view) if notes else MAX_TEXT
            text = yield from _page(at, data, offset or 1, limit, column or 1, room)
        elif len(whole) > _MAX_IMAGE:
            raise ToolError(f"{shown(at)} is over 3.75 MB. Read a smaller copy of it.")
        else:
            text, images = f"{shown(at)} ({kind})", (Image(kind, base64.b64encode(whole).decode()),)
    text += "".join(f"\n\n{note}" for note in notes.values())
    return ToolOutput(text, images, pins=notes, protected=bool(notes))


def _room(text: str, view: View) -> int:
    """The characters that a page may take beside these instructions, to which it gives way."""
    limits = Limits(view)
    tokens = min(limits.result, limits.results // max(len(view.calls), 1)) - estimate(text) - 100
    lines = limits.lines - text.count("\n") - 10
    return max(min(tokens, (limits.bytes - len(text.encode())) // 4, lines * 3), _LEAST_PAGE)


def _listing(at: Location, context: ToolContext, offset: int, limit: int) -> Do[str, ToolError]:
    allowed = permitted("read", at, context)
    entries = yield from _files.entries(at.path)
    names = [n + "/" * (entries[n] == "folder") for n in sorted(entries) if allowed(child(at, n))]
    page = names[offset - 1 :][: min(limit or 10_000, 10_000)]
    if (rest := offset + len(page)) <= len(names):
        page.append(_MORE.format(rest))
    return "\n".join(page) or "[Nothing to list.]"


def _page(
    at: Location, data: bytes, offset: int, limit: int, column: int, room: int
) -> Do[str, ToolError]:
    """`data` is the file's first piece. Of the text before the page, only the counts are kept."""
    decoder, text, line, skip, begun = Decoder(), "", 1, column - 1, False
    for position in count(CHUNK, CHUNK):
        if (piece := decoder.feed(data, last := len(data) < CHUNK)) is None:
            raise ToolError(f"{shown(at)} is a binary file, or damaged text.")
        *passed, piece = piece.split("\n", offset - line)
        line, begun = line + len(passed), bool(piece) or (begun and not passed)
        if line == offset:
            skipped = min(skip, len(piece.partition("\n")[0]))
            text += piece[skipped:]
            skip = 0 if text else skip - skipped
        if last or len(text) > room or 0 < limit < text.count("\n"):
            break
        data = yield from _files.read(at.path, position, CHUNK)
    if line < offset or not begun:
        if lines := line - (not begun):
            raise ToolError(f"offset is past the end: the last line is {lines}.")
        return "[The file is empty.]"
    rows, more = _numbered(text, offset, limit, column, room)
    if not is_unicode(decoder.encoding):
        rows.append(f"[Not Unicode: read as {decoder.encoding}, which is a guess.]")
    return "\n".join([*rows, _MORE.format(more)] if more else rows)


def _numbered(text: str, offset: int, limit: int, column: int, room: int) -> tuple[list[str], str]:
    """The rows that fit, and where the rest starts. Only a first row is ever cut."""
    rows: list[str] = []
    for number, line in enumerate(text.removesuffix("\n").split("\n"), offset):
        room -= len(label := f"{number}\t")
        if rows and (len(line) > room or len(rows) == limit):
            return rows, str(number)
        if len(line) > room:
            return [label + line[:room]], f"{number}, column={column + room}"
        rows.append(label + line)
        room -= len(line) + 1
    return rows, ""


def _write_needs(path: str, context: ToolContext) -> Do[list[Access], ToolError]:
    """A person who is asked sees the change to the file as it is now, so that version is noted."""
    accesses = yield from touching("write", path)
    actions = {verdict(context.view.profile.rules, access) for access in accesses}
    if "deny" in actions or "ask" not in actions:
        return accesses
    at = yield from _files.locate(path)
    version = _digest((yield from attempt(_files.read(at.path, 0, _MAX_EDIT))).value_or(b""))
    return [evolve(access, version=version) for access in accesses]


@tool(local=True, concurrent=False, family="edit", needs=_write_needs)
def write(context: ToolContext, path: str, content: str) -> Do[str, ToolError | StoreError]:
    """Create or overwrite a file."""
    at = yield from _files.locate(path)
    if at.kind == "folder" or path.endswith("/"):
        raise ToolError(f"{shown(at)} names a folder. Give the path of a file.")
    before = None if at.kind == "missing" else (yield from _whole(at))
    data = yield from blocking(lambda: rewrite(before or b"", content))
    if isinstance(data, str):
        raise ToolError(f"{shown(at)} is unchanged: {data}")
    seen = yield from _seen(at, context)
    answers = (a for call in context.view.calls if call.key == context.key for a in call.answers)
    previewed = {each.target: each.version for a in answers for each in a.question.accesses}
    known = seen or previewed.get(_key(at))
    stale = before and known and before != data and known != _digest(before)
    if stale or not (yield from _files.write(at.path, data, before)):
        problem = "has changed since it was read or shown, so it was not written. Read it again."
        raise ToolError(f"{shown(at)} {problem}")
    yield from _note_seen(at, data, context)
    unread = " You had not read this file, and what it held is gone." * bool(before and not seen)
    verb = "Created" if before is None else "Overwrote"
    return f"{verb} {shown(at)} ({len(data)} bytes).{unread}"


@tool(local=True, concurrent=False, needs=lambda path: touching("edit", path))
def edit(
    context: ToolContext, path: str, old: str, new: str, all: bool = False
) -> Do[str, ToolError | StoreError]:
    """Replace exact text in a file. It must occur once, unless all is set."""
    at = yield from existing(path, context)
    hints = may_quote(at, context)
    for _ in range(20):  # Another writer may get in between the read and the write.
        before = yield from _whole(at)
        outcome = yield from blocking(partial(replace, before, old, new, all, hints))
        if isinstance(outcome, str):
            raise ToolError(f"{shown(at)} is unchanged: {outcome}")
        after, places = outcome
        if (yield from _files.write(at.path, after, before)):
            # If someone else has changed it too, the model still has not seen that.
            if (yield from _seen(at, context)) == _digest(before):
                yield from _note_seen(at, after, context)
            return f"Edited {shown(at)}" + (f" in {places} places." if places > 1 else ".")
    raise ToolError(f"{shown(at)} keeps changing. Read it and try again.")
