"""How large a context may grow."""

from __future__ import annotations

from effectagent.domain import CompactionConfig, ContextOverflow, View
from effectagent.domain.events import Reason

DEFAULTS = CompactionConfig()
_LEAST_GUESS = 2048


def config_of(view: View) -> CompactionConfig:
    """The defaults stand in when compaction is off, for clipping and manual compaction."""
    return view.profile.compaction.config or DEFAULTS


def usable(window: int, config: CompactionConfig) -> int:
    """The window, less the room kept for the reply."""
    return window - min(config.reserved, window // 4)


def trigger(window: int, config: CompactionConfig) -> int:
    """The size in tokens at which the context must shrink."""
    room = usable(window, config)
    return min(config.trigger_tokens or room, room)


def result_room(view: View) -> tuple[int, int]:
    """The tokens that one result may take, and all those of one reply.

    A compaction can keep under half the trigger, so with their reply they should stay below that.
    """
    config = config_of(view)
    room = usable(view.window, config)
    half = min(config.trigger_tokens or room, room) // 2
    beside = half - 1 - view.turn.reply.tokens if view.turn.reply else half
    together = min(half * 9 // 10, max(beside, half // 2))
    return min(room // 4, together), together


def overflow(
    tokens: int, messages: int, window: int, config: CompactionConfig | None
) -> Reason | None:
    """Which trigger a context has reached, if any. None is the config that is off."""
    if config is None:
        return None
    if tokens >= trigger(window, config):
        return "tokens"
    return "messages" if 0 < config.trigger_messages <= messages else None


def must_shrink(view: View) -> Reason | None:
    """`overflow`, unless the request fits and compacting could gain nothing more."""
    config = view.profile.compaction.config
    reason = overflow(view.tokens, len(view.history), view.window, config)
    if reason is None or config is None:
        return None
    just_compacted = view.progress.attempts > 0 and view.tokens < usable(view.window, config)
    bare = len(view.history) - bool(view.summary) <= 1 and view.tokens < view.window
    return None if just_compacted or bare else reason


def learned_window(view: View, refusal: ContextOverflow) -> int:
    """The window that a refusal shows."""
    if refusal.limit:
        return min(refusal.limit, view.sizing.learned or view.briefing.window)
    # With no number, step down from what was refused, but never to a window that holds nothing.
    essential = view.briefing.tokens + sum(i.tokens for i in view.history if i.id in view.requests)
    return min(max(view.tokens * 3 // 4, essential * 2, _LEAST_GUESS), view.window)


def reason_to_shrink(view: View) -> Reason:
    """Why a prune or compaction of this view happens."""
    if view.pending and (view.pending.overflow or not view.pending.auto):
        return "refused" if view.pending.overflow else "manual"
    config = view.profile.compaction.config
    reason = overflow(view.tokens, len(view.history), view.window, config)
    return reason or ("strategy" if view.pending else "manual")


def as_counted(estimate: int, view: View) -> int:
    """An estimate on the scale of `view.tokens`, so that the two can be shown side by side."""
    return (
        estimate * view.tokens // (view.tokens - view.sizing.drift)
        if view.sizing.drift < 0
        else estimate
    )
