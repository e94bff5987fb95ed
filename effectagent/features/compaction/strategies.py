"""Two compaction strategies, and when they prune.

They differ only in what stands for the history that a summary removes.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Literal

from effectagent import domain
from effectagent.domain import CompactionConfig, Item, Pruned, Reason, RunError, StoreError, View
from effectagent.domain.log import Hidden, Marked, Notes, Summarized, Unmarked
from effectagent.features.compaction.cutting import Cut, plan_cut, too_large
from effectagent.features.compaction.notes import notes_on, notes_room
from effectagent.features.compaction.summaries import write_summary
from effectagent.kernel import Do, Effect, blocking, effect, from_result, service, succeed
from effectagent.rules import Limits, estimate, hide, pruned, text_of, trigger, usable
from effectagent.services import Events, Sessions, Tokens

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


class SlidingWindow:
    """A `Compaction` that drops the oldest messages, with no model call.

    A subclass may override any method alone, and may keep state. Override `summarize` to say more
    of what was dropped. Add it with `provide(Compaction).using(SlidingWindow)`.

    Attributes:
        sessions: A client of the `Sessions` service, for your overrides to call.
        events: A client of the `Events` service.
    """

    sessions, events = service(Sessions), service(Events)

    def __init__(self, sessions: Sessions = sessions, events: Events = events) -> None:
        self.sessions, self.events = sessions, events

    def is_overflow(self, view: View) -> Effect[bool]:
        """Whether the context has reached a trigger of the agent's `CompactionConfig`."""
        return succeed(_must_shrink(view) is not None)

    @effect
    def prune(self, session: str) -> Do[Pruned, StoreError]:
        """Hide old tool output and long arguments, if that gains enough."""
        before = after = yield from self.sessions.view(session)
        config = before.profile.compaction.config
        ids = prune_plan(before.history, before.window, config) if config else ()
        if ids and not _is_summary_better(before, ids):
            room = notes_room(before, before.requests)
            entry = Hidden(ids, (yield from _notes(before, ids, room, pruning=True)))
            after = yield from self.sessions.append(session, {f"prune{before.length}": entry})
        return pruned(before, after)

    @effect
    def create(
        self, session: str, *, auto: bool, overflow: bool = False, focus: str = ""
    ) -> Do[None, StoreError]:
        """Store the marker that a compaction is due."""
        view = yield from self.sessions.view(session)
        marker = Marked(auto, overflow, focus)
        yield from self.sessions.append(session, {f"mark{view.length}": marker})

    @effect
    def process(self, session: str) -> Do[Literal["continue", "stop"], RunError]:
        """Cut the history, and put what `summarize` gives in the place of the older part."""
        view = after = yield from self.sessions.view(session)
        if view.pending:
            cut = yield from from_result(plan_cut(view))
            entry: Summarized | Unmarked = Unmarked()
            if cut.drops or estimate(view.summary) > cut.room:
                summary = yield from self._summary(view, cut)
                gone = [item.id for item in view.history if item.id not in cut.keep]
                notes = yield from _notes(view, gone, cut.notes, pruning=False)
                entry = Summarized(summary, cut.keep, view.length, notes)
            elif view.pending.overflow:
                raise too_large(view, refused=True)
            after = yield from self.sessions.append(session, {f"c{view.length}": entry})
        return "continue" if after.answer is None else "stop"

    def summarize(self, view: View, cut: Cut) -> Effect[str, RunError]:
        """The text that replaces `view.summary` and `cut.head`, in at most `cut.room` tokens.

        An override may be plain, `async` or a program. Decorate it with `effect` for type checkers.
        """
        return succeed("The oldest messages were dropped.")

    def _summary(self, view: View, cut: Cut) -> Do[str, RunError]:
        text: object = yield from effect(self.summarize)(view, cut)
        if not isinstance(text, str):
            problem = f"is {text!r:.60}, not text"
        elif (tokens := (yield from service(Tokens).estimate(text))) > cut.room:
            problem = f"takes {tokens:,} tokens, of {cut.room:,} free"
        else:
            return text
        message = f"the guarantee 'sound summary' would be broken: the summary {problem}"
        raise domain.BadCompaction(message, "sound summary")


class Summarizing(SlidingWindow):
    """The default `Compaction`. It is a `SlidingWindow` that has a model summarise what goes."""

    def summarize(self, view: View, cut: Cut) -> Effect[str, RunError]:
        """Ask the model for a summary."""
        return write_summary(view, cut)


def _notes(view: View, ids: Sequence[str], budget: int, *, pruning: bool) -> Effect[Notes]:
    """Ranking the names of a large window takes a while, so other sessions go on meanwhile."""
    return blocking(partial(notes_on, view, ids, budget, pruning=pruning))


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


def _must_shrink(view: View) -> Reason | None:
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


def _is_summary_better(view: View, ids: Collection[str]) -> bool:
    """Whether a prune would buy too little for its price, which is to send what is left afresh.

    A summary reads the provider's cache, so it must not come straight after a prune either.
    """
    reason, whole = _must_shrink(view), view.history.tokens
    if reason is None or view.progress.attempts:
        return False
    gain = sum(item.tokens - hide(item).tokens for item in view.history if item.id in ids)
    if reason == "messages" or view.tokens - gain >= Limits(view).trigger:
        return True
    output = sum(map(_hideable, view.history))
    cheap = whole - gain < _CHEAP_REST
    return not (cheap or gain >= _MOST_OF_IT * whole or output >= _ALL_OUTPUT * whole)


def _hideable(item: Item) -> int:
    if not isinstance(message := item.message, domain.AssistantMessage):
        return item.tokens * (isinstance(message, domain.ToolResult) and item.shown != "hidden")
    if not any(len(call.arguments) > _LONG for call in message.calls):
        return 0
    return max(estimate(text_of(message)) - estimate(text_of(hide(item).message)), 0)
