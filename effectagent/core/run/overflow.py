"""Making room with a `Compaction` that may be anyone's.

The strategy decides when and how the context shrinks. Whatever it does, or fails to do, the run
moves on: to a request that is valid and holds the active request, or to a typed error.
"""

from collections.abc import Sequence
from typing import Any

from effectagent.core.run.guards import broken_by_strategy, check_conversation
from effectagent.core.session.limits import MAX_ATTEMPTS
from effectagent.domain import ContextOverflow, ModelError, Record, RunError, Usage, View
from effectagent.domain.errors import BadCompaction
from effectagent.domain.log import Entry, Hidden, Refused, Shed, Sound, Summarized, Unmarked
from effectagent.kernel import Do, Effect, around, locally, service
from effectagent.kernel.effects import T
from effectagent.services import Compaction, Refusals, Sessions, Store

_LEAST_WINDOW = 2048
_LEAST_COUNT = 1000  # No server cuts so short, so a smaller count is a made-up one.
_sessions, _compaction, _refusals = service(Sessions), service(Compaction), service(Refusals)


def shrink(view: View) -> Do[View, RunError]:
    """Prune, and mark a compaction as due if that is not enough."""
    if view.progress.attempts >= MAX_ATTEMPTS and view.tokens < view.window:
        return view  # The strategy's trigger is out of reach, but the request fits.
    _, view = yield from _trying(_compaction.prune(view.info.id), view)
    if not view.pending and (yield from _compaction.is_overflow(view)):
        _, view = yield from _trying(_compaction.create(view.info.id, auto=True), view)
    return view


def recover(view: View, error: ModelError) -> Do[None, RunError]:
    """Learn from a refusal and make room, or else fail with it."""
    session, refusal = view.info.id, (yield from _refusals.read(view, error))
    if isinstance(refusal, Shed):
        after = yield from _sessions.append(session, Sound({f"shed{view.length}": refusal}))
        if after.history == view.history:  # The same request would be refused for ever.
            raise error
        return
    if not isinstance(refusal, ContextOverflow):
        raise refusal
    borrowed = refusal.model not in ("", view.profile.model)
    refused = Refused(_learned_window(view, refusal), not refusal.limit, refusal.message, borrowed)
    before = after = yield from _sessions.append(session, {f"refused{view.length}": refused})
    if view.profile.compaction.config:
        _, after = yield from _trying(_compaction.create(session, auto=True, overflow=True), before)
    if not after.pending and after.tokens >= before.tokens:
        raise refusal


def process(view: View) -> Do[str, RunError]:
    """Carry out the compaction that is due."""
    outcome, after = yield from _trying(_compaction.process(view.info.id), view)
    if after.pending and after.progress.attempts <= view.progress.attempts:
        yield from _sessions.append(view.info.id, {f"unmark{after.length}": Unmarked()})
    return outcome


def _trying(work: Effect[T, RunError], before: View) -> Do[tuple[T, View], RunError]:
    value = yield from locally(work, _sound_edits)
    after = yield from _sessions.view(before.info.id)
    if after.length > before.length and (broken := broken_by_strategy(before, after)):
        raise BadCompaction(*broken)
    return value, after


@around(Store.append)
def _sound_edits(
    inner: Store, session: str, records: Sequence[Record], after: int, claim: str | None
) -> Do[list[Record], Any]:
    """A strategy may write to the store itself, past the guard of `Sessions`."""
    if any(isinstance(record.entry, Hidden | Summarized) for record in records):
        check_conversation((yield from _sessions.view(session)), records)
    return (yield from inner.append(session, records, after, claim))


def _learned_window(view: View, refusal: ContextOverflow) -> int:
    """The window that a refusal shows."""
    if refusal.limit:
        return min(refusal.limit, view.sizing.learned or view.briefing.window)
    # With no number, step down from what was refused, but never to a window that holds nothing.
    essential = view.briefing.tokens + sum(i.tokens for i in view.history if i.id in view.requests)
    return min(max(view.tokens * 3 // 4, essential * 2, _LEAST_WINDOW), view.window)


def short_count(view: View, usage: Usage) -> int:
    """The tokens that the server counted, if they are so few that it may have cut the request."""
    counted = usage.input + usage.cache_read + usage.cache_write
    estimated = view.briefing.tokens + view.history.tokens
    return counted if _LEAST_COUNT <= counted < estimated * 2 // 3 else 0


def if_cut(view: View, counted: int) -> Do[dict[str, Entry]]:
    """The entry that makes the count the window, if the server did cut the request."""
    window = max(counted, _LEAST_WINDOW)
    is_cut = window < view.window and (yield from _refusals.was_cut(view, counted))
    return {f"refused{view.length}": Refused(window, silent=True)} if is_cut else {}
