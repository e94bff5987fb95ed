"""docs/examples/support_app.py under uvicorn on loopback, with a stand-in for the model."""

import ast
import json
import os
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from tests.compatibility import surface
from tests.remote.support import WAIT
from tests.standins.messages import MessagesServer
from tests.standins.server import call

APP = Path(__file__).parents[2] / "docs/examples/support_app.py"
SHOPS = [f"shop{n}" for n in range(20)]


class Service:
    """The port outlives each server, so a request simply waits for the next one."""

    def __init__(self, folder, model):
        self.folder, self.listener = folder, socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        limits = httpx.Limits(max_keepalive_connections=0)
        self.http = httpx.Client(base_url=f"{url}/chats", timeout=WAIT, limits=limits)
        self.environment = os.environ | {
            "SUPPORT_KEYS": json.dumps({f"key-{shop}": shop for shop in SHOPS}),
            "ANTHROPIC_BASE_URL": model.root,
            "ANTHROPIC_API_KEY": "test",
        }

    def start(self):
        fd = self.listener.fileno()
        options = ["--app-dir", APP.parent, "--fd", str(fd), "--log-level", "warning"]
        self.process = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", "support_app:app", *options],
            cwd=self.folder,
            env=self.environment,
            pass_fds=[fd],
        )

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self.http.close()
        self.listener.close()

    def send(self, shop, path, body=None):
        method = "GET" if body is None else "POST"
        return self.http.request(method, path, json=body, headers={"x-api-key": f"key-{shop}"})

    def events(self, shop, after=None, until=None):
        """The lasting events of a shop's chat. With `until`, it hangs up at that kind."""
        headers = {"x-api-key": f"key-{shop}"} | ({"last-event-id": after} if after else {})
        found = []
        with self.http.stream("GET", f"/{shop}/events", headers=headers) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: ") and (event := json.loads(line[6:]))["position"]:
                    found.append(event)
                    if event["type"] == until:
                        break
        return found

    def refunds(self):
        ledgers = self.folder.glob("*.refunds")
        return {each.stem: list(map(json.loads, each.read_text().splitlines())) for each in ledgers}


def types(events):
    return [event["type"] for event in events]


def test_twenty_tenants_a_reconnect_and_a_kill(tmp_path):
    together, gate = threading.Barrier(len(SHOPS)), threading.Event()

    def decide(seen):
        shop = seen.messages[0].text.removeprefix("Refund me at ")
        assert f"customers of {shop}." in seen.system
        if seen.messages[-1].text == "How long will it take?":
            return "Not long."
        if len(seen.messages) == 1:
            together.wait(WAIT)  # No run gets a reply until all twenty are under way.
            return call("refund", order=shop)  # It has no amount, so nobody is asked.
        if "Invalid arguments" in seen.messages[-1].text:
            gate.wait(WAIT)
            return call("refund", order=shop, amount=99_999)
        return "That is settled."

    with (
        MessagesServer(decide) as model,
        Service(tmp_path, model) as app,
        ThreadPoolExecutor(len(SHOPS)) as pool,
    ):

        def each(work):
            return dict(zip(SHOPS, pool.map(work, SHOPS), strict=True))

        said = each(lambda shop: app.send(shop, f"/{shop}", {"text": f"Refund me at {shop}"}))
        assert {response.status_code for response in said.values()} == {202}

        # Every reader hangs up while its run waits for the model, and comes back with its cursor.
        heard = each(lambda shop: app.events(shop, said[shop].json(), until="ToolFinished"))
        assert app.send("shop0", "/shop0", {"text": "Well?"}).status_code == 409
        gate.set()
        heard = each(lambda shop: heard[shop] + app.events(shop, heard[shop][-1]["cursor"]))
        assert {tuple(types(events)[-2:]) for events in heard.values()} == {
            ("QuestionAsked", "RunPaused")
        }

        for path, body in [("", None), ("/events", None), ("/resume", []), ("", {"text": "Hi."})]:
            assert app.send("shop1", f"/shop0{path}", body).status_code == 404
        assert app.send("nobody", "/shop0").status_code == 401

        app.kill()
        assert app.refunds() == {}
        app.start()

        app.send("shop0", "/shop0", {"text": "How long will it take?"}).raise_for_status()
        assert (
            app.events("shop0", heard["shop0"][-1]["cursor"])[-1]["answer"]["text"] == "Not long."
        )

        def settle(shop):
            (question,) = app.send(shop, f"/{shop}").json()["questions"]
            assert question["arguments"] == {"order": shop, "amount": 99_999}
            verdict = {"question": question["id"], "approve": True}
            unfit = app.send(shop, f"/{shop}/resume", [verdict | {"arguments": {"amount": 5}}])
            assert unfit.status_code == 422
            edit = verdict | {"arguments": {"order": shop, "amount": 5}}
            assert app.send(shop, f"/{shop}/resume", [edit]).status_code == 202
            rest = app.events(shop, heard[shop][-1]["cursor"])
            assert rest[-1]["answer"]["text"] == "That is settled."
            assert heard[shop] + rest == app.events(shop)  # No gap and no repeat.
            assert app.send(shop, f"/{shop}/resume", [verdict]).status_code == 409
            assert app.send(shop, f"/{shop}/resume", [edit]).status_code == 202  # Sent twice.

        each(settle)
        assert app.refunds() == {shop: [{"order": shop, "amount": 5}] for shop in SHOPS}
        chat = [message["text"] for message in app.send("shop0", "/shop0").json()["messages"]]
    assert chat == ["Refund me at shop0", "How long will it take?", "Not long.", "That is settled."]
    assert not model.refusals


def test_it_uses_public_names_alone():
    public = {"effectagent", "effectagent.presets", "effectagent.services", "effectagent.domain"}
    for node in ast.walk(ast.parse(APP.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("effectagent"):
            assert node.module in public
            names = {alias.name for alias in node.names} - {"domain"}
            assert names <= surface.published(node.module).keys()
        assert not (isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr))
        assert not (isinstance(node, ast.Name) and node.id == "Any")
