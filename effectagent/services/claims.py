"""Holding a session, for the core and for the layers around it."""

from __future__ import annotations

from effectagent.domain import StoreError
from effectagent.kernel import Effect, bracket
from effectagent.kernel.effects import T, Y
from effectagent.services import Sessions


def holding(sessions: Sessions, session: str, work: Effect[T, Y]) -> Effect[T, Y | StoreError]:
    """Do `work` as the session's one writer."""
    return bracket(sessions.claim(session), lambda _: work, lambda _: sessions.release(session))
