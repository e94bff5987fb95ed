"""The worker: hosts the workflow, and runs its one activity on the anyio runtime."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from datetime import timedelta

import anyio
from returns.result import Failure
from temporalio import activity
from temporalio.client import AsyncActivityCancelledError
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Worker

from effectagent.backends.runtimes.live import Runtime
from effectagent.backends.temporal.client import ANOTHER_STORE, connect
from effectagent.backends.temporal.workflow import ADVANCE, Progress, SessionWorkflow
from effectagent.domain import RunError, SessionNotFound, StoreError
from effectagent.kernel import Effect

Advance = Callable[[str, Callable[[], bool]], Effect[Progress, StoreError]]

_BEAT = timedelta(seconds=1)  # A cancellation arrives as the reply to a heartbeat.
_GRACE = timedelta(seconds=25)
_QUIET = ApplicationErrorCategory.BENIGN  # Or the SDK logs a traceback.
_log = logging.getLogger("effectagent")


async def serve(
    runtime: Runtime, advance: Advance, address: str, slots: int, ready: Callable[[], object]
) -> None:
    """Work until cancelled, then let the steps that are under way end. Raises `RunError`."""

    @activity.defn(name=ADVANCE)
    async def advancing(session: str) -> Progress:
        await _confirm()
        beating = asyncio.create_task(_beat())
        try:
            outcome = await runtime.run(advance(session, activity.is_worker_shutdown))
        finally:
            beating.cancel()
        if not isinstance(outcome, Failure):
            return outcome.unwrap()
        error = outcome.failure()
        _log.warning("session %s: %s", session, error)
        hopeless = isinstance(error, SessionNotFound)
        raise ApplicationError(
            ANOTHER_STORE if hopeless else "a worker cannot use the store: see its log",
            type=type(error).__name__,
            non_retryable=hopeless,
            category=_QUIET,
        )

    client, queue = await connect(address)
    worker = Worker(
        client,
        task_queue=queue,
        workflows=[SessionWorkflow],
        activities=[advancing],
        max_concurrent_activities=slots,
        # Each open poll of a frozen worker swallows one attempt, until its heartbeat is missed.
        max_concurrent_activity_task_polls=2,
        max_heartbeat_throttle_interval=_BEAT,
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=3),
        graceful_shutdown_timeout=_GRACE,
    )
    running = asyncio.create_task(worker.run())
    try:
        ready()
        await asyncio.shield(running)
    except RuntimeError as error:
        raise RunError(f"the worker stopped: {error.__cause__ or error}") from None
    finally:
        with anyio.CancelScope(shield=True):
            await worker.shutdown()


async def _confirm() -> None:
    """A worker that thaws finds attempts long given up, which must not take a session back."""
    attempt = activity.client().get_async_activity_handle(task_token=activity.info().task_token)
    try:
        await attempt.heartbeat()
    except AsyncActivityCancelledError:
        activity.heartbeat()
        await anyio.sleep_forever()  # Until the SDK hears it too, and cancels this task.
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            raise ApplicationError("given up", category=_QUIET) from None


async def _beat() -> None:
    while True:
        await asyncio.sleep(_BEAT.total_seconds() / 2)
        activity.heartbeat()
