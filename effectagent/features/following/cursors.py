"""A cursor as text: how far a reader has come in a session, and in the subagents still at work.

`9f3a1c-41~t3.1-7_1` reads: the session with the stamp 9f3a1c, through its record 41; and its
subagent t3.1, through record 7 and one event of record 8. A subagent that has finished is left
out, so a cursor stays short. Users store cursors, so this form must stay readable.
"""

import re
import zlib
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import quote, unquote

from effectagent.domain import SessionInfo

_PART = re.compile(r"(.+)-([0-9]{1,10})(?:_([0-9]{1,6}))?").fullmatch


class Mark(NamedTuple):
    """A place in one log."""

    records: int = 0
    events: int = 0  # Of the record that follows those.


def write_cursor(info: SessionInfo, marks: Mapping[str, Mark]) -> str:
    """The cursor for these marks. They are keyed by session id, with parents before children."""
    parts = []
    for session, (records, events) in marks.items():
        below = session.removeprefix(f"{info.id}/")
        name = _stamp(info) if session == info.id else _escaped(below)
        parts.append(f"{name}-{records}_{events}" if events else f"{name}-{records}")
    return "~".join(parts)


def read_cursor(info: SessionInfo, cursor: str) -> dict[str, Mark] | None:
    """The marks in a cursor, or None if it is not a cursor of this session."""
    marks: dict[str, Mark] = {}
    for text in cursor.strip().split("~"):
        if not (part := _PART(text)) or not (marks or part[1] == _stamp(info)):
            return None
        session = f"{info.id}/{unquote(part[1].replace(':', '/'))}" if marks else info.id
        marks[session] = Mark(int(part[2]), int(part[3] or 0))
    return marks


def _escaped(path: str) -> str:
    return quote(path).replace("~", "%7E").replace("/", ":")


def _stamp(info: SessionInfo) -> str:
    """It tells a session from every other, and from a deleted one that had the same id."""
    return f"{zlib.crc32(ascii((info.id, info.created)).encode()) >> 8:06x}"
