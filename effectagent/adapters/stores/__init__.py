"""Implementations of `Store`."""

from __future__ import annotations

from effectagent.domain import SessionBusy, SessionNotFound

FORMAT = 1


def not_found(session: str) -> SessionNotFound:
    return SessionNotFound(f"there is no session {session!r}: `sessions list` shows the ids")


def busy(session: str) -> SessionBusy:
    return SessionBusy(f"session {session} is in use by another run: wait for it, or fork it")
