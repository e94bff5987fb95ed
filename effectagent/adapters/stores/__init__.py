"""Implementations of `Store`."""

from __future__ import annotations

from effectagent.domain import SessionBusy, SessionNotFound, StoreError

FORMAT = 2
# A text of this many tokens takes milliseconds to store or to load, which the loop cannot spare.
HEAVY_TOKENS = 100_000


def not_found(session: str) -> SessionNotFound:
    return SessionNotFound(f"there is no session {session!r}: `sessions list` shows the ids")


def busy(session: str) -> SessionBusy:
    return SessionBusy(f"session {session} is in use by another run: wait for it, or fork it")


def too_new(name: str, version: int) -> StoreError:
    return StoreError(
        f"{name} has the newer format {version}, and this version reads format {FORMAT}: "
        "upgrade effectagent"
    )
