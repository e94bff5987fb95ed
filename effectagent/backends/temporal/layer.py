"""Running sessions on a fleet: a layer for the client, and the worker. The agent stays as it is."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from returns.result import Failure, Result, Success

from effectagent import Agent
from effectagent.backends.runtimes.live import open_runtime
from effectagent.domain import RunError, View
from effectagent.extras import require
from effectagent.kernel import Interpreter, Layer

if TYPE_CHECKING:
    from effectagent import Workflow

Served: TypeAlias = "Agent[Any] | Workflow[..., Any, Any]"
_LOST_AFTER = 3, 86_400

D = TypeVar("D")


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
    served: Agent[D] | Served | Sequence[Served],
    interpreter: Interpreter,
    address: str,
    *,
    deps: Callable[[View], D | Awaitable[D]] | None = None,
    slots: int = 100,
    ready: Callable[[], object] = lambda: None,
) -> Result[None, RunError]:
    """Be a worker until cancelled. It returns only if it cannot work, with the reason.

    Args:
        served: An agent, a workflow, or a list of them, each with a name of its own. An agent
            supplies tools and subagents. The model, rules and limits are each client's.
        deps: Makes the dependencies for a session, since a client's never leave its process. It
            may be async, and can tell sessions apart by `view.info.owner` or their labels.
        slots: How many sessions it steps at once.
        ready: Called once the store and Temporal have answered.
    """
    require("temporal")
    from effectagent.backends.temporal.worker import check_store, code_of, serve
    from effectagent.features.workflows.workflow import serving

    if slots < 1:
        raise ValueError(f"slots must be at least 1, not {slots}")
    members = list(served) if isinstance(served, Sequence) else [served]
    if len({each.name for each in members}) < max(len(members), 1):
        raise ValueError("a worker serves one or more agents and workflows, with different names")
    agents = [each for each in members if isinstance(each, Agent)]
    if any(each.deps for each in agents) != (deps is not None):
        raise TypeError("a worker takes deps= if an agent of its declares deps=, and only then")
    layers = serving(*(each for each in members if not isinstance(each, Agent)))
    async with open_runtime(interpreter.add(*layers)) as runtime:
        if isinstance(checked := await runtime.run(check_store()), Failure):
            return checked
        try:
            await serve(runtime, partial(code_of, agents, deps), address, slots, ready)
        except RunError as error:
            return Failure(error)
    return Success(None)
