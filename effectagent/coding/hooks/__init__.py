"""Command hooks as a layer. UserPromptSubmit and Stop, here, are the main agent's alone."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from attrs import evolve

from effectagent import domain
from effectagent.coding.hooks.around_tools import AroundTools
from effectagent.coding.hooks.running import CommandHook, Hooks, Outcome
from effectagent.domain import AgentSpec, Profile, RunError, SessionInfo, StoreError, View
from effectagent.domain.log import Configured, Entry, Prompted
from effectagent.kernel import Do, Entropy, Interpreter, Layer, around, service
from effectagent.rules import configuring
from effectagent.services import Events, Profiles, Review, Sessions, Store

MAX_STOPS = 8  # How often in a row Stop hooks may send the agent back to work.
_GO_ON = "A hook says to go on: "


def command_hooks(declared: Sequence[CommandHook], workspace: str, env: Mapping[str, str]) -> Layer:
    """Run these hooks. A service is wrapped only if some hook needs that."""
    hooks, layers = Hooks(tuple(declared), workspace, env), list[Layer]()
    if hooks.of("PreToolUse") or hooks.of("PostToolUse"):
        layers += AroundTools(hooks).layers
    if hooks.of("UserPromptSubmit"):
        layers += _around_prompts(hooks)
    if hooks.of("Stop"):
        layers += _around_stops(hooks)
    return Interpreter(*layers)


def _around_stops(hooks: Hooks) -> list[Layer]:
    @around(Profiles.resolve)
    def resolve(inner: Profiles, spec: AgentSpec, above: Profile, *, child: bool) -> Do[Profile]:
        found = yield from inner.resolve(spec, above, child=child)
        return found if child else evolve(found, reviewed=True)

    @around(Review.objection)
    def review(inner: Review, view: View, draft: str) -> Do[str | None, RunError]:
        if (objection := (yield from inner.objection(view, draft))) or view.profile.depth:
            return objection
        since = takewhile(lambda item: item.id not in view.requests, reversed(view.history))
        rounds = sum(item.message.text.startswith(_GO_ON) for item in since)
        facts = {"stop_hook_active": rounds > 0, "last_assistant_message": draft}
        said = yield from hooks.fire(dict.fromkeys(hooks.of("Stop"), facts), view)
        reasons = "\n".join(filter(None, [said.objection, *said.contexts]))
        if said.stop or not reasons:
            return None
        if rounds < MAX_STOPS:
            return _GO_ON + reasons
        problem = f"a Stop hook still objects after {MAX_STOPS} more tries: {reasons}"
        yield from service(Events).emit(domain.Warned(view.source, problem))
        return None

    return [resolve, review]


def _around_prompts(hooks: Hooks) -> list[Layer]:
    # What they said of a new session's prompt, from `create` to the `append` that follows at once.
    heard: dict[tuple[str, str], Outcome] = {}

    def fire(prompt: str, view: View) -> Do[Outcome]:
        return hooks.fire({hook: {"prompt": prompt} for hook in hooks.of("UserPromptSubmit")}, view)

    @around(Sessions.create)
    def create(
        inner: Sessions, session: str | None = None, *, title: str = "", parent: Any = None
    ) -> Do[str, StoreError]:
        """The title is the first prompt, so the hooks must hear it before it is stored."""
        if title and parent is None:
            session = session or (yield from service(Entropy).token())
            try:
                yield from service(Store).find(session)
            except domain.SessionNotFound:
                said = yield from fire(title, View(SessionInfo(session, session)))
                heard[session, title], title = said, "" if said.objection or said.stop else title
        return (yield from inner.create(session, title=title, parent=parent))

    @around(Sessions.append)
    def append(inner: Sessions, session: str, entries: Mapping[str, Entry]) -> Do[View, StoreError]:
        prompts = {id: entry for id, entry in entries.items() if isinstance(entry, Prompted)}
        if not prompts or (view := (yield from inner.view(session))).info.parent is not None:
            return (yield from inner.append(session, entries))
        for id, entry in prompts.items():
            text = entry.message.text
            said = heard.pop((session, text), None) or (yield from fire(text, view))
            if said.stop or said.objection:
                # The prompt must not take along the guards that came with it.
                for each in (e.profile for e in entries.values() if isinstance(e, Configured)):
                    kept = evolve(each, check=view.profile.check, external=view.profile.external)
                    yield from inner.append(session, configuring(view, kept))
                problem = said.stop or f"a hook blocked the prompt: {said.objection}"
                raise RunError(problem, session=session)
            noted = evolve(entry.message, text="\n\n".join([text, *said.notes]))
            prompts[id] = evolve(entry, message=noted)
        return (yield from inner.append(session, {**entries, **prompts}))

    return [create, append]
