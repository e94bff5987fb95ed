"""How large a context may grow."""

from __future__ import annotations

from collections.abc import Collection

from attrs import frozen

from effectagent.domain import CompactionConfig, ContextOverflow, View
from effectagent.domain.events import Reason

DEFAULTS = CompactionConfig()
MOST_CARRIED = 20_000
_MOST_SCALE = 1.5
_MOST_NOTES = 8000
_LEAST_GUESS = 2048
_LEAST_WORK = 8000  # The room that a trigger below the system prompt is raised to leave.


def config_of(view: View) -> CompactionConfig:
    """The defaults stand in when compaction is off, for clipping and manual compaction."""
    return view.profile.compaction.config or DEFAULTS


def usable(window: int, config: CompactionConfig) -> int:
    """Give the tokens that a request may take: the window, less the room kept for the reply."""
    return window - min(config.reserved, window // 4)


def trigger(window: int, config: CompactionConfig) -> int:
    """Give the size in tokens at which the context must shrink."""
    room = usable(window, config)
    return min(config.trigger_tokens or room, room)


def trigger_in_force(view: View, config: CompactionConfig) -> int:
    """`trigger`, raised if no summary could get far enough under it to last a few steps."""
    limit = wanted = trigger(view.window, config)
    if wanted <= view.briefing.tokens:
        limit = view.briefing.tokens + _LEAST_WORK
    return min(max(limit, view.sizing.compacted + limit // 3), usable(view.window, config))


@frozen
class Budgets:
    """The tokens that each thing carried past a summary may take, and all of them together."""

    said: int
    loaded: int
    notes: int
    together: int


def budgets(view: View, kept: Collection[str]) -> Budgets:
    """They never take more than half the room that the active request leaves."""
    config = config_of(view)
    room = usable(view.window, config)
    requests = sum(i.tokens for i in view.history if i.id in view.requests and i.id in kept)
    # They are measured by our estimate, which the provider's count may have shown to be high.
    scale = min(1 - min(view.sizing.drift, 0) / max(view.tokens, 1), _MOST_SCALE)
    together = max(int(room * scale) - view.briefing.tokens - requests, 0) // 2

    def budget(key: int, scaled: int) -> int:
        return min(int(scale * (scaled if key < 0 else key)), together)

    return Budgets(
        budget(config.keep_user_tokens, min(room // 5, MOST_CARRIED)),
        budget(config.keep_instruction_tokens, min(room // 5, MOST_CARRIED)),
        budget(config.keep_notes_tokens, min(trigger(view.window, config) // 12, _MOST_NOTES)),
        together,
    )


def result_room(view: View) -> tuple[int, int]:
    """The tokens that one result may take, and all those of one reply.

    A compaction can keep under half the trigger, so with their reply they should stay below that.
    """
    config = config_of(view)
    room = usable(view.window, config)
    half = (trigger_in_force(view, config) if config.trigger_tokens else room) // 2
    beside = half - 1 - view.turn.reply.tokens if view.turn.reply else half
    together = min(half * 9 // 10, max(beside, half // 2))
    return min(room // 4, together), together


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


def _reached(view: View) -> Reason | None:
    if (config := view.profile.compaction.config) is None:
        return None
    tokens = view.tokens
    if tokens >= trigger(view.window, config) and tokens >= trigger_in_force(view, config):
        return "tokens"
    return "messages" if 0 < config.trigger_messages <= len(view.history) else None


def must_shrink(view: View) -> Reason | None:
    """The trigger that is reached, unless the request fits and compacting could gain nothing."""
    if (reason := _reached(view)) is None:
        return None
    room = usable(view.window, config_of(view))
    just_compacted = view.progress.attempts > 0 and view.tokens < room
    bare = len(view.history) - bool(view.summary) <= 1 and view.tokens < view.window
    return None if just_compacted or bare else reason


def trigger_warning(view: View) -> str:
    """What to tell a user whose trigger cannot be obeyed."""
    config, system = view.profile.compaction.config, view.briefing.tokens
    if not (config and 0 < config.trigger_tokens <= system):
        return ""
    return (
        f"the compaction trigger of {config.trigger_tokens:,} tokens is below the {system:,} of "
        f"the system prompt and tools, so {trigger_in_force(view, config):,} is used: raise it"
    )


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
    return _reached(view) or ("strategy" if view.pending else "manual")
