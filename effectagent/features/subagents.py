"""Subagents, each in a session of its own, and `task`, the tool that hands work to one."""

import json
from collections.abc import Iterable, Mapping, Sequence

from attrs import evolve, frozen

from effectagent import deny, tool
from effectagent.domain import (
    Access,
    AgentSpec,
    Answer,
    AssistantMessage,
    Paused,
    Profile,
    Reply,
    RunError,
    SessionNotFound,
    StepLimit,
    StoreError,
    ToolCall,
    ToolError,
    ToolSpec,
    UserMessage,
    View,
)
from effectagent.domain.log import Ended, Replied, Spawned, Started
from effectagent.features.jobs.services import Jobs, label
from effectagent.kernel import Do, catch, effect, fail, is_failure, mistake, service
from effectagent.rules import (
    Prompting,
    answer_of,
    child_id,
    configuring,
    delegations,
    estimate,
    verdict,
)
from effectagent.services import (
    Catalog,
    Loop,
    Profiles,
    Remote,
    Sessions,
    Store,
    Tasks,
    ToolContext,
    ToolOutput,
    Tools,
    holding,
)

TASK = "task"  # The name of the built-in tool that delegates.
GENERAL = AgentSpec("general-purpose", "Takes on any task of several steps.", mode="subagent")
EXPLORE = AgentSpec(
    "explore",
    "Searches and reads files. Changes nothing.",
    "You explore files for another agent. Search and read until you can answer, then report "
    "what you found, briefly, with paths. You cannot change anything.",
    mode="subagent",
    tools=("read", "glob", "grep"),
    permissions=(deny("edit"), deny("bash")),
)
RESERVED = (GENERAL.name, "general")
_DESCRIPTION = 300
_ROSTER_TOKENS = 3000


def roster(declared: Iterable[AgentSpec]) -> Mapping[str, AgentSpec]:
    """Every agent by name. The first of a name wins, and `general-purpose` cannot be replaced."""
    found = dict.fromkeys(RESERVED, GENERAL)
    for spec in (*declared, EXPLORE):
        found.setdefault(spec.name, spec)
    return found


def subagents(declared: Iterable[AgentSpec]) -> list[AgentSpec]:
    """Those that the model is told of."""
    specs = {spec.name: spec for spec in roster(declared).values()}
    return [spec for spec in specs.values() if spec.mode != "primary" and not spec.hidden]


def task_access(spec: AgentSpec) -> Access:
    alias = RESERVED[1] if spec is GENERAL else ""
    return Access(TASK, spec.name, "ask" if spec.url else "allow", alias=alias)


def roster_text(agents: Sequence[AgentSpec]) -> str:
    """The subagents, for the description of `task`. A long list gets shorter descriptions."""
    text = ""
    for length in (_DESCRIPTION, _DESCRIPTION // 4, 0):
        notes = ((spec.name, " ".join(spec.description.split())[:length]) for spec in agents)
        text = "".join(f"\n- {name}: {note}".removesuffix(": ") for name, note in notes)
        if estimate(text) <= _ROSTER_TOKENS:
            break
    return text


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


_tasks = service(Tasks)


def _needs(agent: str) -> Do[list[Access], ToolError]:
    spec = roster((yield from service(Catalog).agents())).get(agent)
    if spec and spec.refusal:
        yield from fail(ToolError(spec.refusal))
    return [task_access(spec)] if spec else []


@effect
def _offer(profile: Profile, listed: Mapping[str, ToolSpec]) -> Do[ToolSpec | None]:
    if TASK not in listed or profile.depth >= profile.max_depth:
        return None
    catalog = service(Catalog)
    can_read = "read" in (yield from catalog.tools())
    agents = [
        each for each in subagents((yield from catalog.agents())) if can_read or each != EXPLORE
    ]
    allowed = [each for each in agents if verdict(profile.rules, task_access(each)) != "deny"]
    return evolve(listed[TASK], description=listed[TASK].description + roster_text(allowed))


@effect
def handing_over(profile: Profile, agent: str, prompt: str) -> Do[ToolCall, RunError]:
    """The call that gives a user's prompt straight to a subagent."""
    spec = roster((yield from service(Catalog).agents())).get(agent)
    if spec is None or spec.mode == "primary":
        yield from fail(RunError(f"no subagent is named {agent!r}"))
    elif spec.refusal:
        yield from fail(RunError(spec.refusal))
    if not any(each.name == TASK for each in (yield from service(Tools).offer(profile))):
        yield from fail(RunError(f"{profile.name} cannot start a subagent: give it `task`"))
    arguments = {"description": prompt[:40], "agent": agent, "prompt": prompt}
    return ToolCall("", TASK, json.dumps(arguments, ensure_ascii=False))


def _is_busy(task: str, context: ToolContext) -> Do[bool, StoreError]:
    """Whether a job or an earlier call has given this subagent work that it has not finished."""
    now = yield from service(Sessions).view(context.view.info.id)
    places = [each.key for each in now.calls]
    ours_and_later = places[places.index(context.key) :] if context.key in places else [context.key]
    work = delegations(now).get(child_id(now.info.id, task), ())
    return any(each.key not in ours_and_later for each in work)


def _delegate(
    context: ToolContext,
    *,
    description: str = "",
    agent: str = GENERAL.name,
    prompt: str,
    task_id: str = "",
    background: bool = False,
) -> Do[ToolOutput, ToolError | RunError]:
    """Give a subagent a task. It sees only the prompt. Pass task_id to continue one. Agents:"""
    parent = context.view
    if task_id and (yield from _is_busy(task_id, context)):
        return (yield from fail(ToolError(f"Task {task_id} is busy. Send one prompt at a time.")))
    create = _tasks.create(parent, context.key, agent, prompt, task_id or None)
    if background:
        job = Spawned(context.key, label(description.strip() or prompt.strip()), agent)
        return (yield from service(Jobs).subagent(context, job, create))
    child = yield from create
    outcome = yield from catch(RunError)(_tasks.process(child))
    footer = f"\n\n[task_id: {child.rpartition('/')[2]}]"
    if not isinstance(outcome, RunError):
        return ToolOutput(outcome.text + footer, usage=outcome.usage)
    if isinstance(outcome, Paused | StoreError):
        return (yield from fail(outcome))
    said = f"\n{outcome.text}" if isinstance(outcome, StepLimit) else ""
    usage = (yield from service(Sessions).view(child)).usage
    return ToolOutput(f"The subagent failed: {outcome}{said}{footer}", is_error=True, usage=usage)


# Repeatable, because a second run finds the child of the first and goes on with it.
_plain = tool(_delegate, name=TASK, repeatable=True, needs=_needs)
task = evolve(_plain, spec=evolve(_plain.spec, delegates=True), offer=_offer)
