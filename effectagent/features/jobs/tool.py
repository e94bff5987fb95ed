"""`job`: look after what `bash` and `task` have started in the background."""

from collections.abc import Mapping
from typing import Annotated, Literal

from attrs import evolve

from effectagent import tool
from effectagent.domain import Profile, RunError, ToolError, ToolSpec
from effectagent.features.jobs.endings import JOB
from effectagent.features.jobs.services import STARTERS, SUMMARY, Jobs
from effectagent.kernel import Do, effect, fail, service
from effectagent.services import ToolContext, ToolOutput

_MAX_SECONDS = 3600


@tool(name=JOB, description=SUMMARY, repeatable=True, polling=True, read_only=True)
def _job(
    context: ToolContext,
    id: str = "",
    action: Literal["read", "wait", "stop"] = "read",
    timeout: Annotated[float, "seconds"] = 120,
) -> Do[ToolOutput, ToolError | RunError]:
    if not timeout >= 0:
        yield from fail(ToolError("timeout must be a number of seconds, 0 or more."))
    seconds = min(timeout, _MAX_SECONDS)
    return (yield from service(Jobs).act(context.view.info.id, id.strip(), action, seconds))


@effect
def _offer(profile: Profile, listed: Mapping[str, ToolSpec]) -> ToolSpec | None:
    """Whoever can start a job can look after it, so no list of tools has to name this one."""
    return _job.spec if listed.keys() & {JOB, *STARTERS} else None


job = evolve(_job, offer=_offer)
