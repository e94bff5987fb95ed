"""One workflow a session, which has it stepped until it ends. Its id ends with the session's.

Only ids and small statuses cross the history. Running workflows replay this code, so any change
to the commands that it issues needs `workflow.patched`. Keep anyio out: it does not replay.
"""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Literal

from temporalio import workflow
from temporalio.common import RetryPolicy

ADVANCE = "effectagent.advance"
_MAX_EVENTS = 200
_LONGEST_STEP = timedelta(days=7)  # It is the heartbeats that notice a lost worker.
# An activity fails only with its worker or its store. What the model does ends up in the log.
_RETRIES = RetryPolicy(maximum_interval=timedelta(seconds=10), maximum_attempts=360)


@dataclass(frozen=True)
class Job:
    session: str
    lost_after: float  # Seconds with no heartbeat.


@dataclass(frozen=True)
class Progress:
    state: Literal["going", "paused", "ended"]
    children: tuple[str, ...] = ()  # The subagents that a pause waits for.
    concurrency: int = 1


# The sandbox would import the whole package again for each workflow.
@workflow.defn(name="effectagent.session", sandboxed=False)
class SessionWorkflow:
    def __init__(self) -> None:
        self._woken = self._waiting = False

    @workflow.signal
    def wake(self) -> None:
        """The store has a new message or answer, somewhere in the session's tree."""
        self._woken = True

    @workflow.query
    def waiting(self) -> bool:
        """Whether nothing in the tree can move until someone answers."""
        return self._waiting and not self._woken

    @workflow.run
    async def run(self, job: Job) -> str:
        stalled: set[str] = set()  # Subagents that wait for an answer.
        while True:
            if self._woken:
                self._woken, stalled = False, set()
            if not stalled and workflow.info().get_current_history_length() > _MAX_EVENTS:
                workflow.continue_as_new(job)
            progress = await _advance(job)
            if children := [child for child in progress.children if child not in stalled]:
                stalled.update(await _delegate(job, children, progress.concurrency))
            elif progress.state == "going" or self._woken:
                continue
            elif progress.state == "ended" or workflow.info().parent:
                return progress.state  # Only the root waits, so there is one workflow to wake.
            else:
                self._waiting = True
                await workflow.wait_condition(lambda: self._woken)
                self._waiting = False


async def _advance(job: Job) -> Progress:
    progress: Progress = await workflow.execute_activity(
        ADVANCE,
        job.session,
        result_type=Progress,
        start_to_close_timeout=_LONGEST_STEP,
        heartbeat_timeout=timedelta(seconds=job.lost_after),
        retry_policy=_RETRIES,
        cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
    )
    if workflow.cancellation_reason() is not None:  # The activity ended before it heard.
        raise asyncio.CancelledError
    return progress


async def _delegate(job: Job, children: list[str], concurrency: int) -> list[str]:
    """Run each child as far as it goes, and give those that paused."""
    turns = asyncio.Semaphore(concurrency)

    async def run(child: str) -> str:
        async with turns:
            id = workflow.info().workflow_id.removesuffix(job.session) + child
            return await workflow.execute_child_workflow(
                SessionWorkflow.run, replace(job, session=child), id=id
            )

    # Every child is waited for, so that none outlives a cancelled parent.
    outcomes = await asyncio.gather(*map(run, children), return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return [child for child, state in zip(children, outcomes, strict=True) if state == "paused"]
