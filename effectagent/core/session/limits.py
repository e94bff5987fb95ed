"""How large a context, and each part of it, may grow."""

from collections.abc import Collection

from effectagent.core.session.tokens import estimate
from effectagent.domain import CompactionConfig, Item, View
from effectagent.domain.events import Reason

MAX_ATTEMPTS = 3
MAX_LINES = 2000
MAX_BYTES = 50 * 1024
_DEFAULTS = CompactionConfig()
_MOST_SCALE = 1.5
_LEAST_WORK = 8000  # The room that a trigger below the system prompt is raised to leave.
_SMALL_SUMMARY = 306  # With the lines around it.


def usable(window: int, config: CompactionConfig) -> int:
    """Give the tokens that a request may take: the window, less the room kept for the reply."""
    return window - (config.reserved if config.reserved < window // 4 else window // 4)


def trigger(window: int, config: CompactionConfig) -> int:
    """Give the size in tokens at which the context must shrink."""
    room = usable(window, config)
    return config.trigger_tokens if 0 < config.trigger_tokens < room else room


class Limits:
    """The sizes that hold for a session as it is now. They are in tokens, unless they say so.

    Attributes:
        config: Its settings. The defaults stand in when compaction is off.
        usable: Its window, less the room kept for the reply.
        attempts: How many compactions may come in a row.
        lines: The lines that a tool's result may have before it is clipped.
        bytes: The same, in bytes.
    """

    attempts, lines, bytes = MAX_ATTEMPTS, MAX_LINES, MAX_BYTES

    def __init__(self, view: View) -> None:
        self._view = view
        self.config = view.profile.compaction.config or _DEFAULTS
        self.usable = usable(view.window, self.config)

    @property
    def trigger(self) -> int:
        """The trigger, raised if no summary could get far enough under it to last a few steps."""
        view, limit = self._view, trigger(self._view.window, self.config)
        if limit <= view.briefing.tokens:
            limit = view.briefing.tokens + _LEAST_WORK
        return min(max(limit, view.sizing.compacted + limit // 3), self.usable)

    @property
    def reached(self) -> Reason | None:
        """Which trigger the context has reached, if any."""
        view, config = self._view, self.config
        if view.profile.compaction.config is None:
            return None
        if view.tokens >= self.trigger:
            return "tokens"
        return "messages" if 0 < config.trigger_messages <= len(view.history) else None

    @property
    def reason(self) -> Reason:
        """Why a prune or a summary would happen now."""
        if (due := self._view.pending) and (due.overflow or not due.auto):
            return "refused" if due.overflow else "manual"
        return self.reached or ("strategy" if due else "manual")

    @property
    def results(self) -> int:
        """What all the results of one reply may take, so that a summary can keep them with it."""
        half = (self.trigger if self.config.trigger_tokens else self.usable) // 2
        beside = half - 1 - reply.tokens if (reply := self._view.turn.reply) else half
        return min(half * 9 // 10, max(beside, half // 2))

    @property
    def result(self) -> int:
        """What one result may take before it is clipped."""
        return min(self.usable // 4, self.results)

    def budget(self, kept: Collection[str], setting: int = -1, default: int = 1 << 31) -> int:
        """What something may take that is carried past a summary which keeps the entries `kept`.

        That is `setting`, or `default` for -1, but at most half the room beside the request.
        """
        view = self._view
        requests = sum(i.tokens for i in view.history if i.id in view.requests and i.id in kept)
        # It is measured by our estimate, which the provider's count may have shown to be high.
        scale = min(1 - min(view.sizing.drift, 0) / max(view.tokens, 1), _MOST_SCALE)
        most = max(int(self.usable * scale) - view.briefing.tokens - requests, 0) // 2
        return min(int(scale * (default if setting < 0 else setting)), most)

    def requests(self, seen: int | None = None) -> list[Item]:
        """The user's messages that a summary must keep, among the first `seen` entries.

        The latest always stays, and the first if both fit. Those between must leave room for work.
        """
        view = self._view
        seen = view.length if seen is None else seen
        kept = [item for item in view.history if item.id in view.requests and item.position <= seen]
        fixed = view.briefing.tokens + sum(map(estimate, view.pins.values())) + _SMALL_SUMMARY
        while len(kept) > 2 and sum(item.tokens for item in kept) > (self.usable - fixed) * 3 // 4:
            kept.remove(max(kept[1:-1], key=lambda item: item.tokens))
        both = len(kept) == 2 and fixed + kept[0].tokens + kept[1].tokens >= view.window
        return kept[1:] if both else kept


def trigger_warning(view: View) -> str:
    """What to tell a user whose trigger cannot be obeyed."""
    limits, system = Limits(view), view.briefing.tokens
    if not 0 < (wanted := limits.config.trigger_tokens) <= system:
        return ""
    return (
        f"the compaction trigger of {wanted:,} tokens is below the {system:,} of the system prompt "
        f"and tools, so {limits.trigger:,} is used: raise it"
    )
