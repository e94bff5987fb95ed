"""Work that outlives the call which starts it, but never the runtime.

The open runtime is the scope. When it closes, it cancels every task and waits for it, and only
then closes the interpreter's resources. A task keeps its outcome, so none can fail unseen by
whoever asks for it, and none can bring down its siblings.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Generic

from returns.result import Result

from effectagent.kernel.calls import Fiber, Handle, Scheduler, service
from effectagent.kernel.combinators import attempt, fastest
from effectagent.kernel.effects import Do, Effect, Program, T, Y, effect
from effectagent.kernel.fiber import HANDLERS, fiber
from effectagent.kernel.places import COUNTER

_scheduler = service(Scheduler)


class Task(Generic[T, Y]):
    """Work that `spawn` has started. It is `done` once it has ended, in whatever way."""

    _spawned: Handle

    def __init__(self) -> None:
        self.done = False
        self._outcome: Result[T, Y] | BaseException | None = None

    def outcome(self) -> Result[T, Y] | None:
        """None while it runs, and if it was cancelled. An exception of its own is raised here."""
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    def _keep(self, inner: Effect[T, Y]) -> Do[None]:
        try:
            self._outcome = yield from attempt(inner)
        except GeneratorExit:
            raise
        except BaseException as raised:
            if (yield from _scheduler.is_cancellation(raised)):
                raise
            self._outcome = raised
        finally:
            self.done = True


def spawn(inner: Effect[T, Y]) -> Effect[Task[T, Y] | None]:
    """Start `inner` with the layers in force here. None if this runtime has no background work."""
    return Program(_spawn, (inner,), {})


def _spawn(inner: Effect[T, Y]) -> Do[Task[T, Y] | None]:
    task: Task[T, Y] = Task()
    running = fiber(effect(task._keep)(inner), (yield from HANDLERS))
    if (spawned := (yield from _scheduler.spawn(running))) is None:
        return None
    task._spawned = spawned
    return task


@effect
def starter() -> Do[Callable[[Effect[Any, Any]], Fiber]]:
    """Give a function that makes a fiber of an effect, under the layers and the place of here.

    A fiber is a generator, for `Scheduler.spawn` or for a scheduler of your own.
    """
    return partial(fiber, handlers=(yield HANDLERS), counter=(yield COUNTER))


def wait_for_any(tasks: Iterable[Task[Any, Any]], seconds: float) -> Effect[None]:
    """Wait until one of the tasks is done, or else for this long."""
    return fastest(*(task._spawned.wait() for task in tasks), _scheduler.sleep(seconds))


@effect
def stop(*tasks: Task[Any, Any]) -> Do[None]:
    """Cancel the tasks, and wait until they have cleaned up."""
    for task in tasks:
        task._spawned.cancel()
    for task in tasks:
        yield from task._spawned.wait()
