"""Every operation at its usual size, and at ten times that.

    python -m tests.benchmarks.wide [WORD...] [--store sqlite|postgres] [--scale 3] [--profile]

Only the rows whose names hold one of the words are run. Each cell is the CPU time at the usual
size, then how many times the time and the peak memory grow. A cell over 12 is marked.
"""

import argparse
import cProfile
import gc
import pstats
import resource
import statistics
import time
import tracemalloc
from contextlib import ExitStack, suppress
from functools import partial
from os import sysconf
from pathlib import Path

from tests.benchmarks.wide.bench import opened
from tests.benchmarks.wide.rows import ROWS
from tests.servers import Postgres

MOST = 12


def own_cpu():
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def server_cpu(server):
    """What Postgres has used, with its backends that run and those that have ended."""
    if not server:
        return 0
    pid = server.process.pid
    while True:
        with suppress(OSError):  # A backend has ended meanwhile.
            pids = [pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
            stats = [Path(f"/proc/{each}/stat").read_text().rpartition(")")[2] for each in pids]
            return sum(sum(map(int, each.split()[11:15])) for each in stats) / sysconf("SC_CLK_TCK")


def prepared(row, size, server, times):
    """Give the row's work `times` times. Work that only reads is given the same store each time."""
    for uses in [times] if row.reads else [1] * times:
        with opened(server) as bench:
            row.given(bench, size)
            for _ in range(uses):
                gc.collect()
                gc.freeze()  # A pass over the loaded SDKs would cost more than most rows do.
                yield partial(row.work, bench, size)


def measure(row, size, server, rounds):
    """Give the seconds of CPU and the peak bytes. The last two runs are traced, which slows them.

    Now and then Python rebuilds its table of interned strings, which adds 2 MB to one run's peak.
    """
    ours, theirs, peaks = [], [], []
    for work in prepared(row, size, server, rounds + 2):
        if len(ours) < rounds:
            served, began = server_cpu(server), own_cpu()
            work()
            ours.append(own_cpu() - began)
            theirs.append(server_cpu(server) - served)
        else:
            tracemalloc.start()
            work()
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    return min(ours) + statistics.mean(theirs), min(peaks)  # The server's comes in ticks of 10 ms.


def cells(row, size, server, rounds):
    usual, large = (measure(row, each, server, rounds) for each in (size, 10 * size))
    ratios = [after / before for before, after in zip(usual, large, strict=True)]
    marked = [f"**{each:.1f}**" if each > MOST else f"{each:.1f}" for each in ratios]
    return [f"{usual[0] * 1000:.0f}", *marked]


def profile(row, size, server):
    for work in prepared(row, size, server, 1):
        with cProfile.Profile(time.thread_time) as profiler:
            work()
        pstats.Stats(profiler).strip_dirs().sort_stats("tottime").print_stats(14)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--store", choices=["sqlite", "postgres"])
    parser.add_argument("--scale", type=float, default=1, help="multiply every usual size")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="profile the larger size")
    options = parser.parse_args(arguments)
    rows = [row for row in ROWS if any(word in row.name for word in options.words or [""])]
    if not rows:
        parser.error("no row has such a name")
    stores = [options.store] if options.store else ["sqlite", "postgres"]
    print("| Operation |", *(f"{store}, ms | Time | Memory |" for store in stores))
    print("|---" * (1 + 3 * len(stores)) + "|")
    with ExitStack() as stack:
        servers = [None if each == "sqlite" else stack.enter_context(Postgres()) for each in stores]
        for row in rows:
            size = max(1, round(row.size * options.scale))
            line = [row.name.format(f"{size:,}")]
            for server in servers:
                for work in prepared(row, 1, server, 1):  # It loads what the row imports.
                    work()
                if options.profile:
                    profile(row, 10 * size, server)
                else:
                    line += cells(row, size, server, options.rounds)
            print("|", " | ".join(line), "|", flush=True)


if __name__ == "__main__":
    main()
