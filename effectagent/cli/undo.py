"""Rewinding in words, the same for `sessions` and for `chat`."""

from __future__ import annotations

from collections.abc import Iterator

from effectagent.agent.rewinding import listed
from effectagent.cli.output import line
from effectagent.domain import Rewind, RewindError, RunError
from effectagent.kernel import Do, Effect, catch, effect, fail

_WIDEST = 2000


def told(done: Rewind) -> Iterator[str]:
    """What a rewind or a redo did, line by line."""
    if done.prompt:
        yield f"back before turn {done.turns + 1}: {line(done.prompt, 200)}"
    else:
        yield f"the conversation has {done.turns} turn{'s' * (done.turns != 1)} now"
    yield (
        line(f"restored: {listed(done.restored)}", _WIDEST) if done.restored else "no file changed"
    )
    if done.left_out:
        yield line(f"left out, as ignored or very large: {listed(done.left_out)}", _WIDEST)
    for warning in done.warnings:
        yield line(f"warning: {warning}", _WIDEST)


@effect
def advised(work: Effect[Rewind, RunError]) -> Do[Rewind, RunError]:
    """The same work, but a conflict also says which flag gets past it."""
    outcome = yield from catch(RewindError)(work)
    if not isinstance(outcome, RewindError):
        return outcome
    advice = ". --force overwrites them, and that can be undone too" * bool(outcome.conflicts)
    return (yield from fail(RewindError(f"{outcome}{advice}", outcome.conflicts)))
