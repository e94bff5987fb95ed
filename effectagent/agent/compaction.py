"""Two compaction strategies. They differ only in what stands for the history that goes."""

from __future__ import annotations

from typing import Literal

from attrs import frozen

from effectagent.agent.summaries import Summaries
from effectagent.domain import Compacted, Pruned, RunError, StoreError, View
from effectagent.domain.log import Hidden, Marked, Summarized, Unmarked
from effectagent.kernel import Do, Effect, effect, fail, from_result, succeed
from effectagent.rules.clipping import prune_plan
from effectagent.rules.cutting import Cut, plan_cut, still_refused
from effectagent.rules.limits import as_counted, must_shrink, reason_to_shrink
from effectagent.rules.tokens import estimate
from effectagent.services import Events, Sessions


@frozen
class SlidingWindow:
    """Drops the oldest messages with no model call. Override `summarize` to say more of them."""

    sessions: Sessions
    events: Events

    @effect
    def is_overflow(self, view: View) -> bool:
        return must_shrink(view) is not None

    @effect
    def prune(self, session: str) -> Do[Pruned, StoreError]:
        before = after = yield from self.sessions.view(session)
        config = before.profile.compaction.config
        ids = prune_plan(before.history, before.window, config) if config else ()
        if ids:
            after = yield from self.sessions.append(session, {f"prune{before.length}": Hidden(ids)})
        size = as_counted(after.tokens, before) if ids else before.tokens
        pruned = Pruned(before.source, reason_to_shrink(before), before.tokens, size, len(ids))
        if ids:
            yield from self.events.emit(pruned)
        return pruned

    @effect
    def create(
        self, session: str, *, auto: bool, overflow: bool = False, focus: str = ""
    ) -> Do[None, StoreError]:
        view = yield from self.sessions.view(session)
        marker = Marked(auto, overflow, focus)
        yield from self.sessions.append(session, {f"mark{view.length}": marker})

    @effect
    def process(self, session: str) -> Do[Literal["continue", "stop"], RunError]:
        view = after = yield from self.sessions.view(session)
        if view.pending:
            cut = yield from from_result(plan_cut(view))
            if cut.drops or estimate(view.summary) > cut.room:
                summary = yield from self.summarize(view, cut)
                entry = Summarized(summary, cut.keep, view.length)
                after = yield from self.sessions.append(session, {f"c{view.length}": entry})
                event = Compacted(
                    view.source, reason_to_shrink(view), view.tokens, as_counted(after.tokens, view)
                )
                yield from self.events.emit(event)
            elif view.pending.overflow:
                return (yield from fail(still_refused(view)))
            else:
                after = yield from self.sessions.append(session, {f"c{view.length}": Unmarked()})
        return "continue" if after.answer is None else "stop"

    def summarize(self, view: View, cut: Cut) -> Effect[str, RunError]:
        """The text that replaces `view.summary` and `cut.head`, in at most `cut.room` tokens."""
        return succeed("The oldest messages were dropped.")


@frozen
class Summarizing(SlidingWindow):
    """Has a model summarise what goes."""

    summaries: Summaries

    def summarize(self, view: View, cut: Cut) -> Effect[str, RunError]:
        return self.summaries.write(view, cut)
