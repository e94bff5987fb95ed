"""Two compaction strategies. They differ only in what stands for the history that goes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Literal

from effectagent.domain import BadCompaction, Pruned, RunError, StoreError, View
from effectagent.domain.log import Hidden, Marked, Notes, Summarized, Unmarked
from effectagent.features.compaction.cutting import Cut, plan_cut, still_refused
from effectagent.features.compaction.notes import notes_on, notes_room
from effectagent.features.compaction.pruning import is_summary_better, must_shrink, prune_plan
from effectagent.features.compaction.summaries import Summaries
from effectagent.kernel import Do, Effect, blocking, effect, fail, from_result, service, succeed
from effectagent.rules import estimate, pruned
from effectagent.services import Events, Sessions, Tokens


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
        return succeed(must_shrink(view) is not None)

    @effect
    def prune(self, session: str) -> Do[Pruned, StoreError]:
        """Hide old tool output and long arguments, if that gains enough."""
        before = after = yield from self.sessions.view(session)
        config = before.profile.compaction.config
        ids = prune_plan(before.history, before.window, config) if config else ()
        if ids and not is_summary_better(before, ids):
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
                return (yield from fail(still_refused(view)))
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
            return (yield from fail(_unsound(f"is {text!r:.60}, not text")))
        if (tokens := (yield from service(Tokens).estimate(text))) > cut.room:
            problem = f"takes {tokens:,} tokens, of {cut.room:,} free"
            return (yield from fail(_unsound(problem)))
        return text


class Summarizing(SlidingWindow):
    """The default `Compaction`. It is a `SlidingWindow` that has a model summarise what goes."""

    def summarize(self, view: View, cut: Cut) -> Effect[str, RunError]:
        """Ask the model for a summary."""
        return service(Summaries).write(view, cut)


def _unsound(problem: str) -> BadCompaction:
    message = f"the guarantee 'sound summary' would be broken: the summary {problem}"
    return BadCompaction(message, "sound summary")


def _notes(view: View, ids: Sequence[str], budget: int, *, pruning: bool) -> Effect[Notes]:
    """Ranking the names of a large window takes a while, so other sessions go on meanwhile."""
    return blocking(partial(notes_on, view, ids, budget, pruning=pruning))
