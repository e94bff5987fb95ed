"""Our client, against a plain a2a-sdk server over HTTP."""

import asyncio
import socket
import subprocess
import sys

import anyio
import pytest
from a2a import types
from a2a.helpers import new_data_part, new_text_message, new_url_part
from a2a.utils.errors import InvalidParamsError
from google.protobuf.json_format import ParseDict
from google.protobuf.struct_pb2 import Value
from starlette.responses import JSONResponse, RedirectResponse, Response

from effectagent import Agent, ToolError, allow, defaults, run, run_sync
from effectagent.backends.a2a import remote_agents
from effectagent.domain import AgentSpec
from effectagent.kernel import blocking, gather, race, service
from effectagent.services import Model, Remote, Store
from effectagent.testing import MemoryStore, ScriptedModel, call
from tests.remote.support import WAIT, Plain, begin, echo, listening, never, said
from tests.timing import limits

KEY = "s3cret-key-0123456789"
HEADERS = {"Authorization": "Bearer ${FAR_KEY}"}
backends = pytest.mark.parametrize("backend", ["asyncio", "trio"])


@pytest.fixture(autouse=True)
def _key(monkeypatch):
    monkeypatch.setenv("FAR_KEY", KEY)


def calling(url, prompt="hi", conversation="c", **spec):
    return service(Remote).call(AgentSpec("far", url=url, **spec), prompt, conversation)


def ask(url, **spec):
    return run_sync(calling(url, **spec), defaults())


def problem(url, **spec):
    error = ask(url, **{"headers": HEADERS, **spec}).failure()
    assert isinstance(error, ToolError)
    assert KEY not in error.message
    assert "\n" not in error.message
    return error.message


def posts(response):
    return lambda scope: response if scope["method"] == "POST" else None


@backends
@pytest.mark.parametrize(
    "card", [{}, {"binding": "HTTP+JSON"}, {"version": "0.3"}], ids=["rpc", "rest", "0.3"]
)
def test_a_task_that_takes_a_while(backend, card):
    with listening(Plain(echo, **card)) as url:
        result = anyio.run(run, calling(url, "你好 <b>"), defaults(), backend=backend)
    assert result.unwrap() == "echo: 你好 <b>"


def test_a_message_with_every_kind_of_part():
    async def act(context, queue):
        message = new_text_message("text")
        message.parts.extend([new_data_part({"a": "é"}), new_url_part("file:x", filename="x.png")])
        await queue.enqueue_event(message)

    with listening(Plain(act)) as url:
        assert ask(url).unwrap() == 'text\n{"a": "é"}\n[file x.png: file:x]'


@pytest.mark.parametrize("where", ["status", "history", "chunks"])
def test_the_answer_is_found_wherever_a_task_holds_it(where):
    async def act(context, queue):
        updater = await begin(context, queue)
        if where == "history":
            await updater.start_work(said(updater, "whole"))
        if where == "chunks":
            await updater.add_artifact([types.Part(text="who")], "a")
            await updater.add_artifact([types.Part(text="le")], "a", append=True)
        await updater.complete(said(updater, "whole") if where == "status" else None)

    with listening(Plain(act)) as url:
        assert ask(url).unwrap() == "whole"


def test_artifacts_keep_their_names_their_parts_and_their_integers():
    async def act(context, queue):
        updater = await begin(context, queue)
        for name in ("unit", "e2e"):
            await updater.add_artifact([types.Part(text="PASS")], name=name)
        data = types.Part(data=ParseDict({"n": 3}, Value()))
        await updater.add_artifact([types.Part(text="Totals:"), data])
        await updater.complete(said(updater, "PASS"))

    with listening(Plain(act)) as url:
        assert ask(url).unwrap() == 'unit:\nPASS\n\ne2e:\nPASS\n\nTotals:\n{"n": 3}'


@pytest.mark.parametrize("tail", ["/", "/.well-known/agent-card.json", "/deep/path", "?a=b"])
def test_addresses_as_people_write_them(tail):
    with listening(Plain(echo)) as url:
        assert ask(url + tail).unwrap() == "echo: hi"


def test_concurrent_calls_keep_apart():
    with listening(plain := Plain(echo)) as url:
        calls = [calling(url, f"{n}", f"c{n}") for n in range(5)]
        assert run_sync(gather(calls), defaults()).unwrap() == [f"echo: {n}" for n in range(5)]
    assert len({context.context_id for context in plain.contexts}) == 5


def test_a_task_id_continues_the_context_from_another_interpreter_but_not_another_store():
    def turn(store, **more):
        model = ScriptedModel(call("task", agent="far", prompt="go", **more), "ok")
        interpreter = defaults().provide(Model, model).provide(Store, store)
        agent.run_sync("x", session="same", interpreter=interpreter).unwrap()
        return model.requests[-1].messages[-1].text

    with listening(plain := Plain(echo)) as url:
        agent = Agent(subagents=[AgentSpec("far", url=url)], permissions=[allow("task")])
        store = MemoryStore()
        assert turn(store) == "echo: go\n\n[task_id: t1.1]"
        turn(store, task_id="t1.1")
        turn(MemoryStore())
    first, continued, stranger = (context.context_id for context in plain.contexts)
    assert first == continued != stranger


@pytest.mark.parametrize("repeats", [False, True])
def test_a_question_is_answered_in_the_same_task(repeats):
    async def act(context, queue):
        waiting = context.current_task
        if waiting and repeats:
            await queue.enqueue_event(waiting)
            await asyncio.sleep(0.1)
        updater = await begin(context, queue)
        if waiting:
            await updater.complete(said(updater, f"booked {context.get_user_input()}"))
        else:
            await updater.requires_input(said(updater, "Which day?"))

    with listening(plain := Plain(act)) as url:
        interpreter = defaults()
        assert "Which day?\n\n[It needs more" in run_sync(calling(url), interpreter).unwrap()
        assert run_sync(calling(url, "Monday"), interpreter).unwrap() == "booked Monday"
    assert len({context.task_id for context in plain.contexts}) == 1


def test_another_process_answers_the_question_in_the_servers_own_context(tmp_path):
    async def act(context, queue):
        if len(plain.contexts) == 1:
            raise InvalidParamsError("unknown context")
        waiting, updater = context.current_task, await begin(context, queue)
        if waiting or len(plain.contexts) > 2:
            await updater.complete(said(updater, f"booked {context.get_user_input()}"))
        else:
            await updater.requires_input(said(updater, "Which day?"))

    def turn(prompt, session="s", **more):
        model = ScriptedModel(call("task", agent="far", prompt=prompt, **more), "ok")
        interpreter = defaults(db=tmp_path / "db").provide(Model, model)
        agent.run_sync("x", session=session, interpreter=interpreter).unwrap()
        return model.requests[-1].messages[-1].text

    with listening(plain := Plain(act)) as url:
        agent = Agent(subagents=[AgentSpec("far", url=url)], permissions=[allow("task")])
        assert "Which day?" in turn("Book it.")
        fork = agent.fork("s").run_sync(defaults(db=tmp_path / "db")).unwrap()
        assert "booked Monday" in turn("Monday", task_id="t1.1")
        assert "booked Friday" in turn("Friday", task_id="t1.1")
        assert "booked Sunday" in turn("Sunday", fork, task_id="t1.1")
    ours, asked, answered, later, forked = plain.contexts
    assert ours.context_id != asked.context_id == answered.context_id == later.context_id
    assert asked.task_id == answered.task_id != later.task_id
    assert forked.context_id not in (ours.context_id, asked.context_id)


def test_a_server_that_takes_only_its_own_contexts():
    async def act(context, queue):
        if len(plain.contexts) == 1:
            raise InvalidParamsError("unknown context")
        await echo(context, queue)

    with listening(plain := Plain(act)) as url:
        assert run_sync(calling(url).bind(lambda _: calling(url)), defaults()).unwrap()
    ours, theirs, again = (context.context_id for context in plain.contexts)
    assert ours != theirs == again


@pytest.fixture
def unhurried(monkeypatch):
    """A stall must not use up the time that a cancelled call has to tell the server."""
    monkeypatch.setattr("effectagent.backends.a2a.client._GRACE", WAIT)


@backends
@pytest.mark.parametrize("delay", [0, 0.2], ids=["polling", "before the id is known"])
@pytest.mark.usefixtures("unhurried")
def test_cancelling_cancels_the_remote_task(backend, delay):
    async def act(context, queue):
        await asyncio.sleep(delay)
        await never(context, queue)

    def ready():
        while not (plain.started.wait(WAIT) and (delay or len(plain.headers) > 2)):
            plain.cancelled.wait(0.01)

    with listening(plain := Plain(act)) as url:
        anyio.run(run, race(calling(url), blocking(ready)), defaults(), backend=backend).unwrap()
        assert plain.cancelled.wait(WAIT)


@pytest.mark.usefixtures("unhurried")
def test_a_timeout_cancels_the_remote_task():
    for seconds in limits(0.5):
        with listening(plain := Plain(never)) as url:
            result = run_sync(calling(url), defaults().add(remote_agents(timeout=seconds)))
        if plain.started.is_set():
            break
    assert f"timed out after {seconds:g} s" in result.failure().message
    assert plain.cancelled.is_set()
    with pytest.raises(ValueError, match="more than 0"):
        remote_agents(timeout=0)


def _rpc_error(code):
    error = {"code": code, "message": "Not now."}
    return JSONResponse({"jsonrpc": "2.0", "id": 1, "error": error})


@pytest.fixture
def waits(monkeypatch):
    """The seconds that the client would have slept between its polls."""

    class Quick:
        def __getattr__(self, name):
            return getattr(anyio, name)

        async def sleep(self, seconds):
            asked.append(seconds)
            await anyio.sleep(0.001)

    asked = []
    monkeypatch.setattr("effectagent.backends.a2a.client.anyio", Quick())
    return asked


def _failing_polls(failures, act=echo):
    script = iter([None, None, *failures])  # The card and the message come first.
    return Plain(act, front=lambda _: next(script, None))


def test_failed_polls_lose_nothing(waits):
    failures = [Response("", 502), Response("<html>"), JSONResponse({"result": 7})]
    failures += map(_rpc_error, (-32603, -32001, -32000))
    failures += [Response("", 429)] * 12 + [Response("", 429, {"retry-after": "7"})]
    failures += [Response("", 503, {"retry-after": "9999"})]
    with listening(flaky := _failing_polls(failures)) as url:
        assert ask(url).unwrap() == "echo: hi"
    assert not flaky.cancelled.is_set()
    assert [seconds for seconds in waits if seconds > 2] == [7, 60]


@pytest.mark.usefixtures("unhurried", "waits")
def test_ten_failed_polls_in_a_row_end_the_task():
    with listening(broken := _failing_polls([_rpc_error(-32603)] * 10, never)) as url:
        assert "Not now." in problem(url)
        assert broken.cancelled.wait(WAIT)


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("failed", "failed"),
        ("reject", "rejected the task"),
        ("cancel", "cancelled the task"),
        ("requires_auth", "needs further authorisation"),
    ],
)
def test_a_task_that_ends_badly(ending, words):
    async def act(context, queue):
        updater = await begin(context, queue)
        await getattr(updater, ending)(said(updater, f"no use\nfor {KEY}"))

    with listening(Plain(act)) as url:
        assert problem(url) == f"the remote agent far {words}: no use for ***"


@pytest.mark.parametrize(
    ("front", "words"),
    [
        (lambda _: Response(KEY, 401), "HTTP 401 Unauthorized: check its headers"),
        (posts(Response(KEY, 401)), "HTTP 401 Unauthorized: check its headers"),
        (posts(Response(KEY, 500)), "HTTP 500"),
        (lambda _: Response("", 404), "no agent card"),
        (lambda _: Response("<html>"), "not valid A2A"),
        (lambda _: JSONResponse([1]), "not valid A2A"),
        (lambda _: JSONResponse({}), "offers neither"),
        (posts(Response(b"\xff\xfe\x00")), "not valid A2A"),
        (posts(Response("[" * 100_000)), "not valid A2A"),
        (posts(JSONResponse({"jsonrpc": "2.0", "id": 1, "result": {}})), "not valid A2A"),
        (posts(JSONResponse({"id": 1, "error": {"code": 1, "message": KEY}})), "an error"),
        (posts(Response(b" " * 32_000_001)), "more than 32,000,000 bytes"),
        (posts(Response(b"x", headers={"content-encoding": "gzip"})), "compressed"),
        (lambda scope: RedirectResponse(scope["path"]), "redirects"),
    ],
)
def test_a_server_that_misbehaves(front, words):
    with listening(Plain(echo, front=front)) as url:
        assert words in problem(url)


def test_a_server_that_is_down():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert f"cannot be reached at {address}" in problem(f"http://me:{KEY}@{address}")


def test_variables_are_read_at_each_call_and_never_come_back(monkeypatch):
    with listening(plain := Plain(echo)) as url:
        monkeypatch.setenv("FAR_URL", url)
        headers = {**HEADERS, "X-Team": "platform"}
        answer = ask("${FAR_URL}", prompt=f"{KEY} platform", headers=headers).unwrap()
        assert answer == "echo: *** platform"
        assert {seen["authorization"] for seen in plain.headers} == {f"Bearer {KEY}"}
        monkeypatch.setenv("FAR_KEY", "rotated")
        ask(url, headers=HEADERS).unwrap()
        assert plain.headers[-1]["authorization"] == "Bearer rotated"


def test_a_bad_declaration_sends_nothing(monkeypatch):
    with listening(plain := Plain(echo)) as url:
        assert "pass --trust" in problem(url, trusted=False)
        assert "pass --trust" in problem(url + "/${FAR_KEY}", headers={}, trusted=False)
        assert "UNSET_ONE is not set" in problem(url, headers={"A": "${UNSET_ONE}"})
        assert "must start with https://" in problem("")
        assert "must start with https://" in problem("file:///x")
        assert "address that is not valid" in problem(url + "x")
        monkeypatch.setenv("FAR_KEY", f"{KEY}\r\nX-Other: 1")
        assert "one line of ASCII" in problem(url)
        assert not plain.headers
        assert ask(url, headers={"X-Team": "a"}, trusted=False).unwrap() == "echo: hi"


@pytest.mark.parametrize("by", ["card", "redirected card", "redirected call"])
def test_nothing_follows_to_another_origin(by):
    with listening(other := Plain(echo)) as elsewhere:
        away = RedirectResponse(elsewhere)
        plain = {
            "card": Plain(echo, advertise=lambda _: elsewhere),
            "redirected card": Plain(echo, front=lambda _: away),
            "redirected call": Plain(echo, front=posts(away)),
        }[by]
        with listening(plain) as url:
            assert f"another origin, {elsewhere}," in problem(url)
    assert not other.headers


def test_a_card_that_names_its_own_server_differently():
    renamed = Plain(echo, advertise=lambda url: url.replace("127.0.0.1", "localhost"))
    with listening(renamed) as url:
        assert ask(url, headers=HEADERS).unwrap() == "echo: hi"
    assert {seen["host"] for seen in renamed.headers} == {url.removeprefix("http://")}


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setattr("effectagent.extras.find_spec", lambda _: None)
    with listening(Plain(echo)) as url:
        assert "pip install '.[a2a]'" in problem(url)


def test_the_sdks_are_not_imported_until_used():
    code = (
        "import sys, effectagent, effectagent.backends.a2a, effectagent.features.tracing;"
        "import effectagent.coding.cli.serve;"
        "effectagent.run_sync(effectagent.kernel.succeed(1), effectagent.defaults());"
        "print({'a2a', 'httpx2', 'starlette', 'uvicorn', 'opentelemetry'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
