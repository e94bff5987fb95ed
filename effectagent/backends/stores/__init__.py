"""Implementations of `Store`, and what they share: errors, waiting, and the files in use."""

import math
import random
import re
from typing import Any

from effectagent.domain import SessionBusy, StoreError
from effectagent.kernel import Clock, Do, Effect, catch, effect, fail, service, sleep
from effectagent.kernel.effects import T

FORMAT = 3
# A text of this many tokens takes milliseconds to store or to load, which the loop cannot spare.
HEAVY_TOKENS = 100_000
_FIRST_PAUSE = 0.002
_LONGEST_PAUSE = 0.2
# The SQLite databases that this process has open. Closing any descriptor of a file drops the
# process's locks on it, so a tool that so much as read one would let another process corrupt it.
HELD: list[str] = []
CHECKPOINTS: set[str] = set()  # Folders. They hold copies of files that a rule may hide.
_COMPANION = re.compile(r"-(wal|shm|journal|writer-[0-9a-f]+)$")


def busy(session: str) -> SessionBusy:
    return SessionBusy(f"session {session} is in use by another run: wait for it, or fork it")


def too_new(name: str, version: int) -> StoreError:
    return StoreError(
        f"{name} has the newer format {version}, and this version reads format {FORMAT}: "
        "upgrade effectagent"
    )


class Unavailable(Exception):
    """The database may well answer later. The message is for the case that it never does."""

    seconds = math.inf  # A shorter limit than the caller's, if there is less reason to hope.


def patiently(work: Effect[T, StoreError | Unavailable], seconds: float) -> Effect[T, StoreError]:
    """Run `work` again and again, for as long as the database is unavailable, up to `seconds`."""
    return _patiently(work, seconds)


@effect
def _patiently(work: Effect[Any, StoreError | Unavailable], seconds: float) -> Do[Any, StoreError]:
    began: float | None = None
    waited, pause = 0.0, _FIRST_PAUSE
    while isinstance(outcome := (yield from catch(Unavailable)(work)), Unavailable):
        now = yield from service(Clock).now()
        began = now if began is None else began
        waited = max(waited, now - began)  # A clock may be set back.
        if waited >= (limit := min(seconds, outcome.seconds)):
            return (yield from fail(StoreError(f"{outcome} (waited {limit:g} s)")))
        # The pauses differ, or all the sessions that wait would wake in one turn of the loop.
        nap = pause * random.uniform(0.5, 1)
        yield from sleep(nap)
        waited, pause = waited + nap, min(2 * pause, _LONGEST_PAUSE)
    return outcome


def is_held(path: str) -> bool:
    return bool(HELD) and (path in HELD or _COMPANION.sub("", path) in HELD)
