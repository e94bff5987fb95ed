"""Plain functions run in threads, which must never keep the process alive."""

import asyncio
import subprocess
import sys
import time
from functools import partial

import anyio
import pytest

from effectagent.backends.runtimes.live import in_thread, run, run_sync
from effectagent.kernel import TimedOut, blocking, effect, timeout

HANGS = """
import threading
import anyio.to_thread
from effectagent import Agent, tool
from effectagent.testing import ScriptedModel, call, doubles

@tool(timeout=0.05)
def hang() -> None:
    threading.Event().wait()

async def main():
    await anyio.to_thread.run_sync(int)  # It leaves an idle thread that is no daemon.
    model = ScriptedModel(call("hang"), "Done.")
    print((await Agent(tools=[hang]).ask("Go.").run(doubles(model))).unwrap().text)

anyio.run(main)
"""


def test_the_process_exits_though_a_tool_still_hangs():
    assert subprocess.check_output([sys.executable, "-c", HANGS], timeout=120) == b"Done.\n"


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_plain_function_can_run_a_loop_of_its_own(backend):
    def work():
        return anyio.run(anyio.sleep, 0) or "slept"

    assert anyio.run(run, blocking(work), backend=backend).unwrap() == "slept"


def test_a_loop_of_quick_calls_can_be_timed_out():
    @effect
    def spin():
        while True:
            yield from blocking(int)

    assert isinstance(run_sync(timeout(spin(), 0.02)).failure(), TimedOut)


def test_calls_that_end_at_any_moment_all_report_within_the_limit():
    active, seen = [], []

    def work(number):
        active.append(number)
        seen.append(len(active))
        time.sleep(number % 5 / 10_000)
        active.remove(number)
        return number

    async def main():
        limiter = anyio.CapacityLimiter(2)
        calls = [in_thread(partial(work, number), limiter) for number in range(200)]
        return [await call for call in calls[:100]] + await asyncio.gather(*calls[100:])

    assert asyncio.run(main()) == list(range(200)) and max(seen) <= 2
