"""The soak test: `python -m tests.benchmarks.soak sqlite postgres temporal`.

Three processes run sessions with subagents, approvals, compactions and messages from outside, and
read each other's events. Some subagents work in the background, and some sessions are given to two
processes at once. Beside them run workflows, and tours of all else that is done to a session:
asides, typed answers, hooks, strangers, forks, deletes and rewinds. On Temporal, two workers do the
stepping. Meanwhile processes are killed, Postgres restarts, and SQLite is locked.

The seed fixes the sessions and the kinds of the faults. Their timing is the machine's.
"""

import argparse
import json
import multiprocessing
import signal
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing
from random import Random

import anyio

from effectagent import open_runtime
from effectagent.domain import log
from effectagent.kernel import service
from effectagent.layers import store
from effectagent.presets import core
from effectagent.services import Model, Store
from effectagent.testing import ScriptedModel
from tests.benchmarks.soak import world
from tests.benchmarks.soak.ledger import Ledger, outcomes, violations
from tests.servers import Postgres, Temporal

FAULTS = {
    "sqlite": ["kill", "kill", "kill", "lock"],
    "postgres": ["kill", "restart", "kill", "crash", "disconnect"],
    "temporal": ["kill worker", "restart", "kill", "kill worker", "crash"],
}
GUARDS = {
    "claims": "writers",
    "marks": "twice",
    "appends": "lost",
    "cursors": "readers",
    "payments": "unpaid",
    "requests": "unsent",
    "subagents": "twice",
}
AT_ONCE = 20
TRIES = 3
STUCK_SECONDS = 120
FORKS = multiprocessing.get_context("forkserver")  # A new process then costs milliseconds.


class Soak:
    def __init__(self, kind, folder, postgres, address, options, broken):
        self.kind, self.postgres, self.options = kind, postgres, options
        self.db = f"{folder}/sessions.db" if kind == "sqlite" else postgres.database()
        self.ledger = Ledger(f"{folder}/ledger")
        self.arguments = self.ledger.path, self.db, address, broken
        self.chance = Random(options.seed)
        self.apps, self.workers = {}, []  # Each app's process, with the pipe for its jobs.
        self.jobs, self.numbers = {}, iter(range(sys.maxsize))
        self.cursors, self.paying, self.faults = {}, {}, Counter()

    def start(self, is_app):
        theirs, ours = FORKS.Pipe(duplex=False) if is_app else (None, None)
        process = FORKS.Process(target=world.serve, args=(theirs, *self.arguments), daemon=True)
        process.start()
        self.apps.update({process: ours}) if is_app else self.workers.append(process)

    def assign(self, kind, session):
        app, number = self.chance.choice(list(self.apps)), next(self.numbers)
        self.jobs[number] = app, kind, session
        self.apps[app].send((number, kind, session, self.cursors.get(session)))

    def listen(self):
        for line in self.ledger.news():
            if line["kind"] == "done":
                del self.jobs[line["job"]]
            elif line["kind"] == "staged":
                self.cursors[line["session"]] = line["stage"]
            elif line["kind"] == "heard":
                self.cursors[line["session"]] = line["cursor"]
            elif line["kind"] == "ran":
                self.paying[line["token"]] = line["pid"]
            elif line["kind"] == "ended":
                self.paying.pop(line["token"], None)

    def kill(self, processes):
        """Choose one that is in the middle of a payment, if there is one."""
        busy = [each for each in processes if each.pid in self.paying.values()]
        victim = self.chance.choice(busy or list(processes))
        self.ledger.write("killing", victim=victim.pid)
        victim.kill()
        victim.join()
        self.listen()
        is_app = self.apps.pop(victim, None) is not None or self.workers.remove(victim)
        self.start(is_app)
        for number in [number for number, job in self.jobs.items() if job[0] is victim]:
            self.assign(*self.jobs.pop(number)[1:])

    def strike(self, fault):
        self.faults[fault] += 1
        if fault.startswith("kill"):
            self.kill(self.apps if fault == "kill" else self.workers)
        elif fault == "lock":
            with closing(sqlite3.connect(self.db, timeout=60, isolation_level=None)) as other:
                other.execute("BEGIN IMMEDIATE")
                time.sleep(self.chance.uniform(0.1, 1))
        elif fault == "disconnect":
            ours = "pg_stat_activity WHERE application_name = 'effectagent'"
            self.postgres.sql(f"SELECT pg_terminate_backend(pid) FROM {ours}")
        else:  # After SIGQUIT, the server must recover from its own log.
            self.postgres.process.send_signal(signal.SIGQUIT if fault == "crash" else signal.SIGINT)
            self.postgres.process.wait()
            assert self.postgres.start()

    def run(self):
        total, kinds = self.options.sessions, FAULTS[self.kind]
        sessions = [f"s{self.options.seed}-{n}" for n in range(total)]
        pace = self.options.faults / total
        begun, finished, moved = 0, 0, time.monotonic()
        while finished < total:
            self.listen()
            active = len({session.rpartition("s")[2] for _, _, session in self.jobs.values()})
            if begun - active > finished:
                finished, moved = begun - active, time.monotonic()
            if begun < total and active < min(AT_ONCE, total // 3 + 1):
                for kind in ["drive", "read"] + ["drive"] * (begun % 5 == 0):
                    self.assign(kind, sessions[begun])
                if extra := {1: "tour", 3: "review"}.get(begun % 5):
                    self.assign(extra, f"{extra}-{sessions[begun]}")
                begun += 1
            elif finished and (struck := self.faults.total()) < pace * (finished + active / 2):
                self.strike(kinds[struck % len(kinds)])
            if dead := [each for each in (*self.apps, *self.workers) if not each.is_alive()]:
                return self.ledger.write("failed", session="", error=f"{dead[0]} died by itself")
            if time.monotonic() - moved > STUCK_SECONDS:
                return self.ledger.write("failed", session="", error=f"stuck: {self.jobs}")
            time.sleep(0.01)
        return None

    def stop(self):
        for process in (*self.apps, *self.workers):
            process.kill()
            process.join()

    async def logs(self):
        """Every log as it ended. Each reader also goes on from its cursor, for what came late."""
        found, stored = {}, service(Store)
        self.listen()
        async with open_runtime(core().provide(Model, ScriptedModel()).add(store(self.db))) as rt:
            for root in (await rt.run(stored.sessions())).unwrap():
                if root.id.startswith("s"):
                    async for event in rt.events(
                        root.id, after=self.cursors.get(root.id), follow=False
                    ):
                        world.heard(self.ledger, event)
                for info in (await rt.run(stored.sessions(root.id))).unwrap():
                    found[info.id] = info, (await rt.run(stored.read(info.id))).unwrap()
        self.listen()
        return found


def soak(kind, postgres, address, options, broken=None):
    """Print one line of figures, and give the promises that were broken."""
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        test = Soak(kind, folder, postgres, address, options, broken)
        try:
            for is_app in [True] * 3 + [False] * (2 * bool(address)):
                test.start(is_app)
            test.run()
        finally:
            test.stop()
        logs = anyio.run(test.logs)
    found = list(violations(test.ledger.lines, logs, forced=bool(address)))
    lines = Counter(line["kind"] for line in test.ledger.lines)
    entries = Counter(type(record.entry) for _, records in logs.values() for record in records)
    ours = [info for info, _ in logs.values() if info.id.startswith("s")]
    roots = sum(info.parent is None for info in ours)
    told = [text for name, _, text in outcomes(logs) if name in ("pay", "refund")]
    figures = {
        "store": kind,
        "broken": broken,
        "sessions": roots,
        "subagents": len(ours) - roots,
        "workflows": lines["published"],
        "tours": entries[log.Rewound],
        "in_background": entries[log.Spawned],
        "faults": test.faults,
        "messages": lines["said"],
        "payments": lines["ran"],
        "payments_cut_off": lines["ran"] - lines["ended"],
        "payments_unknown": sum(text.startswith("Interrupted") for text in told),
        "decisions": entries[log.Answered],
        "compactions": entries[log.Summarized],
        "events": lines["heard"],
        "violations": Counter(promise for promise, _ in found),
        "seconds": round(time.monotonic() - began),
    }
    print(json.dumps(figures), flush=True)
    for promise, detail in found[: 0 if broken else 20]:
        print(f"  {promise}: {detail:.600}", file=sys.stderr)
    return {promise for promise, _ in found}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", nargs="+", choices=FAULTS)
    parser.add_argument("--sessions", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--break",
        dest="broken",
        nargs="+",
        choices=GUARDS,
        default=[],
        help="take each of these guards away in turn, and pass only if the ledger notices",
    )
    options = parser.parse_args()
    fleet = ["effectagent.backends.temporal.remote_loop", "effectagent.backends.temporal.worker"]
    FORKS.set_forkserver_preload([world.__name__, *fleet * ("temporal" in options.stores)])
    with ExitStack() as servers:
        postgres = servers.enter_context(Postgres()) if {*options.stores} - {"sqlite"} else None
        passed = []
        for kind in options.stores:
            address = servers.enter_context(Temporal()).address if kind == "temporal" else None
            for guard in options.broken:
                # A guard is missed only where a fault lands on it, and the timing is the machine's.
                runs = (soak(kind, postgres, address, options, guard) for _ in range(TRIES))
                passed.append(any(GUARDS[guard] in broken for broken in runs))
            if not options.broken:
                passed.append(not soak(kind, postgres, address, options))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
