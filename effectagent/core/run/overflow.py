"""Making room with a `Compaction` that may be anyone's.

The strategy decides when and how the context shrinks. Whatever it does, or fails to do, the run
moves on: to a request that is valid and holds the active request, or to a typed error.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from effectagent.core.run.guarantees import broken_by_strategy
from effectagent.core.run.guards import check_conversation
from effectagent.core.session.limits import MAX_ATTEMPTS
from effectagent.domain import (
    CompactionError,
    ContextOverflow,
    Record,
    RunError,
    View,
)
from effectagent.domain.errors import BadCompaction
from effectagent.domain.log import Hidden, Summarized, Unmarked
from effectagent.kernel import Do, Effect, around, fail, locally, service
from effectagent.kernel.effects import T
from effectagent.services import Compaction, Sessions, Store

_sessions = service(Sessions)


def shrink(compaction: Compaction, view: View) -> Do[View, RunError]:
    """Prune, and mark a compaction as due if that is not enough."""
    if view.progress.attempts >= MAX_ATTEMPTS and view.tokens < view.window:
        return view  # The strategy's trigger is out of reach, but the request fits.
    _, view = yield from _trying(compaction.prune(view.info.id), view)
    if not view.pending and (yield from compaction.is_overflow(view)):
        _, view = yield from _trying(compaction.create(view.info.id, auto=True), view)
    return view


def recover(compaction: Compaction, session: str, refusal: ContextOverflow) -> Do[None, RunError]:
    """Mark a compaction as due after a refusal, which stands if the strategy does nothing."""
    before = yield from _sessions.view(session)
    _, after = yield from _trying(compaction.create(session, auto=True, overflow=True), before)
    if not after.pending and after.tokens >= before.tokens:
        yield from fail(refusal)


def compact(compaction: Compaction, view: View) -> Do[None, RunError]:
    """Carry out the compaction that is due, in the middle of a run."""
    if (yield from process(compaction, view)) == "stop":
        yield from fail(CompactionError("the compaction strategy stopped the run"))


def process(compaction: Compaction, view: View) -> Do[str, RunError]:
    outcome, after = yield from _trying(compaction.process(view.info.id), view)
    if after.pending and after.progress.attempts <= view.progress.attempts:
        yield from _sessions.append(view.info.id, {f"unmark{after.length}": Unmarked()})
    return outcome


def _trying(work: Effect[T, RunError], before: View) -> Do[tuple[T, View], RunError]:
    value = yield from locally(work, _sound_edits)
    after = yield from _sessions.view(before.info.id)
    if after.length > before.length and (broken := broken_by_strategy(before, after)):
        return (yield from fail(BadCompaction(*broken)))
    return value, after


@around(Store.append)
def _sound_edits(
    inner: Store, session: str, records: Sequence[Record], after: int, claim: str | None
) -> Do[list[Record], Any]:
    """A strategy may write to the store itself, past the guard of `Sessions`."""
    if any(isinstance(record.entry, Hidden | Summarized) for record in records):
        yield from check_conversation((yield from _sessions.view(session)), records)
    return (yield from inner.append(session, records, after, claim))
