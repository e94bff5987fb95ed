"""What keeps one owner's sessions and facts apart from another's."""

from __future__ import annotations

import json
import re

from effectagent.domain import SessionInfo, SessionNotFound

MAX_OWNER = 200
_SUBAGENTS = re.compile(r".*/t\d+\.\d+")


def not_found(session: str) -> SessionNotFound:
    """The same words for a session that is not there, and for one that is somebody else's."""
    return SessionNotFound(f"there is no session {session!r}")


def check_owner(owner: object) -> None:
    """An empty owner is most likely a missing header, so it must not pass for a name."""
    if not isinstance(owner, str | None):
        raise TypeError(f"owner must be a str, not {owner!r:.60}")
    if owner is not None and (
        len(owner) > MAX_OWNER or not owner.isprintable() or not owner.strip()
    ):
        raise ValueError(f"an owner is 1 to {MAX_OWNER} printable characters, not {owner!r:.60}")


def is_subagents(session: str) -> bool:
    """Whether the id has the form that the runtime gives to subagents, which nobody may take."""
    return _SUBAGENTS.fullmatch(session) is not None


def memory_key(info: SessionInfo) -> str:
    """Where the facts of this session's folder and owner are kept."""
    return info.workspace if info.owner is None else f"{json.dumps(info.owner)}:{info.workspace}"
