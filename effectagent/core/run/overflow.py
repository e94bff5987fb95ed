"""Making room with a `Compaction` that may be anyone's.

The strategy decides when and how the context shrinks. Whatever it does, or fails to do, the run
moves on: to a request that is valid and holds the active request, or to a typed error.
"""

import re
from collections.abc import Sequence
from typing import Any

from effectagent.core.run.guards import broken_by_strategy, check_conversation
from effectagent.core.session.limits import MAX_ATTEMPTS
from effectagent.core.session.tokens import text_of
from effectagent.domain import (
    ContextOverflow,
    ModelError,
    Record,
    RunError,
    Usage,
    UserMessage,
    View,
)
from effectagent.domain.errors import BadCompaction
from effectagent.domain.log import Hidden, Refused, Shed, Sound, Summarized, Unmarked
from effectagent.kernel import Do, Effect, around, locally, service
from effectagent.kernel.effects import T
from effectagent.services import Compaction, Sessions, Store

_sessions, _compaction = service(Sessions), service(Compaction)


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
    session = view.info.id
    if count := _pictures_to_shed(view, error):
        yield from _sessions.append(session, Sound({f"shed{view.length}": Shed(count, str(error))}))
        return
    refusal = _as_overflow(error, view)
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


_LEAST_WINDOW = 2048
_LEAST_COUNT = 1000  # No server cuts so short, so a smaller count is a made-up one.
TOO_MANY_PICTURES = (
    r"(?i)(?:at most|up to|maximum of|more than|limit of|only) (\d{1,4}) (?:image|picture)"
    r"|too (many|much) (image|picture|media)|(number|count) of (image|picture)s"
    r"|image (count|limit)|(payload|request|body|entity).{0,12}(size|too large)"
)
_PIECE = r"[^\w\n]?[^\W\d]{1,10}|\d{1,3}|[^\w\s]+"  # Tokenizers cut at least so often.


def _pictures_to_shed(view: View, error: ModelError) -> int:
    """How many of the oldest pictures must go, if their number or their bytes were refused."""
    if error.kind != "invalid":
        return 0
    holders = [message for message in view.history.messages if getattr(message, "images", ())]
    pictures = [image for message in holders for image in getattr(message, "images", ())]
    # A question about a picture means nothing without one.
    most = len(pictures) - bool(holders and isinstance(holders[-1], UserMessage))
    if named := [n for n, *_ in re.findall(TOO_MANY_PICTURES, error.message) if n]:
        return min(max(len(pictures) - int(named[0]), 1), most)
    if isinstance(error, ContextOverflow):
        of_tokens = error.limit or re.search(r"(?i)token|context", error.message)
        blamed = not of_tokens and sum(len(image.data) for image in pictures) > _length(view)
    else:
        blamed = re.search(TOO_MANY_PICTURES, error.message) is not None
    return min(max(len(pictures) // 8, 1), most) if blamed else 0


def _as_overflow(error: ModelError, view: View) -> ContextOverflow:
    """The error as a refusal of the request's size, if it is one or may well be. Else raise it.

    Servers word that in ever new ways. So an unexplained refusal of a large request gets one
    compaction, and is believed if it comes again.
    """
    if isinstance(error, ContextOverflow):
        return error
    untried = view.profile.compaction.config and not view.progress.attempts
    large = view.tokens * 2 >= view.window and len(view.history) > 3
    if type(error) is ModelError and error.kind == "invalid" and untried and large:
        return ContextOverflow(error.message)
    raise error


def _learned_window(view: View, refusal: ContextOverflow) -> int:
    """The window that a refusal shows."""
    if refusal.limit:
        return min(refusal.limit, view.sizing.learned or view.briefing.window)
    # With no number, step down from what was refused, but never to a window that holds nothing.
    essential = view.briefing.tokens + sum(i.tokens for i in view.history if i.id in view.requests)
    return min(max(view.tokens * 3 // 4, essential * 2, _LEAST_WINDOW), view.window)


def window_of_cut(view: View, usage: Usage) -> int | None:
    """The window of a server that counted fewer tokens than any tokenizer could, and so cut them.

    Our estimate is no proof of that, since it is several times too high for some scripts.
    """
    counted = usage.input + usage.cache_read + usage.cache_write
    estimated = view.briefing.tokens + view.history.tokens
    if not _LEAST_COUNT <= counted < estimated * 2 // 3 or counted * 16 >= _length(view) * 3:
        return None
    texts = (view.briefing.system, *map(text_of, view.history.messages))
    pieces = sum(len(re.findall(_PIECE, text)) for text in texts)
    window = max(counted, _LEAST_WINDOW)
    return window if counted < pieces * 3 // 4 and window < view.window else None


def _length(view: View) -> int:
    return len(view.briefing.system) + sum(len(text_of(each)) for each in view.history.messages)
