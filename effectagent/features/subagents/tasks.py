"""Subagents. A child's id follows from the call that made it, so making it twice makes one."""

from attrs import evolve, frozen

from effectagent.domain import (
    Answer,
    AssistantMessage,
    Reply,
    RunError,
    SessionNotFound,
    StoreError,
    ToolError,
    UserMessage,
    View,
)
from effectagent.domain.log import Ended, Replied, Started
from effectagent.features.subagents.roster import TASK, roster, subagents
from effectagent.kernel import Do, catch, effect, fail, is_failure, mistake
from effectagent.rules import Prompting, answer_of, child_id, configuring
from effectagent.services import Catalog, Loop, Profiles, Remote, Sessions, Store, holding


@frozen
class Subagents:
    sessions: Sessions
    store: Store
    catalog: Catalog
    profiles: Profiles
    loop: Loop
    remote: Remote

    @effect
    def create(
        self, parent: View, key: str, agent: str, prompt: str, child: str | None = None
    ) -> Do[str, ToolError | StoreError]:
        above, declared = parent.profile, (yield from self.catalog.agents())
        spec = roster(declared).get(agent)
        if spec is None or spec.mode == "primary":
            names = ", ".join(spec.name for spec in subagents(declared)[:50])
            return (yield from fail(ToolError(f"No subagent is named {agent!r}. Use: {names}.")))
        if above.depth >= above.max_depth:
            return (yield from fail(ToolError("Subagents cannot nest deeper. Do this yourself.")))
        if not prompt.strip():
            return (yield from fail(ToolError("The prompt is empty. Say what it should do.")))

        session = child_id(parent.info.id, child or f"t{key}")
        if child is None:
            yield from self.sessions.create(session, title=prompt, parent=parent.info)
        view = yield from catch(SessionNotFound)(self.sessions.view(session))
        is_ours = isinstance(view, View) and view.info.parent == parent.info.id
        if not isinstance(view, View) or not is_ours or (child and not view.source.session):
            return (yield from fail(ToolError(f"You have no task {child!r}. Leave task_id out.")))
        if view.length and view.profile.name != spec.name:
            problem = f"Task {child} belongs to the agent {view.profile.name!r}. Name that one."
            return (yield from fail(ToolError(problem)))

        profile = yield from self.profiles.resolve(spec, above, child=True)
        if spec.tools is None:  # Only one that names `task` may delegate in turn.
            profile = evolve(profile, disallowed_tools=(*profile.disallowed_tools, TASK))
        # A user's message that is handed on as it is takes its pictures along.
        said = (item.message for item in parent.history if item.id in parent.requests)
        same = [each for each in said if isinstance(each, UserMessage) and each.text == prompt]
        opening = Prompting(profile, f"u{key}", same[-1] if same else UserMessage(prompt))
        # When the call runs again, only the rules may have changed.
        again = yield from self.store.get(session, opening.id)
        if entries := configuring(view, profile) if again else opening(view):
            yield from holding(self.sessions, session, self.sessions.append(session, entries))
        return session

    @effect
    def process(self, child: str) -> Do[Answer, RunError]:
        view = yield from self.sessions.view(child)
        if view.profile.remote:
            return (yield from holding(self.sessions, child, self._call(view)))
        try:
            return (yield from self.loop.run(child))
        except Exception as bug:  # It would have ended a run of its own, so it is no tool's error.
            if not is_failure(bug):
                mistake(bug)
            raise

    @effect
    def _call(self, view: View) -> Do[Answer, RunError]:
        """Mirror a remote call in the child's log, so that it too is made at most once."""
        if view.answer is not None:
            return answer_of(view)
        if view.failure:
            return (yield from fail(view.failure))
        session, request = view.info.id, view.history[-1]
        mark = f"s{request.id}"
        if (yield from self.store.get(session, mark)):
            problem = "interrupted: the remote agent may or may not have done the work"
            return (yield from fail(RunError(problem)))
        spec = roster((yield from self.catalog.agents()))[view.profile.name]
        view = yield from self.sessions.append(session, {mark: Started(request.id)})
        yield from self.store.sync()
        call = self.remote.call(spec, request.message.text, session)
        text = yield from catch(ToolError)(call)
        if isinstance(text, ToolError):
            error = RunError(text.message)
            yield from self.sessions.append(session, {f"end{view.length}": Ended(error)})
            return (yield from fail(error))
        reply = Reply(AssistantMessage(text if text.strip() else "(no text)"))
        entry = {f"a{view.replies + 1}": Replied(reply, view.length)}
        return answer_of((yield from self.sessions.append(session, entry)))
