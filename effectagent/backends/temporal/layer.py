"""Running sessions on a fleet: a layer for the client, and the worker. The agent stays as it is."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial

from returns.result import Failure, Result, Success

from effectagent.backends.runtimes.live import open_runtime
from effectagent.domain import RunError, View
from effectagent.extras import require
from effectagent.facade.agent import Agent
from effectagent.facade.running import D
from effectagent.kernel import Interpreter, Layer

__all__ = ["temporal", "work"]

_LOST_AFTER = 3, 86_400


def temporal(address: str, *, lost_after: float = 20) -> Layer:
    """Run each session as a Temporal workflow, on workers that share this interpreter's store.

    Args:
        address: HOST:PORT, or HOST:PORT/QUEUE to keep several fleets apart.
        lost_after: Seconds that a worker may be silent before another takes its sessions over.
    """
    require("temporal")
    from effectagent.backends.temporal.remote_loop import dispatching

    if not _LOST_AFTER[0] <= lost_after <= _LOST_AFTER[1]:
        raise ValueError("lost_after must be from {} to {} seconds".format(*_LOST_AFTER))
    return dispatching(address, lost_after)


async def work(
    agent: Agent[D],
    interpreter: Interpreter,
    address: str,
    *,
    deps: Callable[[View], D | Awaitable[D]] | None = None,
    slots: int = 100,
    ready: Callable[[], object] = lambda: None,
) -> Result[None, RunError]:
    """Be a worker until cancelled. It returns only if it cannot work, with the reason.

    Args:
        agent: Supplies tools and subagents. The model, rules and limits are each client's.
        deps: Makes the dependencies for a session, since a client's never leave its process. It
            may be async, and can tell sessions apart by `view.info.owner` or their labels.
        slots: How many sessions it steps at once.
        ready: Called once the store and Temporal have answered.
    """
    require("temporal")
    from effectagent.backends.temporal.stepping import advance, check_store
    from effectagent.backends.temporal.worker import serve

    if slots < 1:
        raise ValueError(f"slots must be at least 1, not {slots}")
    if (agent.deps is None) != (deps is None):
        raise TypeError("a worker takes deps= if its agent declares deps=, and only then")
    async with open_runtime(interpreter.add(agent.layer)) as runtime:
        if isinstance(checked := await runtime.run(check_store()), Failure):
            return checked
        try:
            await serve(runtime, partial(advance, deps=deps), address, slots, ready)
        except RunError as error:
            return Failure(error)
    return Success(None)
