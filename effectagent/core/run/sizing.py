"""What a provider's refusals and counts show of its real limits."""

from __future__ import annotations

import re

from effectagent.core.session.tokens import text_of
from effectagent.domain import ContextOverflow, ModelError, Usage, UserMessage, View

_LEAST_WINDOW = 2048
_LEAST_COUNT = 1000  # No server cuts so short, so a smaller count is a made-up one.
_MOST_PICTURES = (
    r"(?i)(?:at most|up to|maximum of|more than|limit of|only) (\d{1,4}) (?:image|picture)"
)
_TOO_MUCH = (
    r"(?i)too (many|much) (image|picture|media)|(number|count) of (image|picture)s"
    r"|image (count|limit)|(payload|request|body|entity).{0,12}(size|too large)"
)
_PIECE = r"[^\w\n]?[^\W\d]{1,10}|\d{1,3}|[^\w\s]+"  # Tokenizers cut at least so often.


def pictures_to_shed(view: View, error: object) -> int:
    """How many of the oldest pictures must go, if their number or their bytes were refused."""
    if not isinstance(error, ModelError) or error.kind != "invalid":
        return 0
    holders = [message for message in view.history.messages if getattr(message, "images", ())]
    pictures = [image for message in holders for image in getattr(message, "images", ())]
    # A question about a picture means nothing without one.
    most = len(pictures) - bool(holders and isinstance(holders[-1], UserMessage))
    if named := re.search(_MOST_PICTURES, error.message):
        return min(max(len(pictures) - int(named[1]), 1), most)
    if isinstance(error, ContextOverflow):
        of_tokens = error.limit or re.search(r"(?i)token|context", error.message)
        blamed = not of_tokens and sum(len(image.data) for image in pictures) > _length(view)
    else:
        blamed = re.search(_TOO_MUCH, error.message) is not None
    return min(max(len(pictures) // 8, 1), most) if blamed else 0


def as_overflow(error: object, view: View) -> ContextOverflow | None:
    """The error as a refusal of the request's size, if it is one or may well be.

    Servers word that in ever new ways. So an unexplained refusal of a large request gets one
    compaction, and is believed if it comes again.
    """
    if isinstance(error, ContextOverflow):
        return error
    if type(error) is not ModelError or error.kind != "invalid":
        return None
    untried = view.profile.compaction.config and not view.progress.attempts
    large = view.tokens * 2 >= view.window and len(view.history) > 3
    return ContextOverflow(error.message) if untried and large else None


def learned_window(view: View, refusal: ContextOverflow) -> int:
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
    counted = usage.total - usage.output
    estimated = view.briefing.tokens + view.history.tokens
    if not _LEAST_COUNT <= counted < estimated * 2 // 3 or counted * 16 >= _length(view) * 3:
        return None
    texts = (view.briefing.system, *map(text_of, view.history.messages))
    pieces = sum(len(re.findall(_PIECE, text)) for text in texts)
    window = max(counted, _LEAST_WINDOW)
    return window if counted < pieces * 3 // 4 and window < view.window else None


def _length(view: View) -> int:
    return len(view.briefing.system) + sum(len(text_of(each)) for each in view.history.messages)
