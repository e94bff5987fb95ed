"""Rewinding in words, the same for `sessions` and for `chat`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from effectagent import Agent
from effectagent.coding.cli.output import line
from effectagent.coding.undo.rewinding import listed, unclaimed
from effectagent.domain import Rewind, RewindError, RunError
from effectagent.kernel import Do, Effect, catch, effect, fail, service
from effectagent.services import Rewinds, Sessions

_WIDEST = 2000


def told(done: Rewind) -> Iterator[str]:
    """What a rewind or a redo did, line by line."""
    if done.prompt:
        yield f"back before turn {done.turns + 1}: {line(done.prompt, 200)}"
    else:
        yield f"the conversation has {done.turns} turn{'s' * (done.turns != 1)} now"
    yield restored(done.restored)
    if done.restored:
        yield line(
            f"what they held is kept: effectagent sessions restore {done.session} [PATH...]",
            _WIDEST,
        )
    if done.left_out:
        yield line(
            f"left out, as ignored or very large: {listed(_grouped(done.left_out))}", _WIDEST
        )
    for warning in done.warnings:
        yield line(f"warning: {warning}", _WIDEST)


def restored(paths: Sequence[str]) -> str:
    return line(f"restored: {listed(paths)}", _WIDEST) if paths else "no file changed"


@effect
def doubt(session: str) -> Do[str, RunError]:
    """What to ask before the last turn is undone, if it may take the user's own work with it."""
    if not (paths := (yield from unclaimed(session))):
        return ""
    changed = line(f"These changed while a command or tool ran: {listed(paths)}.", _WIDEST)
    return f"{changed} If you saved one meanwhile, that goes too, but a copy is kept."


@effect
def fork(session: str, turn: int) -> Do[str, RunError]:
    """A copy that stands just before that turn. The files stay as they are."""
    yield from service(Rewinds).plan(session, turn)
    copy = yield from service(Sessions).fork(session)
    yield from Agent().rewind(copy, turn, keep_files=True)
    return copy


def _grouped(paths: Sequence[str]) -> list[str]:
    """A `__pycache__` in every folder must not crowd out the one file that matters."""
    names = [path.rpartition("/")[2] for path in paths]
    counts = Counter(names)
    pairs = zip(paths, names, strict=True)
    return list(dict.fromkeys(f"**/{name}" if counts[name] > 2 else path for path, name in pairs))


@effect
def advised(work: Effect[Rewind, RunError]) -> Do[Rewind, RunError]:
    """The same work, but a conflict also says which flag gets past it."""
    outcome = yield from catch(RewindError)(work)
    if not isinstance(outcome, RewindError):
        return outcome
    advice = ". --force overwrites them, and that can be undone too" * bool(outcome.conflicts)
    return (yield from fail(RewindError(f"{outcome}{advice}", outcome.conflicts)))
