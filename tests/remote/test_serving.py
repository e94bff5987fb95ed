"""A plain a2a-sdk client, against our server over HTTP."""

import asyncio
import threading
from contextlib import asynccontextmanager

import anyio
import httpx
import pytest
from a2a import types
from a2a.client import ClientConfig, create_client
from a2a.helpers import get_artifact_text, get_message_text, new_raw_message, new_text_message
from a2a.utils import errors
from starlette.applications import Starlette
from starlette.routing import Mount

from effectagent import Agent, ask, run_sync
from effectagent.backends.a2a import a2a_app
from effectagent.domain import ModelError
from effectagent.kernel import service
from effectagent.layers import approvals
from effectagent.services import Store
from effectagent.testing import FunctionModel, ScriptedModel, call, doubles
from tests.remote.support import WAIT, listening

pytestmark = pytest.mark.anyio
State = types.TaskState
CARD = "/.well-known/agent-card.json"
AGENT = Agent(name="helper", description="Helps.")
RPC = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "message/send",
    "params": {
        "message": {"messageId": "1", "role": "user", "parts": [{"kind": "text", "text": "hi"}]}
    },
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def recite(request):
    return "|".join(message.text for message in request.messages[::2])


def serving(interpreter=None, agent=AGENT, **more):
    return listening(
        lambda _: a2a_app(agent, interpreter or doubles(FunctionModel(recite)), **more)
    )


@asynccontextmanager
async def connect(url, headers=None, **config):
    async with httpx.AsyncClient(headers=headers, timeout=WAIT) as http:
        config = {"streaming": False, **config}
        yield await create_client(url, ClientConfig(httpx_client=http, **config))


async def events(client, message):
    request = types.SendMessageRequest(message=message)
    return [event async for event in client.send_message(request)]


async def send(client, text, context=None, task=None):
    message = new_text_message(text, None, context, task, types.Role.ROLE_USER)
    return (await events(client, message))[0].task


def answer(task):
    assert task.status.state == State.TASK_STATE_COMPLETED
    return get_artifact_text(task.artifacts[0])


def failure(task):
    assert task.status.state == State.TASK_STATE_FAILED
    return get_message_text(task.status.message)


async def test_a_context_is_a_session_that_outlasts_the_server():
    interpreter = doubles(FunctionModel(recite))
    with serving(interpreter) as url:
        async with connect(url) as client:
            first = await send(client, "一")
            assert answer(await send(client, "other")) == "other"
    with serving(interpreter) as url:
        async with connect(url) as client:
            assert answer(await send(client, "two", first.context_id)) == "一|two"


async def test_streaming_and_the_card():
    with serving() as url:
        card = httpx.get(url + CARD).json()
        async with connect(url, streaming=True) as client:
            seen = await events(client, new_text_message("hi", role=types.Role.ROLE_USER))
    assert (card["name"], card["description"], card["url"]) == ("helper", "Helps.", f"{url}/")
    assert get_artifact_text(seen[-2].artifact_update.artifact) == "hi"
    assert seen[-1].status_update.status.state == State.TASK_STATE_COMPLETED


async def test_no_context_id_reaches_another_session():
    interpreter = doubles(FunctionModel(recite))
    (await AGENT.run("private", session="mine", interpreter=interpreter)).unwrap()
    with serving(interpreter, Agent(name="another")) as url:
        async with connect(url) as client:
            await send(client, "for another agent", "shared")
    sessions = await anyio.to_thread.run_sync(run_sync, service(Store).sessions(), interpreter)
    ids = [info.id for info in sessions.unwrap()]
    with serving(interpreter) as url:
        async with connect(url) as client:
            for context in [*ids, ids[1][4:], "shared", "mine/t1.1", "../mine", "\0", "x" * 9999]:
                assert answer(await send(client, "hi", context)) == "hi"


async def test_messages_to_one_context_take_turns():
    async def slowly(request):
        await asyncio.sleep(0.05)
        return recite(request)

    with serving(doubles(FunctionModel(slowly))) as url:
        async with connect(url) as client:
            tasks = await asyncio.gather(*(send(client, "a", "c") for _ in range(3)))
    assert sorted(map(answer, tasks)) == ["a", "a|a", "a|a|a"]


async def test_cancel_stops_the_tool_and_the_context_goes_on():
    started, stopped = threading.Event(), threading.Event()

    async def wait() -> str:
        """Wait."""
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    with serving(doubles(ScriptedModel(call("wait"), "back")), Agent(tools=[wait])) as url:
        async with connect(url, polling=True) as poller, connect(url) as client:
            task = await send(poller, "go")
            assert await anyio.to_thread.run_sync(started.wait, WAIT)
            with pytest.raises(errors.UnsupportedOperationError, match="one message"):
                await send(client, "more", task.context_id, task.id)
            cancelled = await client.cancel_task(types.CancelTaskRequest(id=task.id))
            assert cancelled.status.state == State.TASK_STATE_CANCELED
            assert stopped.is_set()
            assert answer(await send(client, "again", task.context_id)) == "back"


async def test_failures_are_failed_tasks(caplog):
    with serving(doubles(ScriptedModel(ModelError("out of credit", "quota")))) as url:
        async with connect(url) as client:
            assert failure(await send(client, "hi")) == "out of credit"
            assert failure(await send(client, " ")) == "the prompt is empty"
            assert "internal error" in failure(await send(client, "hi"))
            with pytest.raises(errors.ContentTypeNotSupportedError):
                await events(client, new_raw_message(b"x", role=types.Role.ROLE_USER))
    assert "ran out" in caplog.text


async def test_nobody_approves():
    def erase() -> str:
        """Erase."""
        raise AssertionError("it ran")

    model = ScriptedModel(call("erase"), "could not")
    agent = Agent(tools=[erase], permissions=[ask("erase")])
    with serving(doubles(model).add(approvals(lambda _: "pause")), agent) as url:
        async with connect(url) as client:
            assert answer(await send(client, "go")) == "could not"
    assert "Permission denied" in model.requests[-1].messages[-1].text


async def test_mounted_in_another_app():
    app = a2a_app(AGENT, doubles(FunctionModel(recite)))
    with listening(lambda _: Starlette(routes=[Mount("/agents/one", app)])) as url:
        async with connect(f"{url}/agents/one") as client:
            assert answer(await send(client, "hi")) == "hi"


async def test_only_recent_tasks_are_kept(monkeypatch):
    monkeypatch.setattr("effectagent.backends.a2a.server.MAX_FINISHED", 2)
    with serving() as url:
        async with connect(url) as client:
            oldest, *rest = [await send(client, "hi") for _ in range(3)]
            assert answer(await client.get_task(types.GetTaskRequest(id=rest[0].id))) == "hi"
            with pytest.raises(errors.TaskNotFoundError):
                await client.get_task(types.GetTaskRequest(id=oldest.id))


async def test_a_token_is_needed_for_all_but_the_card():
    model = ScriptedModel("in")
    with serving(doubles(model), token="open-sesame") as url, httpx.Client(base_url=url) as http:
        card = http.get(CARD)
        assert "bearer" in card.json()["securitySchemes"]
        assert "sesame" not in card.text
        for wrong in ("", "Bearer", "Bearer open", "Basic open-sesame", "Bearer é".encode()):
            assert http.post("/", json=RPC, headers={"Authorization": wrong}).status_code == 401
        assert http.post(CARD, json=RPC).status_code == 401
        assert not model.requests
        async with connect(url, {"Authorization": "bearer open-sesame"}) as client:
            assert answer(await send(client, "hi")) == "in"


@pytest.mark.parametrize("token", ["", " ", "a b", "é", "a\n"])
def test_a_token_that_no_header_can_carry(token):
    with pytest.raises(ValueError, match="the token must be"):
        a2a_app(AGENT, token=token)


def test_without_a_token_no_web_page_or_proxy_gets_in():
    model = ScriptedModel("in")
    with serving(doubles(model)) as url, httpx.Client(base_url=url) as http:
        for headers in (
            {"Origin": "https://page.example"},
            {"Origin": "null"},
            {"Origin": "http://localhost:3000"},
            {"Host": "page.example"},
            {"Host": "127.0.0.1.page.example:80"},
            {"X-Forwarded-For": "192.0.2.1"},
        ):
            assert http.post("/", json=RPC, headers=headers).status_code == 403
        assert not model.requests
        for host in ("localhost:1", "[::1]:1", "[::1]", "LOCALHOST"):
            assert http.get(CARD, headers={"Host": host}).status_code == 200
        assert http.post("/", json=RPC).json()["result"]["status"]["state"] == "completed"


def test_bad_requests_get_errors():
    with serving() as url, httpx.Client(base_url=url, timeout=WAIT) as http:
        for body in (b"", b"{", b"[1]", b"\xff", b"[" * 100_000):
            assert "error" in http.post("/", content=body).json()
        assert "too large" in http.post("/", content=b" " * 16_000_001).text


async def test_a_served_agents_runs_wait_for_room(monkeypatch):
    monkeypatch.setattr("effectagent.backends.a2a.server.MAX_RUNNING", 1)
    heard, going = [], threading.Event()

    async def slowly(request):
        heard.append("began")
        await anyio.to_thread.run_sync(going.wait, WAIT)
        heard.append("ended")
        return "Done."

    with serving(doubles(FunctionModel(slowly))) as url:
        async with connect(url, polling=True) as poller, connect(url) as client:
            for text in ("one", "two"):
                await send(poller, text)
            going.set()
            assert answer(await send(client, "three")) == "Done."
    assert heard == ["began", "ended"] * 3


def test_a_context_never_reaches_the_session_of_another_owner():
    world = doubles(FunctionModel(recite))
    sent = {**RPC, "params": {"message": {**RPC["params"]["message"], "contextId": "c"}}}
    with serving(world) as url:
        httpx.post(url, json=sent, timeout=WAIT).raise_for_status()
        [info] = AGENT.sessions(owner="a2a:helper").run_sync(world).unwrap().sessions
        AGENT.delete(info.id).run_sync(world).unwrap()
        AGENT.run_sync("Private.", session=info.id, owner="ann", interpreter=world).unwrap()
        told = httpx.post(url, json=sent, timeout=WAIT).text
    assert "there is no session" in told and "Private" not in told
