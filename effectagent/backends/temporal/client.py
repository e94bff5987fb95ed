"""Reaching Temporal, and what a client asks of a session's workflow."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any, Literal, TypeAlias

import anyio
from attrs import define
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowFailureError, WorkflowHandle
from temporalio.envconfig import ClientConfig
from temporalio.exceptions import ApplicationError, CancelledError, TemporalError, TerminatedError
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.service import RPCError, RPCStatusCode

from effectagent.backends.temporal.workflow import Job, SessionWorkflow
from effectagent.domain import RunError
from effectagent.kernel import Effect, effect
from effectagent.kernel.effects import T

State: TypeAlias = Literal["idle", "running", "stopping"]

ANOTHER_STORE = "a worker's store lacks this run: give the workers and the client the same database"
_ADDRESS = re.compile(r"([\w.-]+|\[[\da-fA-F:.]+\])(?::(\d{1,5}))?(?:/([\w.-]{1,100}))?")
_CONNECT_SECONDS = 10
_PATIENCE = timedelta(seconds=30)
_ENDINGS: dict[type, str] = {CancelledError: "was cancelled", TerminatedError: "was terminated"}


def silence_sdk() -> None:
    """Its core logs to standard output, where a command prints its answer."""
    Runtime.set_default(
        Runtime(telemetry=TelemetryConfig(logging=None)), error_if_already_set=False
    )


async def connect(address: str) -> tuple[Client, str]:
    """The client and the task queue. Raises `RunError`."""
    if not (parts := _ADDRESS.fullmatch(address.strip())):
        raise RunError("a Temporal address is HOST:PORT or HOST:PORT/QUEUE, as localhost:7233")
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        raise RunError("Temporal's SDK needs asyncio, so it cannot run under trio") from None
    server = f"{parts[1]}:{parts[2] or 7233}"
    try:
        with anyio.fail_after(_CONNECT_SECONDS):
            # The namespace, TLS and a key come from the SDK's usual variables and file.
            config = ClientConfig.load_client_connect_config()
            config["target_host"] = server
            client = await Client.connect(**config)
            request = DescribeNamespaceRequest(namespace=client.namespace)
            await client.workflow_service.describe_namespace(request)
    except RPCError as error:
        raise RunError(f"Temporal at {server} refused: {error.message}") from None
    except (RuntimeError, ValueError, OSError) as error:
        reason = [*re.findall(r'message: "([^"]+)"', str(error)), str(error)][0] or "no answer"
        raise RunError(f"cannot reach Temporal at {server} ({reason:.200}): is it up?") from None
    return client, parts[3] or "effectagent"


@define
class Workflows:
    """The workflows of one task queue, by session. Connects at first use."""

    address: str
    lost_after: float
    _connection: tuple[Client, str] | None = None

    def state(self, session: str) -> Effect[State, RunError]:
        """A workflow that only waits for answers is idle, like one that does not exist."""

        async def state(client: Client, queue: str) -> State:
            described = await self._handle(session).describe(rpc_timeout=_PATIENCE)
            raw = described.raw_description
            if described.close_time:
                return "idle"
            if raw.workflow_extended_info.cancel_requested:
                return "stopping"
            work = raw.pending_activities or raw.pending_children
            return "running" if work or raw.HasField("pending_workflow_task") else "idle"

        return self._call(state).map(lambda found: found or "idle")

    def start(self, session: str) -> Effect[object, RunError]:
        """Start the workflow, or wake the one that is running."""
        return self._call(
            lambda client, queue: client.start_workflow(
                SessionWorkflow.run,
                Job(session, self.lost_after),
                id=f"{queue}:{session}",
                task_queue=queue,
                start_signal="wake",
                rpc_timeout=_PATIENCE,
            )
        )

    def wake(self, session: str) -> Effect[None, RunError]:
        wake = SessionWorkflow.wake
        return self._call(lambda *_: self._handle(session).signal(wake, rpc_timeout=_PATIENCE))

    def cancel(self, session: str) -> Effect[None, RunError]:
        return self._call(lambda *_: self._handle(session).cancel(rpc_timeout=_PATIENCE))

    def terminate(self, session: str) -> Effect[None, RunError]:
        """End the workflow at once, with no need of a worker."""
        return self._call(lambda *_: self._handle(session).terminate(rpc_timeout=_PATIENCE))

    def is_waiting(self, session: str) -> Effect[bool | None, RunError]:
        query = SessionWorkflow.waiting
        return self._call(lambda *_: self._handle(session).query(query, rpc_timeout=_PATIENCE))

    def ending(self, session: str) -> Effect[str | None, RunError]:
        """Wait for the workflow to close. Gives why, if that was before the session's end."""

        async def ending(*_: object) -> str | None:
            cause: BaseException
            try:
                await self._handle(session).result()
            except WorkflowFailureError as error:
                cause = error
            else:
                return None
            while cause.__cause__:
                cause = cause.__cause__
            if isinstance(cause, ApplicationError):
                return cause.message
            return f"the run's workflow {_ENDINGS.get(type(cause), 'failed')}: resume to go on"

        return self._call(ending)

    def obstacle(self, session: str) -> Effect[str | None, RunError]:
        """What keeps a running workflow from moving, if that is known."""

        async def obstacle(client: Client, queue: str) -> str | None:
            request = DescribeTaskQueueRequest(
                namespace=client.namespace,
                task_queue=TaskQueue(name=queue),
                task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
            )
            if not (await client.workflow_service.describe_task_queue(request)).pollers:
                return f"no worker serves the Temporal queue {queue}: start `effectagent worker`"
            described = await self._handle(session).describe(rpc_timeout=_PATIENCE)
            for pending in described.raw_description.pending_activities:
                if pending.last_failure.HasField("application_failure_info"):
                    return f"trying again, since {pending.last_failure.message}"
            return None

        return self._call(obstacle)

    def _handle(self, session: str) -> WorkflowHandle[Any, Any]:
        assert self._connection
        client, queue = self._connection
        return client.get_workflow_handle(f"{queue}:{session}")

    def _call(self, call: Callable[[Client, str], Awaitable[T]]) -> Effect[T | None, RunError]:
        """None if there is no such workflow."""

        @effect
        async def calling() -> T | None:
            try:
                self._connection = self._connection or await connect(self.address)
                return await call(*self._connection)
            except RPCError as error:
                if error.status == RPCStatusCode.NOT_FOUND:
                    return None
                problem = f"Temporal at {self.address} failed ({error.message})"
                raise RunError(f"{problem}: resume when it is back") from None
            except TemporalError as error:  # Such as a query to a worker that has stalled.
                problem = f"Temporal at {self.address} failed ({error})"
                raise RunError(f"{problem}: resume to go on") from None

        return calling()
