"""`task`: hand work to a subagent."""

from __future__ import annotations

from itertools import takewhile

from attrs import evolve

from effectagent.core.agent.profiles import GENERAL, TASK, child_id, roster, task_access, task_of
from effectagent.domain import (
    Access,
    Paused,
    RunError,
    StepLimit,
    StoreError,
    ToolError,
)
from effectagent.domain.log import Spawned
from effectagent.features.function_tools.function import tool
from effectagent.features.jobs.services import Jobs
from effectagent.features.jobs.state import children, label
from effectagent.kernel import Do, catch, fail, service
from effectagent.services import Catalog, Sessions, Tasks, ToolContext, ToolOutput

_tasks = service(Tasks)


def _needs(agent: str) -> Do[list[Access]]:
    spec = roster((yield from service(Catalog).agents())).get(agent)
    return [task_access(spec)] if spec else []


def _is_job(child: str, context: ToolContext) -> Do[bool, StoreError]:
    """Whether another call has set this child to work in the background."""
    job = children((yield from service(Sessions).view(context.view.info.id))).get(child)
    return job is not None and job.key != context.key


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
    earlier = takewhile(lambda other: other.key != context.key, parent.calls)
    # Those before a call that runs alone have ended.
    alone = {name for name, spec in parent.briefing.by_name.items() if not spec.concurrent}
    beside = takewhile(lambda other: other.call.name not in alone, reversed(list(earlier)))
    others = (*beside, *(each for turn in parent.parked for each in turn.calls))
    busy = (child_id(parent.info.id, task_of(each) or "") for each in others if not each.result)
    named = child_id(parent.info.id, task_id)
    if task_id and (named in busy or (yield from _is_job(named, context))):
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
task = evolve(_plain, spec=evolve(_plain.spec, delegates=True))
