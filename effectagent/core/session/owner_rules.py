"""What keeps one owner's sessions and facts apart from another's."""

from __future__ import annotations

import json
import re

from effectagent.domain import SessionInfo, SessionNotFound

_SUBAGENTS = re.compile(r".*/t\d+\.\d+")


def not_found(session: str) -> SessionNotFound:
    return SessionNotFound.of(session)


def is_subagents(session: str) -> bool:
    """Whether the id has the form that the runtime gives to subagents, which nobody may take."""
    return _SUBAGENTS.fullmatch(session) is not None


def memory_key(info: SessionInfo) -> str:
    """Where the facts of this session's folder and owner are kept."""
    return info.workspace if info.owner is None else f"{json.dumps(info.owner)}:{info.workspace}"
