"""The real command on SQLite, killed and starved."""

import json
import queue
import resource
import sqlite3
import threading
import time
from contextlib import closing
from random import Random

import pytest

from effectagent import Agent, defaults, run_sync
from effectagent.backends.stores.sqlite import SqliteStore
from effectagent.domain import AssistantMessage
from effectagent.services import Model, Store
from effectagent.testing import ScriptedModel
from tests.standins.chat import ChatServer
from tests.standins.server import call
from tests.support import page


def rows(db):
    with closing(sqlite3.connect(db)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchone() == ("ok",)
        return set(connection.execute("SELECT * FROM entries"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_25_sigkills_at_random_moments(cli, seed):
    random, asked, finish = Random(seed), queue.SimpleQueue(), threading.Event()
    numbers = iter(range(10**6))

    def decide(seen):
        asked.put(seen)
        if not seen.tools:
            return "Notes."
        child = seen.messages[0].text == "Help."
        if finish.is_set() or (child and len(seen.messages) > 1):
            return "Done."
        n = next(numbers)
        calls = [
            call("bash", command=f"echo {n} >> marks; seq {n} {n + 200}"),
            call("read", path="marks"),
        ]
        calls += [call("task", prompt="Help.")] * (n % 3 == 0 and not child)
        return AssistantMessage("Working on it. " * 60, tuple(each.calls[0] for each in calls))

    stored = set()
    with ChatServer(decide, window=6000, record=False) as server:
        command = ["run", "Go.", "--session", "s", "--allow", "bash", "--max-steps", 0]
        for _ in range(25):
            while not asked.empty():
                asked.get()
            process = cli.start(*command, server=server)
            for _ in range(random.randint(1, 4)):  # Or nearly every kill would land in start-up.
                asked.get(timeout=60)
            time.sleep(random.uniform(0, 0.08))
            assert process.poll() is None, process.communicate()
            process.kill()
            process.communicate()
            before, stored = stored, rows(cli.db)
            assert before <= stored
            command = ["resume", "s"]
        finish.set()
        assert cli.json("resume", "s")["text"] == "Done."
    marks = (cli.dir / "marks").read_text().split()
    results = [json.loads(row[4]).get("result", {}) for row in rows(cli.db)]
    finished = {
        r["text"].split()[0] for r in results if r.get("name") == "bash" and not r.get("is_error")
    }
    assert (
        server.refusals == [] and len(marks) == len(set(marks)) and set() < finished <= set(marks)
    )


def test_a_disk_that_fills_gives_a_clear_error_and_the_session_resumes(cli):
    (cli.dir / "big").write_text("word\n" * 5000)
    steps = iter(range(1, 30))

    def decide(seen):
        return call("read", path="big", offset=n) if (n := next(steps, 0)) else "Done."

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))

    with ChatServer(decide, window=10**6) as server:
        full = cli.json(
            "run", "Go.", "--session", "s", server=server, code=1, preexec_fn=small_disk
        )
        assert "disk" in full["error"] and len(stored := rows(cli.db)) > 5
        assert cli.json("resume", "s")["text"] == "Done." and stored < rows(cli.db)
    assert server.refusals == []


def test_sqlites_own_report_of_a_full_disk_is_named(tmp_path):
    model = ScriptedModel(*[call("page", n=n, size=900).calls[0] for n in range(9)])
    with closing(SqliteStore(tmp_path / "db")) as store:
        run_sync(store.sessions())
        run_sync(
            store._database.run(lambda db: db.execute("PRAGMA max_page_count = 30").fetchall())
        )
        interpreter = defaults().provide(Model, model).provide(Store, store)
        assert "disk is full" in str(
            Agent(tools=[page]).run_sync("Go.", interpreter=interpreter).failure()
        )
    assert rows(tmp_path / "db")
