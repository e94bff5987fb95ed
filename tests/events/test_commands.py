"""`run --events` and `sessions events`."""

import json
import threading

import pytest

from effectagent.coding.cli.app import invoke
from tests.cli.harness import Cli
from tests.standins.chat import ChatServer
from tests.standins.server import call, in_turn


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, server=None, code=0):
        model = ["--model", server.model, "--base-url", server.url] if server else []
        assert invoke([*arguments, *model, "--db", str(tmp_path / "sessions.db")]) == code
        out, run.errors = capsys.readouterr()
        return [json.loads(line) for line in out.splitlines()]

    return run


def test_a_run_prints_what_a_later_reader_gets(command):
    task, look = call("task", agent="general", prompt="Look"), call("glob", pattern="*.txt")
    with ChatServer(in_turn(task, look, "None.", "Nothing\n\x1b[2J.", "Again.")) as server:
        first = command("run", "Go", "--session", "s", "--events", server=server)
        second = command("run", "More", "--session", "s", "--events", server=server)
    assert first[-1]["answer"]["text"] == "Nothing\n\x1b[2J."
    assert [line["type"] for line in second] == ["StepFinished", "RunEnded"]
    assert {"pattern": "*.txt"} in [line.get("call", {}).get("arguments") for line in first]
    lines = first + second
    assert command("sessions", "events", "s") == lines
    for done, line in enumerate(lines, 1):
        after = ("--after", line["cursor"])
        assert command("sessions", "events", "s", *after, "--follow") == lines[done:]


def test_a_pause_and_a_failure_are_events(command):
    with ChatServer(in_turn(call("bash", command="true"), ""), key=None) as server:
        pausing = ("--session", "s", "--on-ask", "pause", "--events")
        *_, asked, paused = command("run", "Go", *pausing, server=server, code=3)
        assert paused["questions"] == [asked["question"]] and asked["question"]["id"]
        *_, ended = command("resume", "s", "--answer", "no", "--events", server=server, code=1)
    assert (ended["type"], ended["error"]["type"]) == ("RunEnded", "Stuck")
    assert not command("sessions", "events", "s", "--after", "nonsense", code=2)
    assert "not a cursor" in command.errors
    assert not command("sessions", "events", "missing", "--follow", code=1)


def test_another_process_follows_a_run(tmp_path, command):
    cli, heard, began = Cli(tmp_path), threading.Event(), threading.Event()
    replies = in_turn(call("glob", pattern="*"), "Done.")

    def decide(seen):
        if len(seen.messages) > 1:
            began.set()
            heard.wait(60)
        return replies(seen)

    def follow():
        began.wait(60)
        with cli.start("sessions", "events", "s", "--follow") as reader:
            for line in reader.stdout:
                followed.append(json.loads(line))
                heard.set()

    followed, thread = [], threading.Thread(target=follow)
    with ChatServer(decide) as server:
        thread.start()
        printed = command("run", "Go", "--session", "s", "--events", server=server)
        thread.join()
    assert followed == printed and len(printed) == 5
