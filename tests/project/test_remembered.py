"""What a session remembers of its flags, when files have a say too."""

import json
import sys
from pathlib import Path

import pytest

from effectagent.kernel import Interpreter
from tests.project.support import put

TOUCH = ("bash", {"command": "touch made"})
WRITE = ("write", {"path": "b", "content": ""})
PAUSING = ["--session", "s", "--on-ask", "pause"]


@pytest.mark.parametrize("action", ["ask", "deny"])
def test_a_flag_holds_though_the_config_has_the_same_rule(run, repo, user, action):
    put(user / "config.toml", f'{action} = ["bash"]\nallow = ["bash:touch *"]')
    run(TOUCH, flags=[f"--{action}", "bash"])
    assert not (repo / "made").exists()
    run(TOUCH)
    assert (repo / "made").exists()


@pytest.mark.parametrize("source", ["config", "settings", "flag"])
def test_resume_keeps_what_a_flag_allowed_but_not_what_a_file_did(run, repo, user, source):
    settings = json.dumps({"permissions": {"allow": ["Bash(touch:*)"]}})
    path, text = {
        "config": (user / "config.toml", 'allow = ["bash:touch *"]'),
        "settings": (repo / ".claude/settings.json", settings),
        "flag": (repo / "unread", ""),
    }[source]
    put(path, text)
    flags = ["--allow", "bash:touch *"] * (source == "flag")
    assert run(WRITE, flags=[*PAUSING, "--trust", *flags]).code == 3
    path.unlink()
    run(TOUCH, command="resume", prompt="s", flags=["--answer", "once"])
    assert (repo / "made").exists() == (source == "flag")


def test_no_sandbox_lasts_for_its_run(run, user, monkeypatch):
    made = []
    monkeypatch.setattr("effectagent.layers.sandbox", lambda **_: made.append(1) or Interpreter())
    put(user / "config.toml", "sandbox = true")
    run(WRITE, flags=[*PAUSING, "--no-sandbox"])
    assert run(command="resume", prompt="s", flags=["--answer", "once"]).code == 0 and not made
    assert run(flags=PAUSING).code == 0 and made


def test_a_session_whose_tools_are_held_back_is_resumed(run, repo):
    server = {"command": sys.executable, "args": [str(Path(__file__).with_name("mcp_server.py"))]}
    put(repo / ".mcp.json", json.dumps({"mcpServers": dict.fromkeys("abcd", server)}))
    ran = run(WRITE, flags=[*PAUSING, "--trust", "--context-window", "6000"])
    assert ran.code == 3 and "find_tools" in [tool.name for tool in ran.requests[0].tools]
    assert run(command="resume", prompt="s", flags=["--answer", "once"]).code == 0
    assert (repo / "b").exists()
