import re
import signal
import subprocess
import threading

import pytest

from effectagent.domain import ModelError
from tests.standins.chat import ChatServer
from tests.standins.server import SILENCE, call, in_turn


def test_sessions_are_listed_exported_forked_compacted_and_pruned(cli):
    replies = call("task", prompt="Look."), "Seen.", call("glob", pattern="*"), "Done.", "Notes."
    with ChatServer(in_turn(*replies)) as server:
        cli("run", "Survey 它.", "--session", "s", server=server)
        (row,) = cli.json("sessions", "list")
        assert (row["id"], row["status"], row["title"]) == ("s", "done", "Survey 它.")
        copy = cli("sessions", "fork", "s").stdout.strip()
        assert cli.json("sessions", "compact", copy, "--focus", "the rye")["compacted"]
    assert "the rye" in server.requests[-1].messages[-1].text
    original, forked = (cli.json("sessions", "export", id) for id in ("s", copy))
    assert forked["entries"][: len(original["entries"])] == original["entries"]
    assert forked["entries"][-1]["entry"]["summary"] == "Notes."
    assert [child["id"] for child in original["children"]] == ["s/t1.1"]
    assert "general-purpose" in cli("sessions", "show", "s").stdout
    assert cli.json("sessions", "prune")["deleted"] == []
    assert sorted(cli.json("sessions", "prune", "--older-than", 0)["deleted"]) == sorted(
        ["s", copy]
    )
    assert cli.json("sessions", "list") == []


def test_prompt_prints_each_part_with_its_tokens(cli):
    (cli.dir / "AGENTS.md").write_text("Use rye.")
    parts = cli.json("prompt", "--model", "anthropic/claude-x")
    assert [part["part"] for part in parts] == ["agent", "environment", "instructions", "tools"]
    assert "Use rye." in parts[2]["text"] and sum(part["tokens"] for part in parts) < 2000
    assert re.search(r"--- instructions: about \d+ tokens", cli("prompt").stdout)


def test_chat_in_a_pipe(cli):
    with ChatServer(in_turn("One.", "Two.", "Notes.", "Three.")) as server:
        done = cli(
            "chat", server=server, input="First\nSecond\n/compact rye\n/context\n/what\nThird\n"
        )
    assert done.stdout == "One.\nTwo.\nThree.\n"
    assert all(text in done.stderr for text in ("compacted", "compacts at", "/compact [FOCUS]"))
    assert "Notes." in server.requests[-1].messages[0].text


def test_chat_in_a_pipe_fails_as_its_last_turn_does(cli):
    with ChatServer(in_turn(ModelError("no"))) as server:
        assert cli("chat", server=server, input="First\n").returncode == 1


@pytest.mark.parametrize(
    ("text", "number"), [("Hang\nNext\n", signal.SIGTERM), ("", signal.SIGINT)]
)
def test_a_signal_ends_a_chat_in_a_pipe(cli, text, number):
    asked = threading.Event()
    with ChatServer(lambda _: asked.set() or SILENCE) as server:
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(cli.line("chat", server=server), text=True, **pipes) as process:
            print(text, end="", file=process.stdin, flush=True)
            assert "/help" in process.stderr.readline() and (not text or asked.wait(60))
            process.send_signal(number)
            assert process.wait(60) == 130 and "Traceback" not in process.stderr.read()
    assert len(server.requests) == bool(text)
