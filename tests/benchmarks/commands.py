"""The CPU time of three commands, each in a new process.

    python tests/benchmarks/commands.py [FOLDER]

It times the effectagent in FOLDER, which is this checkout unless you name another. Each figure is
the least of five rounds.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from tests.standins.chat import ChatServer  # noqa: E402

SIZE = 10_000
FILL = f"""
import itertools
from effectagent import Agent, run_sync
from effectagent.kernel import effect
from effectagent.layers import store
from effectagent.testing import FunctionModel, call, doubles

def echo(n: int) -> str:
    return f"result {{n}} " * 5

@effect
async def many():
    for n in range({SIZE}):
        await Agent("x/y").ask(f"Task {{n}}", session=f"s{{n}}")

steps = itertools.count()
model = FunctionModel(lambda _: call("echo", n=n) if (n := next(steps)) < {SIZE} else "Done.")
agent = Agent("x/y", tools=[echo], max_steps=0, context_window=10**8)
run_sync(agent.ask("Go.", session="s"), doubles(model).add(store("long.db"))).unwrap()
run_sync(many(), doubles(model).add(store("many.db"))).unwrap()
"""


def cpu(arguments, folder, source):
    environment = os.environ | {"PYTHONPATH": str(source), "XDG_CONFIG_HOME": folder}
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    process = subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environment, **quiet)
    _, status, used = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return used.ru_utime + used.ru_stime


def main(source=ROOT):
    with tempfile.TemporaryDirectory() as folder, ChatServer(lambda _: "Hello.") as server:
        cpu(["-c", FILL], folder, source)
        for name, line in {
            "run, one step": f"run Go --db one.db --model {server.model} --base-url {server.url}",
            f"sessions list, {SIZE:,} sessions": "sessions list --db many.db",
            f"sessions events, {SIZE:,} steps": "sessions events s --db long.db",
        }.items():
            seconds = min(
                cpu(["-m", "effectagent", *line.split()], folder, source) for _ in range(5)
            )
            print(f"{name:36}{seconds:6.2f} s")


if __name__ == "__main__":
    main(*(Path(each).resolve() for each in sys.argv[1:]))
