"""`effectagent serve`, and `effectagent run` calling it from a Markdown declaration."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from effectagent.coding.cli.app import invoke
from tests.remote.support import WAIT
from tests.standins.chat import ChatServer
from tests.standins.server import SILENCE, call

TOKEN = "token-0123456789"
CLI = [sys.executable, "-c", "from effectagent.coding.cli import main; main()"]


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    for name in ("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    for name in [name for name in os.environ if name.startswith("EFFECTAGENT_")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


def declare(folder, name, text):
    (folder / "subagents").mkdir(parents=True)
    (folder / "subagents" / f"{name}.md").write_text(text)


@contextmanager
def served(model, *arguments, **environment):
    """Gives the url, and the token if it made one. Ctrl-C must then end the server quietly."""
    command = [*CLI, "serve", "--port", "0", "--model", model.model, "--base-url", model.url]
    with subprocess.Popen(
        [*command, *arguments], stderr=subprocess.PIPE, text=True, env=os.environ | environment
    ) as server:
        try:
            url = re.fullmatch(r"serving \S+ at (.+)\n", server.stderr.readline())[1]
            yield url if environment else (url, server.stderr.readline().split()[-1])
            server.send_signal(signal.SIGINT)
            assert (server.communicate(timeout=WAIT)[1], server.returncode) == ("", 130)
        finally:
            server.kill()


def test_one_command_calls_another(tmp_path, monkeypatch, capsys):
    def decide(seen):
        last = seen.messages[-1]
        if len(seen.messages) > 1:
            return f"{'poet' if 'You rhyme.' in seen.system else 'caller'} got {last.text}"
        if "You rhyme." in seen.system:
            return call("bash", command="echo rhyme-$EFFECTAGENT_SERVE_TOKEN.")
        return call("task", agent="far", prompt="rhyme")

    def run(*more):
        flags = ["--model", model.model, "--base-url", model.url, "--dir", "here", "--json"]
        assert invoke(["run", "go", *flags, *more]) == 0
        return json.loads(capsys.readouterr().out)["text"]

    declare(tmp_path / "there", "poet", "---\ndescription: Rhymes.\n---\nYou rhyme.")
    flags = ["--dir", "there", "--agent", "poet", "--allow", "bash"]
    with ChatServer(decide) as model, served(model, *flags, EFFECTAGENT_SERVE_TOKEN=TOKEN) as url:
        front = f"---\nurl: {url}\nheaders:\n  Authorization: Bearer ${{FAR_TOKEN}}\n---\n"
        declare(tmp_path / "here", "far", front)
        monkeypatch.setenv("FAR_TOKEN", TOKEN)
        assert "needs approval" in run()
        assert "pass --trust" in run("--allow", "task:far")
        assert "caller got poet got rhyme-." in run("--allow", "task:far", "--trust")
        monkeypatch.setenv("FAR_TOKEN", "mistaken")
        assert "HTTP 401" in run("--allow", "task:far")
    stored = b"".join(
        path.read_bytes() for path in tmp_path.rglob("sessions.db*") if path.is_file()
    )
    assert b"rhyme" in stored
    assert TOKEN.encode() not in stored


def test_a_token_is_made_and_ctrl_c_does_not_wait_for_a_running_task():
    asked = threading.Event()
    message = {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "hi"}]}
    body = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}
    with ChatServer(lambda _: asked.set() or SILENCE) as model, ThreadPoolExecutor() as pool:
        with served(model) as (url, token):
            assert {httpx.post(url + path, json=body).status_code for path in ("", "/ag-ui")} == {
                401
            }
            headers = {"A2A-Version": "1.0", "Authorization": f"Bearer {token}"}
            reply = pool.submit(httpx.post, url, json=body, headers=headers, timeout=WAIT)
            assert asked.wait(WAIT)
        assert reply.result().json()["result"]["task"]["status"]["state"] == "TASK_STATE_CANCELED"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        *((["--host", host], "needs a bearer token") for host in ("0.0.0.0", "::", "", "0", "a.b")),
        (["--host", "0.0.0.0", "--token", " "], "the token must be"),
        (["--on-ask", "pause"], "nobody to ask"),
        (["--agent", "nobody"], "no agent is named"),
        (["--port", "65536"], "--port"),
    ],
)
def test_bad_usage_binds_nothing(arguments, words, monkeypatch, capsys):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it listened"))
    monkeypatch.setenv("EFFECTAGENT_SERVE_TOKEN", "")
    assert invoke(["serve", "--model", "ollama/x", *arguments]) == 2
    [said] = capsys.readouterr().err.splitlines()
    assert words in said


def test_a_port_in_use(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert invoke(["serve", "--model", "ollama/x", "--port", str(taken.getsockname()[1])]) == 1
    assert "cannot listen on 127.0.0.1" in capsys.readouterr().err
