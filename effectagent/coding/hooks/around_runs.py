"""UserPromptSubmit and Stop. These two events are the main agent's alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import takewhile

from attrs import Factory, evolve, frozen

from effectagent.coding.hooks.running import Hooks, Outcome, contexts, objections, stop_reason
from effectagent.domain import (
    AgentSpec,
    Profile,
    RunError,
    SessionInfo,
    SessionNotFound,
    StoreError,
    View,
    Warned,
)
from effectagent.domain.log import Configured, Entry, Prompted
from effectagent.kernel import Do, Effect, Entropy, catch, service
from effectagent.rules import configuring
from effectagent.services import Events, Profiles, Review, Sessions, Store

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
    # What they said of a new session's prompt, from `create` to the `append` that follows at once.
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

    def append(
        self, inner: Sessions, session: str, entries: Mapping[str, Entry]
    ) -> Effect[View, StoreError] | Do[View, StoreError]:
        if any(isinstance(entry, Prompted) for entry in entries.values()):
            return self._submitted(inner, session, entries)
        return inner.append(session, entries)

    def _submitted(
        self, inner: Sessions, session: str, entries: Mapping[str, Entry]
    ) -> Do[View, StoreError]:
        view, noted = (yield from inner.view(session)), dict(entries)
        for id, entry in entries.items():
            if not isinstance(entry, Prompted) or view.info.parent is not None:
                continue
            text = entry.message.text
            outcomes = self._heard.pop((session, text), None) or (yield from self._fire(text, view))
            blocked = objections(outcomes) and f"a hook blocked the prompt: {objections(outcomes)}"
            if problem := stop_reason(outcomes) or blocked:
                # The prompt must not take along the guards that came with it.
                for each in (e.profile for e in entries.values() if isinstance(e, Configured)):
                    kept = evolve(each, check=view.profile.check, external=view.profile.external)
                    yield from inner.append(session, configuring(view, kept))
                raise RunError(problem, session=session)
            text = "\n\n".join([text, *contexts(outcomes)])
            noted[id] = evolve(entry, message=evolve(entry.message, text=text))
        return (yield from inner.append(session, noted))

    def _fire(self, prompt: str, view: View) -> Do[list[Outcome]]:
        return self.hooks.fire(self.hooks.each("UserPromptSubmit", {"prompt": prompt}), view)
