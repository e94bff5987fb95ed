"""`task`: hand work to a subagent."""

import json
from collections.abc import Mapping

from attrs import evolve

from effectagent import tool
from effectagent.domain import (
    Access,
    Paused,
    Profile,
    RunError,
    StepLimit,
    StoreError,
    ToolCall,
    ToolError,
    ToolSpec,
)
from effectagent.domain.log import Spawned
from effectagent.features.jobs.services import Jobs, label
from effectagent.features.subagents.roster import (
    EXPLORE,
    GENERAL,
    TASK,
    roster,
    roster_text,
    subagents,
    task_access,
)
from effectagent.kernel import Do, catch, effect, fail, service
from effectagent.rules import child_id, delegations, verdict
from effectagent.services import Catalog, Sessions, Tasks, ToolContext, ToolOutput, Tools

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
