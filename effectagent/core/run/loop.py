"""The agent loop.

A step reads the log, does the one thing that it calls for, and appends to it. Nothing else is
carried from step to step, so a crash, a pause and a move to another machine are all the same.
"""

from collections.abc import Mapping

from attrs import evolve, frozen

from effectagent.core.run import calls, overflow, turns
from effectagent.core.run.progress import answer_of, dead_end
from effectagent.core.run.replies import starts_at_once
from effectagent.domain import (
    Answer,
    ContextOverflow,
    Continue,
    Done,
    Paused,
    RunError,
    Source,
    StoreError,
    ToolCall,
    View,
)
from effectagent.domain.log import Called, Ended, Sound
from effectagent.kernel import Do, Effect, effect, fail, service, within
from effectagent.services import (
    Background,
    Compaction,
    Loop,
    Model,
    Opening,
    Programs,
    Sessions,
    ToolContext,
    Tools,
    holding,
)

CONTINUE = Continue()
_sessions, _tools = service(Sessions), service(Tools)


@frozen
class AgentLoop:
    sessions: Sessions
    model: Model
    tools: Tools
    compaction: Compaction
    loop: Loop  # Itself, through the interpreter, so that layers see every step.

    def _advance(self, session: str) -> Do[Continue | Paused | Done, RunError]:
        view = yield from self.sessions.view(session)
        if view.answer is not None:
            return Done(answer_of(view))
        if error := dead_end(view):
            return (yield from fail(error))
        if view.profile.program:
            paused = yield from service(Programs).step(view)
            return (paused and (yield from calls.suspend(session, [paused]))) or CONTINUE
        if view.draft is not None:
            return (yield from turns.review(view, view.draft))
        if view.jobs and (outcome := (yield from service(Background).tend(view))):
            if isinstance(outcome, Paused):
                return (yield from calls.suspend(session, ())) or CONTINUE
            return outcome
        if view.pending and not view.calls:
            yield from overflow.compact(self.compaction, view)
            return CONTINUE

        view = yield from turns.prepare(self.model, view)
        if view.turn.calls:  # A crash or a pause left them open.
            return (yield from calls.settle(self.tools, view)) or CONTINUE

        if (yield from self.compaction.is_overflow(view)):
            view = yield from overflow.shrink(self.compaction, view)
            if view.pending:
                return CONTINUE
            view = yield from turns.prepare(self.model, view)

        replied = yield from turns.ask(self.model, view)
        if isinstance(replied, ContextOverflow):
            yield from overflow.recover(self.compaction, session, replied)
            return CONTINUE
        return (yield from calls.settle(self.tools, replied, fresh=True)) or CONTINUE

    @effect
    def step(self, session: str) -> Do[Continue | Paused | Done, RunError]:
        try:
            return (yield from self._advance(session))
        except RunError as failure:
            error = evolve(failure, session=session)
        if not isinstance(error, StoreError):  # A failure goes in the log, if that still works.
            view = yield from self.sessions.view(session)
            if view.failure is None:
                yield from self.sessions.append(session, {f"end{view.length}": Ended(error)})
        return (yield from fail(error))

    def run(self, session: str, opening: Opening | None = None) -> Effect[Answer, RunError]:
        # A run goes on from its log, and not from the top, so places in its hooks are never reused.
        return holding(self.sessions, session, within(Source(session), self._run(session, opening)))

    @effect
    def _run(self, session: str, opening: Opening | None) -> Do[Answer, RunError]:
        if opening and (entries := opening((yield from self.sessions.view(session)))):
            yield from self.sessions.append(session, entries)
        while True:
            outcome = yield from self.loop.step(session)
            if isinstance(outcome, Done):
                return outcome.answer
            if isinstance(outcome, Paused):
                return (yield from fail(outcome))


@effect
def call_tools(context: ToolContext, wanted: Mapping[str, ToolCall]) -> Do[View, RunError]:
    """Make calls, by key, from a repeatable tool that `nests`. It may fail with `Paused`.

    Each is like a call of the model's, but its `Returned` only goes in the log. A key that was used
    before makes no new call, and must never be one of a reply's.
    """
    view, by = (yield from _sessions.view(context.view.info.id)), context.key
    fresh = not any(each.by == by for each in view.calls)
    entries = Sound()
    for key, call in wanted.items():
        starts = len(wanted) == 1 and starts_at_once(view, call.name)
        entries[f"call{key}"] = Called(key, call, starts and fresh, by)
    view = yield from _sessions.append(view.info.id, entries)
    while any(each.by == by for each in view.calls):
        view = view if view.briefed else (yield from turns.brief(service(Model), view))
        if paused := (yield from calls.settle(_tools, view, fresh=fresh, by=by)):
            raise paused
        view, fresh = (yield from _sessions.view(view.info.id)), False
    return view
