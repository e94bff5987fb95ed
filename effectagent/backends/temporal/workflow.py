"""One workflow a session, which has it stepped until it ends. Its id ends with the session's.

Only ids and small statuses cross the history. Running workflows replay this code, so any change
to the commands that it issues needs `workflow.patched`. Keep anyio out: it does not replay.
"""

import asyncio
from collections.abc import Collection
from contextlib import suppress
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
    background: tuple[str, ...] = ()  # The subagents that work beside the session's own steps.
    patience: float | None = None  # Seconds until a call that waits for one of those gives up.
    alarm: float | None = None  # Seconds until a sleep or a deadline of a paused program ends.


# The sandbox would import the whole package again for each workflow.
@workflow.defn(name="effectagent.session", sandboxed=False)
class SessionWorkflow:
    def __init__(self) -> None:
        self._woken = self._waiting = False
        self._background = _Background()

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
        try:
            return await self._run(job)
        except (Exception, asyncio.CancelledError):
            await self._background.keep_only(())
            raise

    async def _run(self, job: Job) -> str:
        stalled: set[str] = set()  # Subagents that wait for an answer.
        background = self._background
        while True:
            if self._woken:
                self._woken, stalled = False, set()
                background.wake()
            stalled.update(background.collect())
            long = workflow.info().get_current_history_length() > _MAX_EVENTS
            if long and not (stalled or background.running):
                workflow.continue_as_new(job)
            progress = await _advance(job)
            await background.keep_only(progress.background)
            background.start(job, progress, stalled)
            elsewhere = {*stalled, *progress.background}
            if children := [child for child in progress.children if child not in elsewhere]:
                stalled.update(await _delegate(job, children, progress.concurrency))
            elif progress.state == "going" or self._woken:
                continue
            elif background.running:
                with suppress(TimeoutError):
                    await workflow.wait_condition(
                        lambda: self._woken or background.has_news(), timeout=progress.patience
                    )
            elif progress.state == "ended" or (workflow.info().parent and not progress.alarm):
                return progress.state  # Only the root waits, so there is one workflow to wake.
            else:
                self._waiting = True
                with suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._woken, timeout=progress.alarm)
                self._waiting = False


class _Background:
    """The workflows of background subagents. With none, it issues no command."""

    def __init__(self) -> None:
        self.running: dict[str, asyncio.Task[str]] = {}
        self._unsure: set[str] = set()  # They may have paused just before their answer came.
        self._turns: asyncio.Semaphore | None = None

    def start(self, job: Job, progress: Progress, stalled: Collection[str]) -> None:
        for child in progress.background:
            if child not in self.running and child not in stalled:
                self._turns = self._turns or asyncio.Semaphore(progress.concurrency)
                self._unsure.discard(child)
                self.running[child] = asyncio.create_task(_child(job, child, self._turns))

    def wake(self) -> None:
        self._unsure.update(self.running)

    def has_news(self) -> bool:
        return any(task.done() for task in self.running.values())

    def collect(self) -> list[str]:
        """Forget those that have stopped, and give the ones that wait for an answer."""
        done = [child for child, task in self.running.items() if task.done()]
        paused = [child for child in done if self.running.pop(child).result() == "paused"]
        return [child for child in paused if child not in self._unsure]

    async def keep_only(self, wanted: Collection[str]) -> None:
        unwanted = [self.running.pop(child) for child in list(self.running) if child not in wanted]
        for task in unwanted:
            task.cancel()
        if unwanted:
            await asyncio.gather(*unwanted, return_exceptions=True)


async def _child(job: Job, child: str, turns: asyncio.Semaphore) -> str:
    async with turns:
        id = workflow.info().workflow_id.removesuffix(job.session) + child
        return await workflow.execute_child_workflow(
            SessionWorkflow.run, replace(job, session=child), id=id
        )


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
    runs = [_child(job, child, turns) for child in children]
    # Every child is waited for, so that none outlives a cancelled parent.
    outcomes = await asyncio.gather(*runs, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return [child for child, state in zip(children, outcomes, strict=True) if state == "paused"]
