"""UserPromptSubmit and Stop, and the end of a run that any hook has stopped."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from attrs import evolve, frozen

from effectagent.coding.hooks.firing import Hooks, contexts, objections
from effectagent.core.run.profiles import reconfiguring
from effectagent.domain import (
    Answer,
    Continue,
    Done,
    Paused,
    RunError,
    StoreError,
    View,
    Warned,
)
from effectagent.domain.log import Configured, Ended, Entry, Nudged, Own, Prompted
from effectagent.kernel import Do, Effect, catch, effect, fail, service
from effectagent.services import Events, Loop, Sessions, Store, holding
from effectagent.services.core import Opening

MAX_STOPS = 8  # How often in a row Stop hooks may send the agent back to work.
_sessions = service(Sessions)


@frozen
class StopAllowed(Own):
    """The Stop hooks have let the latest answer stand."""


@frozen
class AroundRuns:
    hooks: Hooks

    def step(self, inner: Loop, session: str) -> Do[Continue | Paused | Done, RunError]:
        if self.hooks.stopped:
            view = yield from _sessions.view(session)
            if error := self._stopping(view):
                yield from _sessions.append(session, {f"end{view.length}": Ended(error)})
                yield from fail(error)
        return (yield from inner.step(session))

    def _stopping(self, view: View) -> RunError | None:
        """Each subagent ends first, and the main agent last."""
        info = view.info
        why = (
            self.hooks.stopped.get(info.root)
            if info.parent
            else self.hooks.stopped.pop(info.root, None)
        )
        return RunError(f"a hook stopped the run: {why}", session=info.id) if why else None

    def run(
        self, inner: Loop, session: str, opening: Opening | None = None
    ) -> Do[Answer, RunError]:
        view = yield from _sessions.view(session)
        if view.info.parent is not None:  # These two events are the main agent's alone.
            return (yield from inner.run(session, opening))
        self.hooks.stopped.pop(session, None)
        entries = opening(view) if opening else {}
        if view.answer is not None and not entries and (yield from _was_let_go(view)):
            return (yield from inner.run(session, opening))  # It only gives its old answer again.
        for id, entry in entries.items():
            if opening and isinstance(entry, Prompted) and len(entries) > 1:  # Else `append` does.
                notes = yield from catch(RunError)(effect(self._submitted)(entry, view))
                if isinstance(notes, RunError):
                    yield from holding(_sessions, session, _keep_settings(session, entries))
                    return (yield from fail(notes))
                opening = _Adding(opening, id, notes)
        answer = yield from inner.run(session, opening)
        if not self.hooks.each("Stop", {}):
            self.hooks.stopped.pop(session, None)
            return answer
        return (yield from self._let_go(inner, session, answer))

    def _let_go(self, inner: Loop, session: str, answer: Answer) -> Do[Answer, RunError]:
        """Go on until the Stop hooks agree, and log that, or a resume could not tell."""
        for round in range(MAX_STOPS + 1):
            view = yield from _sessions.view(session)
            facts = {"stop_hook_active": round > 0, "last_assistant_message": answer.text}
            outcomes = yield from self.hooks.fire(self.hooks.each("Stop", facts), view)
            reasons = objections(outcomes)
            if self.hooks.stopped.pop(session, None) or not reasons:
                break
            if round == MAX_STOPS:
                problem = f"a Stop hook still objects after {MAX_STOPS} more tries: {reasons}"
                yield from service(Events).emit(Warned(view.source, problem))
                break
            answer = yield from inner.run(session, _Nudging(f"A hook says to go on: {reasons}"))
        yield from _sessions.append(session, {_stop_id(view): StopAllowed()})
        return answer

    def append(
        self, inner: Sessions, session: str, entries: Mapping[str, Entry]
    ) -> Effect[View, StoreError] | Do[View, StoreError]:
        """A message for a run that is under way comes alone, and through no opening."""
        if len(entries) == 1:
            for id, entry in entries.items():
                if isinstance(entry, Prompted):
                    return self._sent(inner, session, id, entry)
        return inner.append(session, entries)

    def _sent(
        self, inner: Sessions, session: str, id: str, entry: Prompted
    ) -> Do[View, StoreError]:
        view = yield from inner.view(session)
        if view.info.parent is None:
            submitting = effect(self._submitted)(entry, view)
            notes = yield from submitting.alt(lambda error: StoreError(str(error), session=session))
            entry = _noted(entry, notes)
        return (yield from inner.append(session, {id: entry}))

    def _submitted(self, entry: Prompted, view: View) -> Do[Sequence[str], RunError]:
        jobs = self.hooks.each("UserPromptSubmit", {"prompt": entry.message.text})
        outcomes = yield from self.hooks.fire(jobs, view)
        if error := self._stopping(view):
            yield from fail(error)
        if reasons := objections(outcomes):
            yield from fail(RunError(f"a hook blocked the prompt: {reasons}", session=view.info.id))
        return contexts(outcomes)


def _stop_id(view: View) -> str:
    return f"stop{view.replies}"


def _was_let_go(view: View) -> Do[bool, StoreError]:
    return (yield from service(Store).get(view.info.id, _stop_id(view))) is not None


@effect
def _keep_settings(session: str, entries: Mapping[str, Entry]) -> Do[None, StoreError]:
    """A blocked prompt must not take along the guards that came with it."""
    for entry in entries.values():
        if isinstance(entry, Configured):
            view = yield from _sessions.view(session)
            if settings := reconfiguring(view, entry.profile):
                yield from _sessions.append(session, settings)


@frozen
class _Adding:
    """An opening whose prompt is followed by what the hooks printed."""

    opening: Opening
    id: str
    notes: Sequence[str]

    def __call__(self, view: View, /) -> Mapping[str, Entry]:
        entries = dict(self.opening(view))
        if isinstance(entry := entries.get(self.id), Prompted):
            entries[self.id] = _noted(entry, self.notes)
        return entries


def _noted(entry: Prompted, notes: Sequence[str]) -> Prompted:
    text = "\n\n".join([entry.message.text, *notes])
    return evolve(entry, message=evolve(entry.message, text=text))


@frozen
class _Nudging:
    text: str

    def __call__(self, view: View, /) -> Mapping[str, Entry]:
        return {f"n{view.length}": Nudged(self.text)}
