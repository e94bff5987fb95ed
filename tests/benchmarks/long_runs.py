"""What a long session costs: resuming it, its size on disk, and how much a cache can serve.

Usage: python tests/benchmarks/long_runs.py
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from itertools import count
from pathlib import Path

from effectagent import Agent, defaults, run_sync
from effectagent.core.session.tokens import estimate, schema_text, size
from effectagent.kernel import service
from effectagent.services import Model, Store
from effectagent.testing import FunctionModel, call

WINDOW = 200_000


async def work(i: int, words: int = 16) -> str:
    """Do one unit of work."""
    return f"{i:07d} " + "lorem ipsum " * words


def play(steps, db=None, words=16, watch=lambda request: None):
    numbers = count(1)

    def model(request):
        watch(request)
        if request.purpose != "turn":
            return "The work goes on. " * 100
        return call("work", i=i, words=words) if (i := next(numbers)) <= steps else "done"

    interpreter = defaults(db=db).provide(Model, FunctionModel(model, WINDOW))
    agent = Agent(tools=[work], max_steps=0)
    return agent.run_sync("Work.", session="s", interpreter=interpreter).unwrap()


def resuming(folder, steps):
    """A new runtime opens the file, loads the session, takes one step and closes."""
    db = folder / f"{steps}.db"
    compactions = play(steps, db).compactions
    entries = len(run_sync(service(Store).read("s"), defaults(db=db)).unwrap())
    times = []
    for _ in range(9):
        start = time.process_time()
        play(0, db)
        times.append(time.process_time() - start)
    tracemalloc.start()
    play(0, db)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    ms = round(statistics.median(times) * 1000)
    return {"entries": entries, "compactions": compactions, "ms": ms, "mb": round(peak / 1e6, 1)}


def bytes_a_step(folder, steps):
    """With the search index built over every entry."""
    db = folder / f"size-{steps}.db"
    play(steps, db)
    run_sync(service(Store).search("s", "lorem", 0, 1), defaults(db=db)).unwrap()
    return round(db.stat().st_size / steps)


def prefix_share(steps=3000):
    """Of all input tokens, summaries' included, those that repeat the previous request's start."""
    sizes, totals, last = {}, [0, 0], [None, []]

    def watch(request):
        head, messages = request.system + schema_text(request.tools), list(request.messages)
        same = head == last[0]
        for old, new in zip(
            [head, *last[1], *[None] * len(messages)], [head, *messages], strict=False
        ):
            if id(new) not in sizes:
                sizes[id(new)] = new, estimate(new) if new is head else size(new)
            same = same and (old is new or old == new)
            totals[0] += sizes[id(new)][1] * same
            totals[1] += sizes[id(new)][1]
        last[:] = head, messages

    play(steps, words=330, watch=watch)
    return round(totals[0] / totals[1], 3)


def import_seconds(statement):
    code = f"import time; t = time.process_time(); {statement}; print(time.process_time() - t)"
    runs = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(9)]
    return round(statistics.median(runs), 3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        figures = {
            "import_s": import_seconds("from effectagent import Agent"),
            "bytes_a_step": {n: bytes_a_step(Path(name), n) for n in (100, 1000)},
            "resume": [resuming(Path(name), steps) for steps in (5_000, 50_000, 51_000)],
            "prefix_share": prefix_share(),
        }
    print(json.dumps(figures))
