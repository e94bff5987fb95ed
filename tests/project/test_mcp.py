import os
import re
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import anyio
import anyio.lowlevel
import pytest

from effectagent.backends.mcp import HttpServer, StdioServer, mcp_servers
from effectagent.backends.runtimes.live import run_sync
from effectagent.backends.runtimes.simulation import run_pure
from effectagent.domain import Instructions, ToolError
from effectagent.kernel import Interpreter, fail, gather, locally
from effectagent.services import Events
from tests.project.mcp_support import connected, mcp
from tests.project.support import Heard
from tests.timing import limits

SERVER = str(Path(__file__).with_name("mcp_server.py"))
STDIO = StdioServer(sys.executable, [SERVER], {"TOKEN": "sk-right"})
KEY = {"Key": "Bearer sk-right"}
pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@contextmanager
def serving():
    with subprocess.Popen([sys.executable, SERVER, "http"], stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def url():
    with serving() as address:
        yield address


def is_alive(pid):
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    return True


def script(code, *arguments, **options):
    return StdioServer(sys.executable, ["-Sc", code, *map(str, arguments)], **options)


@pytest.mark.parametrize("transport", ["stdio", "mcp", "sse"])
async def test_a_real_server_on_each_transport(transport, url, capfd):
    server = {"type": transport, "url": f"{url}/{transport}", "headers": KEY}
    async with connected({"oven": STDIO if transport == "stdio" else server}) as client:
        tools, again = await client.run(gather([mcp.tools(), mcp.tools()]))
        assert tools is again
        assert len(tools) == 10  # From four pages.
        assert all(re.fullmatch(r"mcp__oven__[\w-]{1,53}", name) for name in tools)
        assert [name for name in tools if tools[name].spec.repeatable] == ["mcp__oven__echo"]
        assert tools["mcp__oven__echo"].spec.parameters == {"type": "object", "properties": {}}
        said = await client.run(mcp.instructions())
        assert said == (Instructions("oven", "Preheat.", tuple(tools)),)

        assert (await client.call("echo", "面包")).text == "面包"
        odd = [name[11:] for name in tools if name[11:14] in ("a_b", "lon")]
        assert [(await client.call(name)).text for name in odd] == ["a.b", "a_b", "long" * 30]
        picture = await client.call("picture")
        assert [image.media_type for image in picture.images] == ["image/png"]
        assert "image/svg+xml content was left out" in picture.text
        refused = await client.call("refuse", "bad key sk-right")
        assert (refused.is_error, refused.text) == (True, "bad key ***")
        for raw in ("[]", "{", '{"text": "\\ud800"}'):
            assert "Invalid arguments" in await client.call("echo", raw=raw)
        assert client.warnings == []
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_a_server_that_hangs_costs_one_call():
    for seconds in limits(0.5):
        async with connected({"oven": STDIO}, timeout=seconds) as client:
            before, hung, after = [await client.call(name) for name in ("pid", "hang", "pid")]
        if "timed out" not in f"{before} {after}":
            break
    assert f"timed out after {seconds:g} s" in hung
    assert before.text == after.text


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_server_that_dies_costs_one_call(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-ours")
    async with connected({"oven": STDIO}) as client:
        assert (await client.call("env", "OPENAI_API_KEY")).text == "None"
        assert (await client.call("env", "TOKEN")).text == "sk-right"
        first = (await client.call("pid")).text
        assert "out of flour" in await client.call("die")
        second = (await client.call("pid")).text
        assert second != first
        assert is_alive(second)
    assert not is_alive(second)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_http_server_that_dies_gives_tool_errors():
    with serving() as address:
        async with connected({"oven": HttpServer(f"{address}/mcp", KEY)}) as client:
            assert "was lost" in await client.call("die")
            assert "is down" in await client.call("echo")


async def test_servers_that_cannot_start_warn_once_and_show_no_secret(url, capfd, monkeypatch):
    monkeypatch.setenv("PASS", "sk-passed")
    leak = "import os, sys; sys.exit(f'refused {os.environ[\"A\"]} {sys.argv[1:]}')"
    arguments = ["-Sc", leak, "${PASS}", "--token=sk-flag", "db://me:sk-word@host"]
    with socket.socket() as unserved:  # Ours, and not listening.
        unserved.bind(("127.0.0.1", 0))
        servers = {
            "absent": StdioServer("no-such-program"),
            "crashes": {"command": sys.executable, "args": arguments, "env": {"A": "sk-env"}},
            "down": HttpServer(f"http://127.0.0.1:{unserved.getsockname()[1]}/?key=sk-query"),
            "locked": HttpServer(f"{url}/mcp", {"Key": "Bearer sk-wrong"}),
            "old": HttpServer(f"{url}/sse?key=sk-query", sse=True),
            "oven": HttpServer(f"{url}/mcp", KEY),
        }
        async with connected(servers) as client:
            await client.run(gather([mcp.tools(), mcp.instructions()]))
            assert (await client.call("echo", "fine")).text == "fine"
    absent, crashes, down, locked, old = client.warnings
    assert "no-such-program" in absent
    assert "refused ***" in crashes
    assert "'down'" in down
    assert "HTTP 401" in locked
    assert "401" in old
    assert "sk-" not in str(client.warnings)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_servers_start_together_and_silent_ones_are_ended(tmp_path):
    # Each leaves only once the other has started.
    meet = (
        "import os, sys, time; open(sys.argv[1], 'w').close()\n"
        "while not os.path.exists(sys.argv[2]): time.sleep(0.01)\n"
        "sys.exit('met')"
    )
    a, b, pid = tmp_path / "a", tmp_path / "b", tmp_path / "pid"
    deaf = "import os, sys, time; print(os.getpid(), file=open(sys.argv[1], 'w')); time.sleep(600)"
    async with connected({"a": script(meet, a, b), "b": script(meet, b, a)}) as client:
        assert await client.run(mcp.tools()) == {}
    assert [warning.endswith("met") for warning in client.warnings] == [True, True]
    for seconds in limits(0.3):
        async with connected({"deaf": script(deaf, pid)}, start_timeout=seconds) as client:
            assert await client.run(mcp.tools()) == {}
        if pid.exists() and pid.read_text():
            break
    assert f"did not start in {seconds:g} s" in client.warnings[0]
    assert not is_alive(pid.read_text())


@pytest.mark.parametrize("turns", [0, 1, 2, 3, 50])
async def test_cancelling_a_run_ends_a_server_that_is_starting(turns, monkeypatch):
    """The cancellation comes this many turns of the event loop after the process was made."""
    pids, spawn = [], subprocess.Popen.__init__

    def noted(process, arguments, *more, **options):
        spawn(process, arguments, *more, **options)
        if "-Sc" in arguments:
            pids.append(process.pid)

    async def start():
        async with connected({"mute": script("import sys; sys.stdin.read()")}) as client:
            await client.run(mcp.tools())

    monkeypatch.setattr(subprocess.Popen, "__init__", noted)
    async with anyio.create_task_group() as group:
        group.start_soon(start)
        while not pids:
            await anyio.lowlevel.checkpoint()
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
        group.cancel_scope.cancel()
    assert [is_alive(pid) for pid in pids] == [False]


async def test_a_server_that_fails_as_it_is_cancelled_does_not_fail_the_runtime(monkeypatch):
    """Trio then raises the error and the cancellation as one group, which is no `Exception`."""
    started = anyio.Event()

    async def break_off():
        try:
            started.set()
            await anyio.sleep_forever()
        finally:
            raise ConnectionError("closed")

    @asynccontextmanager
    async def stdio(transport, server):
        async with anyio.create_task_group() as group:
            group.start_soon(break_off)
            await anyio.sleep_forever()
            yield

    monkeypatch.setattr("effectagent.backends.mcp.transports.Transport.stdio", stdio)
    async with connected({"a": STDIO}) as client, anyio.create_task_group() as group:
        group.start_soon(client.run, mcp.tools())
        await started.wait()
        group.cancel_scope.cancel()
    assert client.warnings == []


def test_nothing_starts_unasked_and_failures_pass_through_whole(tmp_path):
    layer = mcp_servers({"a": script("import sys; open(sys.argv[1], 'w')", tmp_path / "ran")})
    assert run_sync(locally(fail(ToolError("no")), layer)).failure() == ToolError("no")
    assert not (tmp_path / "ran").exists()
    assert run_pure(mcp.tools(), Interpreter(mcp_servers({}))).unwrap() == {}


def test_without_the_extra_there_is_one_line(monkeypatch):
    monkeypatch.setattr("effectagent.extras.find_spec", lambda _: None)
    heard = Heard()
    interpreter = Interpreter(mcp_servers({"a": STDIO, "b": STDIO})).provide(Events, heard)
    assert run_sync(mcp.tools(), interpreter).unwrap() == {}
    (warning,) = heard.warnings
    assert "pip install" in warning


def test_a_bad_description_fails_at_once():
    with pytest.raises(ValueError, match="""'oven': it needs a "command" or a "url\""""):
        mcp_servers({"oven": {"cmd": "x"}})
