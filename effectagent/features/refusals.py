"""Guessing at a provider's limits, from what it refuses and what it counts."""

import re
from itertools import takewhile

from effectagent.domain import ContextOverflow, ModelError, UserMessage, View
from effectagent.domain.log import Shed
from effectagent.kernel import effect
from effectagent.rules import text_of

TOO_MANY_PICTURES = (
    r"(?i)(?:at most|up to|maximum of|more than|limit of|only) (\d{1,4}) (?:image|picture)"
    r"|too (many|much) (image|picture|media)|(number|count) of (image|picture)s"
    r"|image (count|limit)|(payload|request|body|entity).{0,12}(size|too large)"
)
# A filter on the model's output says nothing against what it was sent.
_FILTERED = re.compile(
    r"(?is)(?!.*output).*(content.{0,20}(policy|filter|risk)|usage polic|high risk)"
)
_PIECE = r"[^\w\n]?[^\W\d]{1,10}|\d{1,3}|[^\w\s]+"  # Tokenizers cut at least so often.


class Guessing:
    """The default `Refusals`."""

    @effect
    def read(self, view: View, error: ModelError) -> ModelError | Shed:
        """Servers word an overflow in ever new ways.

        So an unexplained refusal of a large request gets one compaction, and is believed if it
        comes again.
        """
        if count := _pictures_to_shed(view, error):
            return Shed(count, str(error))
        untried = view.profile.compaction.config and not view.progress.attempts
        large = view.tokens * 2 >= view.window and len(view.history) > 3
        unexplained = type(error) is ModelError and error.kind == "invalid"
        return ContextOverflow(error.message) if unexplained and untried and large else error

    @effect
    def was_cut(self, view: View, counted: int) -> bool:
        """Whether it counted fewer tokens than any tokenizer could.

        Our estimate is no proof of that, since it is several times too high for some scripts.
        """
        if counted * 16 >= _length(view) * 3:
            return False
        texts = (view.briefing.system, *map(text_of, view.history.messages))
        return counted < sum(len(re.findall(_PIECE, text)) for text in texts) * 3 // 4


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


def rejected(view: View, model: str) -> tuple[str, ...]:
    """One bad picture or filtered text would make the provider reject every later request."""
    failure = view.failure
    if model != view.profile.model or type(failure) is not ModelError or failure.kind != "invalid":
        return ()
    unseen = takewhile(lambda item: item.position and not item.is_reply, reversed(view.history))
    if _FILTERED.match(failure.message):
        return tuple(item.id for item in unseen)
    return tuple(item.id for item in unseen if getattr(item.message, "images", ()))


def _length(view: View) -> int:
    return len(view.briefing.system) + sum(len(text_of(each)) for each in view.history.messages)
