"""Implementations of `Store`."""

from __future__ import annotations

from effectagent.core.session.owner_rules import not_found as not_found
from effectagent.domain import SessionBusy, StoreError

FORMAT = 2
# A text of this many tokens takes milliseconds to store or to load, which the loop cannot spare.
HEAVY_TOKENS = 100_000


def busy(session: str) -> SessionBusy:
    return SessionBusy(f"session {session} is in use by another run: wait for it, or fork it")


def too_new(name: str, version: int) -> StoreError:
    return StoreError(
        f"{name} has the newer format {version}, and this version reads format {FORMAT}: "
        "upgrade effectagent"
    )
