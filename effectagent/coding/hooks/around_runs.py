"""UserPromptSubmit and Stop. These two events are the main agent's alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import takewhile

from attrs import Factory, evolve, frozen

from effectagent.coding.hooks.outcomes import Outcome, contexts, objections, stop_reason
from effectagent.coding.hooks.running import Hooks
from effectagent.domain import (
    AgentSpec,
    Answer,
    Profile,
    RunError,
    SessionInfo,
    SessionNotFound,
    StoreError,
    View,
    Warned,
)
from effectagent.domain.log import Configured, Entry, Prompted
from effectagent.kernel import Do, Effect, Entropy, catch, effect, fail, service
from effectagent.rules import configuring
from effectagent.services import Events, Loop, Opening, Profiles, Review, Sessions, Store, holding

MAX_STOPS = 8  # How often in a row Stop hooks may send the agent back to work.
_GO_ON = "A hook says to go on: "
_sessions = service(Sessions)


@frozen
class AroundStops:
    hooks: Hooks

    def resolve(
        self, inner: Profiles, spec: AgentSpec, above: Profile, *, child: bool
    ) -> Effect[Profile]:
        resolving = inner.resolve(spec, above, child=child)
        return resolving if child else resolving.map(lambda found: evolve(found, reviewed=True))

    def review(self, inner: Review, view: View, draft: str) -> Do[str | None, RunError]:
        if (objection := (yield from inner.objection(view, draft))) or view.profile.depth:
            return objection
        since = takewhile(lambda item: item.id not in view.requests, reversed(view.history))
        rounds = sum(item.message.text.startswith(_GO_ON) for item in since)
        facts = {"stop_hook_active": rounds > 0, "last_assistant_message": draft}
        outcomes = yield from self.hooks.fire(self.hooks.each("Stop", facts), view)
        reasons = "\n".join(filter(None, [objections(outcomes), *(o.context for o in outcomes)]))
        if stop_reason(outcomes) or not reasons:
            return None
        if rounds < MAX_STOPS:
            return _GO_ON + reasons
        problem = f"a Stop hook still objects after {MAX_STOPS} more tries: {reasons}"
        yield from service(Events).emit(Warned(view.source, problem))
        return None


@frozen
class AroundPrompts:
    hooks: Hooks
    # What they said of a new session's prompt, from `create` to the `run` that follows at once.
    _heard: dict[tuple[str, str], Sequence[Outcome]] = Factory(dict)

    def create(
        self,
        inner: Sessions,
        session: str | None = None,
        *,
        title: str = "",
        parent: SessionInfo | None = None,
    ) -> Do[str, StoreError]:
        """The title is the first prompt, so the hooks must hear it before it is stored."""
        if title and parent is None:
            session = session or (yield from service(Entropy).token())
            known = yield from catch(SessionNotFound)(service(Store).find(session))
            if isinstance(known, SessionNotFound):
                outcomes = yield from self._fire(title, View(SessionInfo(session, session)))
                self._heard[session, title] = outcomes
                title = "" if objections(outcomes) or stop_reason(outcomes) else title
        return (yield from inner.create(session, title=title, parent=parent))

    def run(
        self, inner: Loop, session: str, opening: Opening | None = None
    ) -> Do[Answer, RunError]:
        view = yield from _sessions.view(session)
        entries = opening(view) if opening and view.info.parent is None else {}
        for id, entry in entries.items():
            if opening and isinstance(entry, Prompted) and len(entries) > 1:  # Else `append` does.
                notes = yield from catch(RunError)(effect(self._submitted)(entry, view))
                if isinstance(notes, RunError):
                    yield from holding(_sessions, session, _keep_settings(session, entries))
                    return (yield from fail(notes))
                opening = _Adding(opening, id, notes)
        return (yield from inner.run(session, opening))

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
        session, text = view.info.id, entry.message.text
        outcomes = self._heard.pop((session, text), None) or (yield from self._fire(text, view))
        blocked = objections(outcomes) and f"a hook blocked the prompt: {objections(outcomes)}"
        if problem := stop_reason(outcomes) or blocked:
            yield from fail(RunError(problem, session=session))
        return contexts(outcomes)

    def _fire(self, prompt: str, view: View) -> Do[list[Outcome]]:
        return self.hooks.fire(self.hooks.each("UserPromptSubmit", {"prompt": prompt}), view)


@effect
def _keep_settings(session: str, entries: Mapping[str, Entry]) -> Do[None, StoreError]:
    """A blocked prompt must not take along the guards that came with it."""
    for entry in entries.values():
        if isinstance(entry, Configured):
            view = yield from _sessions.view(session)
            kept = evolve(entry.profile, check=view.profile.check, external=view.profile.external)
            if settings := configuring(view, kept):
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
