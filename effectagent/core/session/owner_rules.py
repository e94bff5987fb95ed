"""What keeps one owner's sessions and facts apart from another's."""

from __future__ import annotations

import re

from effectagent.domain import SessionNotFound

_SUBAGENTS = re.compile(r".*/t\d+(\.\d+)+")


def not_found(session: str) -> SessionNotFound:
    return SessionNotFound.of(session)


def is_subagents(session: str) -> bool:
    """Whether the id has the form that the runtime gives to subagents, which nobody may take."""
    return _SUBAGENTS.fullmatch(session) is not None
