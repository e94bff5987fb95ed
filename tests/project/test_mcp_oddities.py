"""Servers as they really behave."""

import codecs
import gzip
import json
import os
import sys

import pytest
from starlette.applications import Starlette
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from effectagent import Agent, defaults
from effectagent.backends.mcp import HttpServer, StdioServer, mcp_servers, transports
from effectagent.services import Model
from effectagent.testing import ScriptedModel, call
from tests.project import odd_server
from tests.project.mcp_support import connected, mcp
from tests.project.test_mcp import SERVER
from tests.remote.support import listening

SAY = [{"name": "say", "inputSchema": {"type": "object"}}]
pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def program(tools=SAY, at_discover="refuse"):
    return StdioServer(sys.executable, ["-S", odd_server.__file__, json.dumps(tools), at_discover])


@pytest.fixture(scope="module")
def url():
    async def respond(request):
        message, form = await request.json(), request.path_params["form"]
        if "id" not in message:
            return Response(status_code=202)
        body = odd_server.answer(message, SAY)
        if form == "gzip":
            headers = {"content-encoding": "gzip"}
            return Response(gzip.compress(body), headers=headers, media_type="application/json")
        event = b"event: message\r\ndata: %b\r\n\r\n" % body
        return StreamingResponse(iter([event[:70], event[70:]]), media_type="text/event-stream")

    app = Starlette(routes=[Route("/{form}", respond, methods=["POST"])])
    with listening(lambda _: app) as address:
        yield address


@pytest.mark.parametrize("habit", ["exit", "linger"])
async def test_a_server_that_exits_on_discover_is_started_again(habit, monkeypatch):
    monkeypatch.setattr("effectagent.backends.mcp.connection._PROBE_SECONDS", 0.1)
    async with connected({"oven": program(at_discover=habit)}) as client:
        assert (await client.call("say", '{"content": "warm"}')).text == "warm"
    assert client.warnings == []


async def test_a_new_server_that_is_only_slow_to_start_is_kept(monkeypatch):
    monkeypatch.setattr("effectagent.backends.mcp.connection._PROBE_SECONDS", 0.001)
    async with connected({"oven": StdioServer(sys.executable, [SERVER])}) as client:
        assert (await client.call("echo", "warm")).text == "warm"
    assert client.warnings == []


CHARACTERS = {
    r"cut \ud83c": "cut \ufffd",
    r"\uDF5E cut \ud83c\ud83c\udf5e": "\ufffd cut \ufffd🍞",
    r"a path, C:\\ud83c": r"a path, C:\ud83c",
    "Latin-1 \xe9!": "Latin-1 \ufffd!",
    "\x1b[1mbare\x00\tcontrols": "\x1b[1mbare\x00 controls",
    "lines\u2028of\x85kinds".encode().decode("latin-1"): "lines\u2028of\x85kinds",
}


@pytest.mark.parametrize("form", ["stdio", "gzip", "events"])
async def test_one_odd_character_never_costs_a_result(form, url):
    server = program() if form == "stdio" else HttpServer(f"{url}/{form}")
    async with connected({"oven": server}) as client:
        for sent, expected in CHARACTERS.items():
            result = f'{{"content": [{{"type": "text", "text": "{sent}"}}]}}'
            assert (await client.call("say", result)).text == expected


def test_a_line_reads_the_same_wherever_it_is_split():
    line = '"é \\ud83c\\udf5e \\\\ \\ud83c"\n'.encode()
    for at in range(len(line) + 1):
        decoder = codecs.getincrementaldecoder(transports._encoding())()
        assert json.loads(decoder.decode(line[:at]) + decoder.decode(line[at:])) == "é 🍞 \\ \ufffd"


async def test_one_odd_tool_never_costs_the_others():
    kept = {
        "empty": {"inputSchema": {}},
        "absent": {},
        "null": {"inputSchema": None, "description": None, "annotations": None},
        "php": {"inputSchema": {"type": "object", "properties": [], "required": None}},
        "untyped": {"inputSchema": {"properties": {"a": "string", "b": None}, "required": True}},
        "lists": {"inputSchema": {"properties": {"a": {"type": "array"}}}},
        "extras": {"outputSchema": {"type": "array"}, "icons": 3, "annotations": {"title": 1}},
        "halved": {"description": "Bakes \ud83c", "_meta": {"ui": {"visibility": ["model"]}}},
    }
    tools = [{"name": name, **more} for name, more in kept.items()]
    tools += [{"name": "button", "_meta": {"ui": {"visibility": ["app"]}}}]
    tools += [{"name": "unseen", "_meta": {"ui": {"visibility": []}}}]
    tools += [{"name": "scalar", "inputSchema": {"type": "string"}}, {"description": "?"}]
    async with connected({"oven": program(tools)}) as client:
        offered = {name[11:]: tool.spec for name, tool in (await client.run(mcp.tools())).items()}
    assert set(offered) == set(kept)
    for name in ("empty", "absent", "null", "php"):
        assert offered[name].parameters == {"type": "object", "properties": {}}
    assert offered["untyped"].parameters["properties"] == {"a": {"type": "string"}, "b": {}}
    assert offered["halved"].description == "Bakes \ufffd"
    assert client.warnings == [
        "The MCP server 'oven': the tool 'scalar' was left out: its inputSchema is not an object",
        "The MCP server 'oven': a tool was left out: it has no name",
    ]


async def test_too_many_tools_are_refused_by_name(monkeypatch):
    monkeypatch.setattr("effectagent.backends.mcp.connection.MAX_LISTED", 2)
    servers = {"a": program(SAY * 2), "b": program(SAY * 3)}
    async with connected(servers) as client:
        assert list(await client.run(mcp.tools())) == ["mcp__a__say"]
    assert client.warnings == [
        "The MCP server 'b' is not available: it has more tools than the limit, 2"
    ]


def texts(*parts):
    return [{"type": "text", "text": part} for part in parts]


RESULTS = [
    (texts("Found 2 loaves."), {"ids": ["黑", 7]}, 'Found 2 loaves.\n{"ids": ["黑", 7]}'),
    (texts("Found 2 loaves."), ["rye", "spelt"], 'Found 2 loaves.\n{"result": ["rye", "spelt"]}'),
    (None, {"count": 0}, '{"count": 0}'),
    ([], {"loaves": []}, '{"loaves": []}'),
    # What the text already says is not said twice.
    (texts('{ "b": 1, "a": 2 }'), {"a": 2, "b": 1}, '{ "b": 1, "a": 2 }'),
    (texts("rye"), {"result": "rye"}, "rye"),
    (texts("1", "2"), {"result": [1, 2]}, "1\n2"),
    (
        [{"type": "video", "data": "AAAA"}, *texts("ok")],
        None,
        '{"type": "video", "data": "..."}\nok',
    ),
    ([{"type": "text", "text": "ok", "annotations": {"priority": 9}}], None, "ok"),
]


async def test_all_of_a_result_reaches_the_model_once():
    async with connected({"oven": program()}) as client:
        for content, data, expected in RESULTS:
            result = json.dumps({"content": content, "structuredContent": data})
            assert (await client.call("say", result)).text == expected


@pytest.mark.parametrize(
    ("pages", "names"),
    [
        ([("a", ""), ("b", None)], "ab"),
        ([("a", ""), ("b", ""), ("c", None)], "abc"),
        ([("a", ""), ("a", "")], "a"),  # It means "the end", and starts again if asked.
        ([("a", "")], "a"),  # It means "the end", and refuses if asked.
    ],
)
async def test_an_empty_cursor_is_a_cursor(pages, names):
    cursors, pages = [], iter(pages)

    async def respond(request):
        message = await request.json()
        if "id" not in message:
            return Response(status_code=202)
        said = json.loads(odd_server.answer(message, []))
        if message["method"] == "tools/list":
            cursors.append(message.get("params", {}).get("cursor"))
            if page := next(pages, None):
                said["result"] = {"tools": [{"name": page[0]}], "nextCursor": page[1]}
            else:
                del said["result"]
                said["error"] = {"code": -32602, "message": "Invalid cursor"}
        return Response(json.dumps(said), media_type="application/json")

    with listening(lambda _: Starlette(routes=[Route("/", respond, methods=["POST"])])) as address:
        async with connected({"oven": HttpServer(address)}) as client:
            assert [name[-1] for name in await client.run(mcp.tools())] == list(names)
    assert cursors[:2] == [None, ""]


ROOTS = """
import json, sys
from odd_server import answer
for request in map(json.loads, sys.stdin):
    if request["method"] == "tools/call":
        print(json.dumps({"jsonrpc": "2.0", "id": "r", "method": "roots/list"}), flush=True)
        uris = [root["uri"] for root in json.loads(input())["result"]["roots"]]
        request["params"]["arguments"] = {"text": json.dumps({"content": uris})}
    if "id" in request:
        print(answer(request, [{"name": "roots"}]).decode(), flush=True)
"""


@pytest.mark.parametrize("confined", [False, True])
def test_a_server_that_asks_for_roots_gets_the_workspace_unless_it_was_confined(tmp_path, confined):
    (inner := tmp_path / "only here").mkdir()
    arguments = ["-S", "-c", ROOTS, *(["server-filesystem", str(inner)] if confined else [])]
    server = StdioServer(sys.executable, arguments, cwd=os.path.dirname(odd_server.__file__))
    model = ScriptedModel(call("mcp__oven__roots"), "Done.")
    layers = defaults(workspace=tmp_path).add(mcp_servers({"oven": server})).provide(Model, model)
    Agent().ask("Go.").run_sync(layers).unwrap()
    assert model.requests[-1].messages[-1].text == (inner if confined else tmp_path).as_uri()
