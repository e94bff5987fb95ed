"""Reaching Temporal, and what a client asks of a session's workflow."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any, Concatenate, Literal, ParamSpec, TypeAlias

import anyio
from attrs import define, field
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

P = ParamSpec("P")
Handle: TypeAlias = WorkflowHandle[Any, Any]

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


def _remote(
    method: Callable[Concatenate["Workflows", Handle, P], Awaitable[T]],
) -> Callable[Concatenate["Workflows", str, P], Effect[T | None, RunError]]:
    """Make a method take a session for its workflow's handle. It gives None if there is none."""

    async def calling(self: "Workflows", session: str, /, *args: P.args, **named: P.kwargs) -> Any:
        try:
            if not hasattr(self, "client"):
                self.client, self.queue = await connect(self.address)
            handle = self.client.get_workflow_handle(f"{self.queue}:{session}")
            return await method(self, handle, *args, **named)
        except TemporalError as error:  # Such as an outage, or a query to a worker that stalls.
            if isinstance(error, RPCError) and error.status == RPCStatusCode.NOT_FOUND:
                return None
            problem = f"Temporal at {self.address} failed ({error})"
            raise RunError(f"{problem}: resume when it is back") from None

    return effect(calling)


@define
class Workflows:
    """The workflows of one task queue, by session. Connects at first use."""

    address: str
    lost_after: float
    client: Client = field(init=False)
    queue: str = field(init=False)

    @_remote
    async def state(self, handle: Handle) -> Literal["running", "stopping"] | None:
        """A workflow that only waits for answers gives None, like one that does not exist."""
        described = await handle.describe(rpc_timeout=_PATIENCE)
        raw = described.raw_description
        if described.close_time:
            return None
        if raw.workflow_extended_info.cancel_requested:
            return "stopping"
        work = raw.pending_activities or raw.pending_children
        return "running" if work or raw.HasField("pending_workflow_task") else None

    @_remote
    async def start(self, handle: Handle) -> None:
        """Start the workflow, or wake the one that is running."""
        await self.client.start_workflow(
            SessionWorkflow.run,
            Job(handle.id.removeprefix(f"{self.queue}:"), self.lost_after),
            id=handle.id,
            task_queue=self.queue,
            start_signal="wake",
            rpc_timeout=_PATIENCE,
        )

    @_remote
    async def tell(self, handle: Handle, verb: str, *args: object) -> Any:
        """`signal`, `query`, `cancel` or `terminate`, the last of which needs no worker."""
        return await getattr(handle, verb)(*args, rpc_timeout=_PATIENCE)

    @_remote
    async def ending(self, handle: Handle) -> str | None:
        """Wait for the workflow to close. Gives why, if that was before the session's end."""
        try:
            await handle.result()
        except WorkflowFailureError as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            if isinstance(cause, ApplicationError):
                return cause.message
            return f"the run's workflow {_ENDINGS.get(type(cause), 'failed')}: resume to go on"
        return None

    @_remote
    async def obstacle(self, handle: Handle) -> str | None:
        """What keeps a running workflow from moving, if that is known."""
        request = DescribeTaskQueueRequest(
            namespace=self.client.namespace,
            task_queue=TaskQueue(name=self.queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        if not (await self.client.workflow_service.describe_task_queue(request)).pollers:
            return f"no worker serves the Temporal queue {self.queue}: start `effectagent worker`"
        described = await handle.describe(rpc_timeout=_PATIENCE)
        for pending in described.raw_description.pending_activities:
            if pending.last_failure.HasField("application_failure_info"):
                return f"trying again, since {pending.last_failure.message}"
        return None
