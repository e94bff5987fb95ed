"""The agent loop.

A step reads the log, does the one thing that it calls for, and appends to it. Nothing else is
carried from step to step, so a crash, a pause and a move to another machine are all the same.
"""

from __future__ import annotations

from attrs import evolve, frozen

from effectagent.agent.calls import Calls
from effectagent.agent.sessions import holding
from effectagent.agent.turns import Turns
from effectagent.domain import (
    Answer,
    CompactionError,
    ContextOverflow,
    Continue,
    Done,
    Paused,
    RunError,
    StoreError,
)
from effectagent.domain.log import Ended
from effectagent.kernel import Do, Effect, effect, fail
from effectagent.kernel.effects import Failed
from effectagent.rules.progress import answer_of, dead_end, nudge
from effectagent.services import Compaction, Loop, Sessions
from effectagent.services.core import Opening

CONTINUE = Continue()


@frozen
class AgentLoop:
    sessions: Sessions
    compaction: Compaction
    turns: Turns
    calls: Calls
    loop: Loop  # Itself, through the interpreter, so that layers see every step.

    def _advance(self, session: str) -> Do[Continue | Paused | Done, RunError]:
        view = yield from self.sessions.view(session)
        if view.answer is not None:
            return Done(answer_of(view))
        if error := dead_end(view):
            return (yield from fail(error))

        if view.pending and not view.calls:
            if (yield from self.compaction.process(session)) == "stop":
                return (yield from fail(CompactionError("the compaction strategy stopped the run")))
            return CONTINUE

        if not view.briefed or nudge(view):
            view = yield from self.turns.prepare(view)
        if view.calls:  # A crash or a pause left them open.
            return (yield from self.calls.settle(view)) or CONTINUE

        if (yield from self.compaction.is_overflow(view)):
            yield from self.compaction.prune(session)
            view = yield from self.sessions.view(session)
            if (yield from self.compaction.is_overflow(view)):
                yield from self.compaction.create(session, auto=True)
            return CONTINUE

        replied = yield from self.turns.ask(view)
        if isinstance(replied, ContextOverflow):
            yield from self.compaction.create(session, auto=True, overflow=True)
            return CONTINUE
        return (yield from self.calls.settle(replied, True)) or CONTINUE

    @effect
    def step(self, session: str) -> Do[Continue | Paused | Done, RunError]:
        try:
            return (yield from self._advance(session))
        except Failed as failed:
            error = failed.error
            if not isinstance(error, RunError):
                raise
        error = evolve(error, session=session)
        if not isinstance(error, StoreError):  # A failure goes in the log, if that still works.
            view = yield from self.sessions.view(session)
            if view.failure is None:
                yield from self.sessions.append(session, {f"end{view.length}": Ended(error)})
        return (yield from fail(error))

    def run(self, session: str, opening: Opening | None = None) -> Effect[Answer, RunError]:
        return holding(self.sessions, session, self._run(session, opening))

    @effect
    def _run(self, session: str, opening: Opening | None) -> Do[Answer, RunError]:
        if opening and (entries := opening((yield from self.sessions.view(session)))):
            yield from self.sessions.append(session, entries)
        while True:
            outcome: Continue | Paused | Done = yield self.loop.step(session)
            if isinstance(outcome, Done):
                return outcome.answer
            if isinstance(outcome, Paused):
                return (yield from fail(outcome))
