"""The event loop's longest stall: `python -m tests.benchmarks.stalls [postgres] [freeze]`.

200 sessions take steps, each with a model that needs 0.25 to 0.75 s. Beside them, one session gets
a result of 5 MB, searches it, and writes a file under a checkpoint, and a reader reads all that.
Then another process locks the database for 3 s.

A task that sleeps for a millisecond at a time measures how late it is woken. That is `wall_ms`.
`stall_ms` leaves out the time that Linux kept the loop's thread waiting for a core, so other
programs disturb it less. The loop's own work counts, as does any wait for a thread, lock or disk.
`gc_ms` is the longest pass of Python's garbage collector, which `freeze` spares the loaded modules.
"""

import gc
import json
import os
import random
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import anyio

from effectagent import Agent, allow, defaults, open_runtime, tool
from effectagent.kernel import provide
from effectagent.layers import checkpoints
from effectagent.services import Model
from effectagent.testing import FunctionModel, call
from tests.benchmarks.recall import log_text
from tests.servers import Postgres

SESSIONS = 200
FILES = 2000
LOCKER = """
import sqlite3, sys, time
if "://" in sys.argv[1]:
    import psycopg
    db = psycopg.connect(sys.argv[1])
    db.execute("LOCK effectagent_sessions")
else:
    db = sqlite3.connect(sys.argv[1], timeout=30, isolation_level=None)
    db.execute("BEGIN IMMEDIATE")
time.sleep(3)
"""
HEAVY = {
    "a 5 MB result": call("dump"),
    "the first recall": call("recall", query="walrus"),
    "a checkpoint": call("write", path="new.txt", content="New."),
}


def clocks(schedstat):
    """The time, without and with the waits for a core."""
    queued, now = int(os.pread(schedstat.fileno(), 99, 0).split()[1]) / 1e9, time.perf_counter()
    return now - queued, now


async def measure(folder, db):
    text, chance = log_text(5), random.Random(1)
    phase, stalls, steps, passes = "starting", {}, {}, {}

    @tool(read_only=True)
    async def count(n: int) -> int:
        """Add one."""
        return n + 1

    @tool(read_only=True)
    async def dump() -> str:
        """Give the log."""
        return text

    async def reply(request):
        last = request.messages[-1]
        if request.source.session == "heavy":
            assert not getattr(last, "is_error", False), last.text
            return HEAVY.get(last.text, "Done.")
        await anyio.sleep(chance.uniform(0.25, 0.75))
        steps[phase] = steps.get(phase, 0) + 1
        return "Done." if phase == "ending" else call("count", n=len(request.messages))

    async def watch():
        with open("/proc/thread-self/schedstat", "rb") as file:
            before = clocks(file)
            while True:
                await anyio.sleep(0.001)
                now = clocks(file)
                late = [end - start - 0.001 for start, end in zip(before, now, strict=True)]
                stalls[phase], before = list(map(max, late, stalls.get(phase, late))), now

    def collecting(moment, _):
        if moment == "start":
            passes[None] = time.thread_time()
        else:
            passes[phase] = max(passes.get(phase, 0), time.thread_time() - passes[None])

    async def beside(delay):
        await anyio.sleep(delay)
        (await runtime.run(agent.ask("Count."))).unwrap()

    agent = Agent("test/model", tools=[count, dump, "write"], permissions=[allow("write")])
    interpreter = defaults(workspace=folder / "work", db=db).add(
        provide(Model).value(FunctionModel(reply)), checkpoints(folder / "checkpoints")
    )
    async with open_runtime(interpreter) as runtime, anyio.create_task_group() as watching:
        (await runtime.run(agent.ask("Warm up.", session="heavy"))).unwrap()
        if "freeze" in sys.argv:
            gc.freeze()
        gc.callbacks.append(collecting)
        watching.start_soon(watch)
        async with anyio.create_task_group() as group:
            for n in range(SESSIONS):
                group.start_soon(beside, n / SESSIONS)
            await anyio.sleep(1.5)
            phase = "nothing else"
            await anyio.sleep(2)
            for phase in HEAVY:
                (await runtime.run(agent.ask(phase, session="heavy"))).unwrap()
            phase = "a reader of those"
            assert [event async for event in runtime.events("heavy")]
            phase = "a held lock"
            await anyio.run_process([sys.executable, "-c", LOCKER, db])
            await anyio.sleep(1)
            phase = "ending"
        watching.cancel_scope.cancel()
    for name, (stall, wall) in stalls.items():
        figures = {"beside": name, "stall_ms": round(1000 * stall), "wall_ms": round(1000 * wall)}
        figures |= {"gc_ms": round(1000 * passes.get(name, 0)), "steps": steps.get(name, 0)}
        print(json.dumps(figures | {"load": round(os.getloadavg()[0])}))


def main():
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for n in range(FILES):
            (path := folder / f"work/{n % 50}/{n}.py").parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"number = {n}\n" * 100)
        on_postgres = "postgres" in sys.argv
        db = stack.enter_context(Postgres()).url() if on_postgres else str(folder / "sessions.db")
        anyio.run(measure, folder, db)


if __name__ == "__main__":
    main()
