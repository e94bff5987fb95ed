"""`worker`, `run --temporal` and `resume --temporal`, with a model served over HTTP."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.servers import PASSWORD, closed_port, until
from tests.standins.chat import ChatServer
from tests.standins.server import call

pytestmark = [pytest.mark.temporal, pytest.mark.postgres, pytest.mark.slow]


def decide(seen):
    """The prompt is a shell command to run."""
    last = seen.messages[-1].text
    return call("bash", command=last) if len(seen.messages) == 1 else f"Result: {last}"


class Commands:
    def __init__(self, home, *shared):
        self.home, self.shared = home, shared

    def start(self, *arguments):
        own = {k: v for k, v in os.environ.items() if not k.startswith(("EFFECTAGENT_", "XDG_"))}
        return subprocess.Popen(
            [sys.executable, "-m", "effectagent", arguments[0], *self.shared, *arguments[1:]],
            cwd=self.home,
            env=own | {"HOME": str(self.home)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def __call__(self, *arguments):
        process = self.start(*arguments)
        out, err = process.communicate()
        assert PASSWORD not in out + err and "Traceback" not in err
        return process.returncode, out, err


@pytest.fixture(scope="module")
def cli(temporal_server, postgres, tmp_path_factory):
    shared = "--db", postgres.database(), "--temporal", temporal_server.address
    cli = Commands(tmp_path_factory.mktemp("home"), *shared)
    with ChatServer(decide) as server, cli.start("worker", "--base-url", server.url) as worker:
        try:
            assert "working for Temporal" in worker.stderr.readline()
            yield cli
        finally:
            worker.terminate()
        assert (worker.communicate(), worker.returncode) == (("", ""), 0)
    assert not server.refusals


MODEL = "--model", "compatible/stand-in"


def test_a_run_shows_its_tools_and_prints_its_answer(cli):
    code, out, err = cli("run", "echo from-the-worker", *MODEL, "--allow", "bash")
    assert code == 0 and out.startswith("Result: from-the-worker")
    assert "> bash echo from-the-worker" in err


def test_a_paused_run_goes_on_with_an_answer(cli):
    code, out, _ = cli("run", "touch approved", *MODEL, "--on-ask", "pause", "--json")
    paused = json.loads(out)
    assert (code, paused["status"]) == (3, "paused") and not (cli.home / "approved").exists()
    code, out, _ = cli("resume", paused["session"], "--answer", "once", "--json")
    assert (code, json.loads(out)["steps"]) == (0, 2) and (cli.home / "approved").exists()


def test_a_rule_that_comes_with_an_answer_is_in_force_before_it(cli):
    assert cli("run", "touch forbidden", *MODEL, "--on-ask", "pause", "--session", "ruled")[0] == 3
    code, out, _ = cli("resume", "ruled", "--answer", "once", "--deny", "bash:touch *")
    assert code == 0 and "a rule forbids" in out and not (cli.home / "forbidden").exists()


def test_a_session_that_had_a_budget_can_move_to_the_workers(cli):
    with ChatServer(lambda _: "Here.") as server:
        options = *MODEL, "--base-url", server.url, "--budget-tokens", "99999"
        assert Commands(cli.home, *cli.shared[:2])("run", "ls", *options, "--session", "b")[0] == 0
    code, _, err = cli("run", "Again.", "--session", "b")
    assert code == 0 and "only the workers' budget" in err


def test_ctrl_c_stops_the_workers_tool_and_the_session_resumes(cli):
    command = "echo ran >> runs; sleep 600"
    running = cli.start("run", command, *MODEL, "--allow", "bash", "--session", "cut")
    until((cli.home / "runs").exists)
    running.send_signal(signal.SIGINT)
    running.communicate()
    assert running.returncode == 130
    code, out, _ = cli("resume", "cut")
    assert code == 0 and out.startswith("Result: Interrupted")
    assert (cli.home / "runs").read_text() == "ran\n"


def test_the_other_commands_take_the_same_database(cli):
    assert cli("run", "echo kept", *MODEL, "--allow", "bash", "--session", "kept")[0] == 0

    def sessions(*arguments):
        code, out, err = Commands(cli.home)("sessions", *arguments, *cli.shared[:2], "--json")
        assert code == 0, err
        return out

    assert "Result: kept" in sessions("export", "kept")
    sessions("fork", "kept")
    assert sessions("list").count('"echo kept"') == 2


def test_a_mistake_is_one_line(cli):
    nowhere = f"127.0.0.1:{closed_port()}"
    no_database = f"postgresql://agent:{PASSWORD}@{nowhere}/x"
    for arguments, expected, words in [
        (("run", "ls", *MODEL, "--temporal", nowhere), 1, "cannot reach Temporal"),
        (("run", "ls", *MODEL, "--db", no_database), 1, "Postgres"),
        (("worker", "--temporal", nowhere), 1, "cannot reach Temporal"),
        (("worker", "--db", no_database), 1, "Postgres"),
        (("worker", "--deny", "bash"), 2, "give it to `run`"),
    ]:
        code, out, err = cli(*arguments)
        assert (code, out, err.count("\n")) == (expected, "", 1) and words in err, err
