"""`spawn` behaves alike on asyncio, on trio and in the simulation."""

import math
from contextlib import contextmanager
from typing import Protocol

import anyio
import pytest

from effectagent import run, run_pure
from effectagent.kernel import Interpreter, effect, ensuring, fail, provide, sleep, succeed
from effectagent.kernel.tasks import spawn, stop, wait_for_any


@pytest.fixture(params=["asyncio", "trio", "in turn", "seeded"])
def go(request):
    def go(program, *layers):
        work, interpreter = effect(program)(), Interpreter(*layers)
        if request.param in ("asyncio", "trio"):
            return anyio.run(run, work, interpreter, backend=request.param).unwrap()
        return run_pure(work, interpreter, seed=3 if request.param == "seeded" else None).unwrap()

    return go


def forever(log, name):
    return ensuring(sleep(math.inf), sleep(0.001).map(lambda _: log.append(name)))


def test_a_task_keeps_its_value_its_failure_or_its_exception_to_itself(go):
    def program():
        tasks = []
        for work in (succeed(1), fail(OSError("no")), sleep(0.001).map(lambda _: 1 / 0)):
            tasks.append((yield from spawn(work)))
            yield from wait_for_any(tasks[-1:], math.inf)
        return tasks

    value, failure, bug = go(program)
    assert value.outcome().unwrap() == 1 and str(failure.outcome().failure()) == "no"
    with pytest.raises(ZeroDivisionError):
        bug.outcome()


def test_giving_up_a_wait_leaves_the_task_and_stopping_it_waits_for_its_cleanup(go):
    log = []

    def program():
        task = yield from spawn(forever(log, "cleaned"))
        yield from wait_for_any([task], 0.002)
        log.append(task.done)
        yield from stop(task)
        log.append((task.done, task.outcome()))
        yield from stop(task)

    go(program)
    assert log == [False, "cleaned", (True, None)]


def test_tasks_end_with_the_runtime_and_before_its_resources(go):
    log = []

    class Resource(Protocol): ...

    @contextmanager
    def opened():
        yield object()
        log.append("closed")

    def nested():
        yield from spawn(forever(log, "task"))
        yield from forever(log, "task")

    def program():
        yield from spawn(effect(nested)())
        yield from sleep(0.002)

    go(program, provide(Resource).owning(opened))
    assert log == ["task", "task", "closed"]
