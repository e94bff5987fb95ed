"""Subagents, each in a session of its own, and `task`, the tool that hands work to one."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from attrs import evolve

from effectagent import deny, domain, services, tool
from effectagent.domain import Access, AgentSpec, Profile, RunError, ToolError, ToolSpec, View
from effectagent.domain.log import Ended, Replied, Spawned, Started
from effectagent.features.jobs.services import Jobs, label
from effectagent.features.refusals import rejected
from effectagent.kernel import Do, catch, effect, is_failure, mistake, service
from effectagent.rules import (
    Prompting,
    answer_of,
    child_id,
    configuring,
    delegations,
    estimate,
    verdict,
)
from effectagent.services import Catalog, Sessions, Store, ToolContext, ToolOutput, holding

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
_ROSTER_TOKENS = 3000
_sessions, _store, _catalog = service(Sessions), service(Store), service(Catalog)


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


def _access(spec: AgentSpec) -> Access:
    alias = RESERVED[1] if spec is GENERAL else ""
    return Access(TASK, spec.name, "ask" if spec.url else "allow", alias=alias)


def _named(agent: str) -> Do[AgentSpec | None]:
    return roster((yield from _catalog.agents())).get(agent)


class Subagents:
    """A child's id follows from the call that made it, so making it twice makes one."""

    @effect
    def create(
        self, parent: View, key: str, agent: str, prompt: str, child: str | None = None
    ) -> Do[str, ToolError | domain.StoreError]:
        above, spec = parent.profile, (yield from _named(agent))
        if spec is None or spec.mode == "primary":
            names = ", ".join(spec.name for spec in subagents((yield from _catalog.agents()))[:50])
            raise ToolError(f"No subagent is named {agent!r}. Use: {names}.")
        if above.depth >= above.max_depth:
            raise ToolError("Subagents cannot nest deeper. Do this yourself.")
        if not prompt.strip():
            raise ToolError("The prompt is empty. Say what it should do.")

        session = child_id(parent.info.id, child or f"t{key}")
        if child is None:
            yield from _sessions.create(session, title=prompt, parent=parent.info)
        view = yield from catch(domain.SessionNotFound)(_sessions.view(session))
        is_ours = isinstance(view, View) and view.info.parent == parent.info.id
        if not isinstance(view, View) or not is_ours or (child and not view.source.session):
            raise ToolError(f"You have no task {child!r}. Leave task_id out.")
        if view.length and (name := view.profile.name) != spec.name:
            raise ToolError(f"Task {child} belongs to the agent {name!r}. Name that one.")

        profile = yield from service(services.Profiles).resolve(spec, above, child=True)
        if spec.tools is None:  # Only one that names `task` may delegate in turn.
            profile = evolve(profile, disallowed_tools=(*profile.disallowed_tools, TASK))
        # A user's message that is handed on as it is takes its pictures along.
        said = (item.message for item in parent.history if item.id in parent.requests)
        same = [it for it in said if isinstance(it, domain.UserMessage) and it.text == prompt]
        message = same[-1] if same else domain.UserMessage(prompt)
        opening = Prompting(profile, f"u{key}", message, rejected=rejected(view, profile.model))
        # When the call runs again, only the rules may have changed.
        again = yield from _store.get(session, opening.id)
        if entries := configuring(view, profile) if again else opening(view):
            yield from holding(_sessions, session, _sessions.append(session, entries))
        return session

    @effect
    def process(self, child: str) -> Do[domain.Answer, RunError]:
        view = yield from _sessions.view(child)
        if view.profile.remote:
            return (yield from holding(_sessions, child, _call_remote(view)))
        try:
            return (yield from service(services.Loop).run(child))
        except Exception as bug:  # It would have ended a run of its own, so it is no tool's error.
            if not is_failure(bug):
                mistake(bug)
            raise


@effect
def _call_remote(view: View) -> Do[domain.Answer, Any]:
    """Mirror the call in the child's log, so that it too is made at most once."""
    if view.answer is not None:
        return answer_of(view)
    if view.failure:
        raise view.failure
    session, request = view.info.id, view.history[-1]
    if (yield from _store.get(session, mark := f"s{request.id}")):
        raise RunError("interrupted: the remote agent may or may not have done the work")
    spec = roster((yield from _catalog.agents()))[view.profile.name]
    view = yield from _sessions.append(session, {mark: Started(request.id)})
    yield from _store.sync()
    try:
        text = yield from service(services.Remote).call(spec, request.message.text, session)
    except ToolError as error:
        yield from _sessions.append(session, {f"end{view.length}": Ended(RunError(error.message))})
        raise RunError(error.message) from None
    reply = domain.Reply(domain.AssistantMessage(text if text.strip() else "(no text)"))
    entry = {f"a{view.replies + 1}": Replied(reply, view.length)}
    return answer_of((yield from _sessions.append(session, entry)))


@effect
def handing_over(profile: Profile, agent: str, prompt: str) -> Do[domain.ToolCall, RunError]:
    """The call that gives a user's prompt straight to a subagent."""
    if (spec := (yield from _named(agent))) is None or spec.mode == "primary":
        raise RunError(f"no subagent is named {agent!r}")
    if spec.refusal:
        raise RunError(spec.refusal)
    if not any(each.name == TASK for each in (yield from service(services.Tools).offer(profile))):
        raise RunError(f"{profile.name} cannot start a subagent: give it `task`")
    arguments = {"description": prompt[:40], "agent": agent, "prompt": prompt}
    return domain.ToolCall("", TASK, json.dumps(arguments, ensure_ascii=False))


def _needs(agent: str) -> Do[list[Access], ToolError]:
    if (spec := (yield from _named(agent))) and spec.refusal:
        raise ToolError(spec.refusal)
    return [_access(spec)] if spec else []


# Repeatable, because a second run finds the child of the first and goes on with it.
@tool(name=TASK, repeatable=True, needs=_needs)
def _task(
    context: ToolContext,
    *,
    description: str = "",
    agent: str = GENERAL.name,
    prompt: str,
    task_id: str = "",
    background: bool = False,
) -> Do[ToolOutput, ToolError | RunError]:
    """Give a subagent a task. It sees only the prompt. Pass task_id to continue one. Agents:"""
    if task_id:  # A job or an earlier call may have given it work that it has not finished.
        now = yield from _sessions.view(context.view.info.id)
        at = now.turn.index(context.key)
        ours_and_later = [context.key] if at is None else [each.key for each in now.calls[at:]]
        work = delegations(now).get(child_id(now.info.id, task_id), ())
        if any(each.key not in ours_and_later for each in work):
            raise ToolError(f"Task {task_id} is busy. Send one prompt at a time.")
    tasks = service(services.Tasks)
    create = tasks.create(context.view, context.key, agent, prompt, task_id or None)
    if background:
        job = Spawned(context.key, label(description.strip() or prompt.strip()), agent)
        return (yield from service(Jobs).subagent(context, job, create))
    child = yield from create
    footer = f"\n\n[task_id: {child.rpartition('/')[2]}]"
    try:
        answer = yield from tasks.process(child)
    except (domain.Paused, domain.StoreError):
        raise
    except RunError as error:
        said = f"\n{error.text}" if isinstance(error, domain.StepLimit) else ""
        usage = (yield from _sessions.view(child)).usage
        return ToolOutput(f"The subagent failed: {error}{said}{footer}", is_error=True, usage=usage)
    return ToolOutput(answer.text + footer, usage=answer.usage)


@effect
def _offer(profile: Profile, listed: Mapping[str, ToolSpec]) -> Do[ToolSpec | None]:
    if TASK not in listed or profile.depth >= profile.max_depth:
        return None
    can_read = "read" in (yield from _catalog.tools())
    agents = [it for it in subagents((yield from _catalog.agents())) if can_read or it != EXPLORE]
    agents = [each for each in agents if verdict(profile.rules, _access(each)) != "deny"]
    for length in (300, 75, 0):  # A long list gets shorter descriptions.
        notes = ((spec.name, " ".join(spec.description.split())[:length]) for spec in agents)
        text = "".join(f"\n- {name}: {note}".removesuffix(": ") for name, note in notes)
        if estimate(text) <= _ROSTER_TOKENS:
            break
    return evolve(listed[TASK], description=listed[TASK].description + text)


task = evolve(_task, spec=evolve(_task.spec, delegates=True), offer=_offer)
