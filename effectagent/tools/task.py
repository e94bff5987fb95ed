"""`task`: hand work to a subagent."""

from __future__ import annotations

from itertools import takewhile

from attrs import evolve

from effectagent.domain import (
    Access,
    Paused,
    RunError,
    StepLimit,
    StoreError,
    ToolError,
)
from effectagent.kernel import Do, catch, fail, service
from effectagent.rules.profiles import GENERAL, TASK, child_id, roster, task_access, task_of
from effectagent.services import Catalog, Sessions, Tasks, ToolContext, ToolOutput
from effectagent.tools.function import tool

_tasks = service(Tasks)


def _needs(agent: str) -> Do[list[Access]]:
    spec = roster((yield from service(Catalog).agents())).get(agent)
    return [task_access(spec)] if spec else []


def _delegate(
    context: ToolContext,
    *,
    description: str = "",
    agent: str = GENERAL.name,
    prompt: str,
    task_id: str = "",
) -> Do[ToolOutput, ToolError | RunError]:
    """Give a subagent a task. It sees only the prompt. Pass task_id to continue one. Agents:"""
    parent = context.view
    earlier = takewhile(lambda other: other.key != context.key, parent.calls)
    # Those before a call that runs alone have ended.
    alone = {name for name, spec in parent.briefing.by_name.items() if not spec.concurrent}
    beside = takewhile(lambda other: other.call.name not in alone, reversed(list(earlier)))
    busy = (child_id(parent.info.id, task_of(each) or "") for each in beside if not each.result)
    if task_id and child_id(parent.info.id, task_id) in busy:
        return (yield from fail(ToolError(f"Task {task_id} is busy. Send one prompt at a time.")))
    child = yield from _tasks.create(parent, context.key, agent, prompt, task_id or None)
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
