"""Plain functions run in threads, which must never keep the process alive."""

import subprocess
import sys

import anyio
import pytest

from effectagent.backends.runtimes.live import run
from effectagent.kernel import blocking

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
