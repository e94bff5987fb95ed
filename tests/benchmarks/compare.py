"""Run steps.py for effectagent and its peers in turn, and print the medians as a table.

Usage: python tests/benchmarks/compare.py PYTHON [PEER=PYTHON]...

PYTHON is the interpreter of a venv that holds the peers. PEER=PYTHON gives one its own.
"""

import json
import statistics
import subprocess
import sys
from pathlib import Path

ROUNDS = 5
WORK = {
    "100": ["agno", "smolagents"],
    "1000": ["agno", "langchain"],
    "10000": [],
    "100 --durable": ["openai-agents"],
    "10 --sessions 1000": ["agno", "agentscope"],
}


def measure(python, peer, work):
    script = Path(__file__).with_name("steps.py")
    return json.loads(subprocess.check_output([python, script, peer, *work.split()]))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    pythons = {"effectagent": sys.executable, **dict(a.split("=", 1) for a in sys.argv[2:])}
    for work, peers in WORK.items():
        names = ["effectagent", *peers]
        # In turn, so that a busy moment falls on both.
        rounds = [
            [measure(pythons.get(n, sys.argv[1]), n, work) for n in names] for _ in range(ROUNDS)
        ]
        costs = []
        for name, rows in zip(names, zip(*rounds, strict=True), strict=True):
            costs.append(statistics.median(row["us_per_step"] for row in rows))
            extra = {
                key: rows[0][key]
                for key in ("version", "peak_rss_mb", "db_bytes")
                if key in rows[0]
            }
            print(
                f"{work:20} {name:14} {costs[-1]:7} us {costs[-1] / costs[0]:5.1f}x {extra}",
                flush=True,
            )
