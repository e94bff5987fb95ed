"""When the context must shrink, and whether hiding old output is the way to do it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from effectagent.domain import (
    AssistantMessage,
    CompactionConfig,
    Item,
    Message,
    Reason,
    ToolResult,
    View,
)
from effectagent.rules import Limits, estimate, hide, text_of, trigger, usable

PRUNE_PROTECT = 40_000
"""The tokens of the newest tool output that a prune leaves alone. Small windows scale it down."""
PRUNE_MINIMUM = 20_000
"""The tokens that a prune must gain to be worth doing. Small windows scale it down."""
# A prune is the better buy if it leaves few tokens, if it frees most of the history, or if the
# history is so nearly all output that a summary would have little to say.
_CHEAP_REST, _MOST_OF_IT, _ALL_OUTPUT = 20_000, 0.6, 0.9
_FULL_SCALE = 80_000
_STAND_IN = 60  # Tokens. Hiding less gains nothing.
_LONG = 200  # Characters. Shorter arguments are never hidden.


def overflow(
    tokens: int, messages: int, window: int, config: CompactionConfig | None
) -> Reason | None:
    """Say which trigger a context has reached: "tokens", "messages" or None.

    A `config` of None means that compaction is off, so no trigger is ever reached.
    """
    if config is None:
        return None
    if tokens >= trigger(window, config):
        return "tokens"
    return "messages" if 0 < config.trigger_messages <= messages else None


def must_shrink(view: View) -> Reason | None:
    """The trigger that is reached, unless the request fits and compacting could gain nothing."""
    config = view.profile.compaction.config
    if not overflow(view.tokens, len(view.history), view.window, config):
        return None
    limits = Limits(view)
    just_compacted = view.progress.attempts > 0 and view.tokens < limits.usable
    bare = len(view.history) - bool(view.summary) <= 1 and view.tokens < view.window
    return None if just_compacted or bare else limits.reached


def prune_plan(items: Sequence[Item], window: int, config: CompactionConfig) -> tuple[str, ...]:
    """Give the ids of the results to hide, and of the replies whose long arguments to hide.

    The newest ones are left alone. If hiding the rest would gain too little, it gives none.
    """
    scale = min(usable(window, config) / _FULL_SCALE, 1)
    newer = gain = 0
    seen = False  # Whether the model has replied since.
    doomed: list[str] = []
    for item in reversed(items):
        if item.shown != "hidden" and not item.protected and (tokens := _hideable(item)):
            newer += tokens
            if seen and newer > PRUNE_PROTECT * scale and tokens > _STAND_IN:
                doomed.append(item.id)
                gain += tokens
        seen = seen or item.is_reply
    return tuple(reversed(doomed)) if gain > PRUNE_MINIMUM * scale else ()


def is_summary_better(view: View, ids: Collection[str]) -> bool:
    """Whether a prune would buy too little for its price, which is to send what is left afresh.

    A summary reads the provider's cache, so it must not come straight after a prune either.
    """
    reason, whole = must_shrink(view), view.history.tokens
    if reason is None or view.progress.attempts:
        return False
    gain = sum(item.tokens - hide(item).tokens for item in view.history if item.id in ids)
    if reason == "messages" or view.tokens - gain >= Limits(view).trigger:
        return True
    output = sum(map(_hideable, view.history))
    cheap = whole - gain < _CHEAP_REST
    return not (cheap or gain >= _MOST_OF_IT * whole or output >= _ALL_OUTPUT * whole)


def _hideable(item: Item) -> int:
    if isinstance(message := item.message, AssistantMessage):
        long = any(len(call.arguments) > _LONG for call in message.calls)
        return max(_size(message) - _size(hide(item).message), 0) if long else 0
    return item.tokens if isinstance(message, ToolResult) and item.shown != "hidden" else 0


def _size(message: Message) -> int:
    return estimate(text_of(message))
