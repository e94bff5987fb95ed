"""The sandbox and undo from the command line."""

import json
from functools import partial

import pytest

from effectagent.coding.cli.app import invoke
from effectagent.testing import call
from tests.cli.harness import Cli
from tests.servers import find
from tests.standins import server as standin
from tests.standins.chat import ChatServer
from tests.system.harness import fill
from tests.unattended.desk import Desk


def command(capsys, db, *words, code=0):
    """In this process, which saves starting one."""
    assert invoke([*map(str, words), "--db", str(db)]) == code
    said = capsys.readouterr()
    return said.out + said.err


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    desk = Desk(tmp_path, tmp_path / "s.db", tmp_path / "data/effectagent/checkpoints")
    fill(desk.work, {"a": "0\n", ".gitignore": "*.log", "x.log": ""})
    fill(desk.work, {f"{folder}/y.log": "" for folder in "cde"})
    desk.turn("echo 1 > a")
    desk.turn(call("write", path="b", content="\x1b[2J2\r\n"))
    return desk


def test_rewind_redo_diff_fork_show_and_prune(desk, tmp_path, capsys):
    sessions = partial(command, capsys, tmp_path / "s.db", "sessions")
    assert "-0\n+1\n" in sessions("diff", "s")
    assert sessions("diff", "s", "--turn", 2).endswith("+++ b/b\n@@ -0,0 +1 @@\n+[2J2\r\n")
    copy = sessions("fork", "s", "--turn", 2).strip()
    assert json.loads(sessions("redo", copy, "--json"))["turns"] == 2 and (desk.work / "b").exists()

    fill(desk.work, {"a": "mine"})
    refusal = sessions("rewind", "s", "--turn", 1, code=1)
    assert ": a. --force" in refusal and (desk.work / "b").exists()
    assert sessions("rewind", "s", "--turn", 1, "--force").splitlines() == [
        "back before turn 1: Turn 1.",
        "restored: a, b",
        "what they held is kept: effectagent sessions restore s [PATH...]",
        "left out, as ignored or very large: **/y.log, x.log",
    ]
    assert "took back 8 messages" in sessions("show", "s")
    assert sessions("restore", "s", "a") == "restored: a\n"
    assert "no rewind has" in sessions("restore", "s", "x.log", code=1)
    assert "restored: b" in sessions("redo", "s") and (desk.work / "a").read_text() == "mine"
    assert "no file changed" in sessions("rewind", "s", "--turn", 2, "--keep-files")

    assert "no turn 2" in sessions("rewind", "s", "--turn", 2, code=1)
    assert "no turn 9" in sessions("fork", "s", "--turn", 9, code=1)
    assert "--turn" in sessions("rewind", "s", "--turn", 0, code=2)
    assert "deleted 2" in sessions("prune", "--older-than", 0)
    assert not list(desk.kept.glob("*/objects"))


def test_a_chat_in_the_sandbox_needs_no_approval_and_can_undo(tmp_path):
    find("bwrap")
    cli = Cli(tmp_path)
    bash = partial(standin.call, "bash")
    script = [bash(command="touch one"), "1", bash(command="touch two ../out"), "2"]
    with ChatServer(standin.in_turn(*script, bash(command="touch three ../out"), "3")) as server:
        typed = "First.\nSecond.\n/undo --force\n/undo --force\n/redo\n"
        done = cli("chat", "--sandbox", "--session", "s", server=server, input=typed)
        assert done.returncode == 0 and "back before turn 2: Second." in done.stderr
        assert cli("run", "Third.", "--session", "s").returncode == 0  # It remembers the sandbox.
    assert sorted(path.name for path in cli.dir.iterdir()) == ["one", "three"]
    assert not (tmp_path / "out").exists()
    assert "Second." not in [message.text for message in server.requests[-1].messages]


def test_a_piped_undo_keeps_the_files_whose_author_is_unknown(tmp_path):
    cli, line = Cli(tmp_path), "mkdir d; touch d/unknown; echo > ours"
    with ChatServer(standin.in_turn(standin.call("bash", command=line), "1")) as server:
        done = cli("chat", "--allow", "bash", server=server, input="First.\n/undo\n")
    assert "back before turn 1" in done.stderr and "may be your work: d/unknown" in done.stderr
    assert [path.name for path in cli.dir.rglob("*")] == ["d", "unknown"]


def test_flags_that_would_drop_the_sandbox_are_refused(tmp_path, capsys):
    run = partial(command, capsys, tmp_path / "s.db", "run", "Go.", "--model", "ollama/x", code=2)
    assert "`worker`" in run("--sandbox", "--temporal", "localhost:1")
    assert "only one of" in run("--no-sandbox", "--sandbox-network")
