"""`job`: look after what `bash` and `task` have started in the background."""

from __future__ import annotations

from typing import Annotated, Literal

from effectagent.domain import RunError, ToolError
from effectagent.features.function_tools.function import tool
from effectagent.features.jobs.services import Jobs, JobTool
from effectagent.features.jobs.state import JOB, JOB_SUMMARY
from effectagent.kernel import Do, fail, service
from effectagent.services import ToolContext, ToolOutput

_MAX_SECONDS = 3600


@tool(name=JOB, description=JOB_SUMMARY, repeatable=True, polling=True, read_only=True)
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


job = JobTool(_job.spec, _job.run, check=_job.check)
