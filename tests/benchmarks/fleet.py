"""Steps a second on Postgres and Temporal: `python -m tests.benchmarks.fleet`.

A step is one model call and one tool call that must not repeat, so two durable appends. The
model and the tool take no time. Servers, workers and the client share this machine.
"""

import json
import os
import subprocess
import sys
import time

import anyio

from effectagent import Agent, defaults, open_runtime
from effectagent.backends.temporal.layer import temporal, work
from effectagent.kernel import gather, provide
from effectagent.services import Model
from effectagent.testing import FunctionModel, call
from tests.servers import Postgres, Temporal

ROUNDS = 3


async def count(n: int) -> int:
    """Add one."""
    return n + 1


def decide(request):
    done, wanted = len(request.messages) // 2 + 1, int(request.messages[0].text)
    return call("count", n=done) if done < wanted else "Done."


AGENT = Agent("test/counting", tools=[count], max_steps=0)
MODEL = provide(Model).value(FunctionModel(decide))


def cpu(pids):
    """Seconds that these processes have used, where /proc says."""
    ticks = 0
    for pid in pids if os.path.isdir("/proc") else ():
        with open(f"/proc/{pid}/stat") as stat:
            ticks += sum(map(int, stat.read().rpartition(")")[2].split()[11:13]))
    return ticks / os.sysconf("SC_CLK_TCK")


async def measure(interpreter, workers, stepping):
    async with open_runtime(interpreter) as runtime:
        (await runtime.run(gather([AGENT.ask("5")] * 10))).unwrap()  # Warm up.
        for sessions, steps in ((1, 1), (1, 500), (20, 100)):
            rounds = []
            for _ in range(ROUNDS):
                began, used = time.perf_counter(), cpu(stepping)
                answers = (await runtime.run(gather([AGENT.ask(str(steps))] * sessions))).unwrap()
                rounds.append((time.perf_counter() - began, cpu(stepping) - used))
                assert [answer.steps for answer in answers] == [steps] * sessions
            (seconds, used), total = sorted(rounds)[ROUNDS // 2], sessions * steps
            figures = {
                "workers": workers,
                "sessions": sessions,
                "steps": steps,
                "ms_a_step": round(1000 * seconds / total, 2),
                "steps_a_second": round(total / seconds),
                "worker_cpu_ms_a_step": round(1000 * used / total, 2),
                "load": round(os.getloadavg()[0], 1),
            }
            print(json.dumps(figures), flush=True)


def main():
    with Postgres(durable=True) as postgres, Temporal() as server:
        db, workers = postgres.database(), []
        anyio.run(measure, defaults(db=db).add(MODEL), 0, [os.getpid()])
        try:
            for number in (1, 2):
                command = [sys.executable, "-m", __spec__.name, db, server.address]
                workers.append(subprocess.Popen(command, stdout=subprocess.PIPE))
                assert workers[-1].stdout.readline()
                client = defaults(db=db).add(temporal(server.address))
                anyio.run(measure, client, number, [worker.pid for worker in workers])
        finally:
            for worker in workers:
                worker.kill()
                worker.communicate()


async def be_worker(db, address):
    ended = await work(AGENT, defaults(db=db).add(MODEL), address, ready=lambda: print(flush=True))
    ended.unwrap()


if __name__ == "__main__":
    anyio.run(be_worker, *sys.argv[1:]) if sys.argv[1:] else main()
