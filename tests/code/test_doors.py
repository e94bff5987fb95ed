"""Programs beside the real parts: an MCP server, git, the tracing SDK and Temporal."""

import asyncio
import sys
from functools import partial

import pytest
from temporalio import activity

from effectagent import Agent, defaults, run, run_pure, tool
from effectagent.backends.mcp import StdioServer
from effectagent.backends.temporal.layer import temporal, work
from effectagent.layers import mcp_servers
from effectagent.services import Model
from effectagent.testing import FunctionModel, ScriptedModel, doubles
from tests.code.test_calls import PAUSE, PRINTED, REFUNDS, Shop, program
from tests.observing.test_spans import Traces
from tests.support import echo
from tests.system.harness import fill
from tests.unattended.desk import Desk, tree

SERVER = """
from mcp.server import MCPServer
server = MCPServer("shop")

@server.tool()
def words(text: str) -> list[str]:
    return text.split()

@server.tool()
def same(text: str) -> str:
    return text

@server.tool()
def count(text: str) -> dict[str, int]:
    return {"result": len(text)}

@server.tool()
def first(text: str) -> str | None:
    return text[:1] or None

server.run()
"""


def test_an_mcp_server_gives_its_data():
    code = """\
tools = mcp__shop__words, mcp__shop__same, mcp__shop__count, mcp__shop__first
[await tool(text=text) for tool in tools for text in ("", "7", "a b")]"""
    model = ScriptedModel(program(code), "Done.")
    servers = mcp_servers({"shop": StdioServer(sys.executable, ("-c", SERVER))})
    Agent(tools=["run_code"]).ask("Go.").run_sync(doubles(model).add(servers)).unwrap()
    sizes = [{"result": size} for size in (0, 1, 3)]
    assert model.requests[1].messages[-1].text == str(
        [[], ["7"], ["a", "b"], "", "7", "a b", *sizes, None, "7", "a"]
    )
    assert "mcp__shop__words(text: str) -> Any" in "".join(
        each.description for each in model.requests[0].tools
    )


def test_what_a_program_did_to_files_is_undone(tmp_path):
    desk = Desk(tmp_path)
    fill(desk.work, {"a.txt": "one\n"})
    start = tree(desk.work)
    desk.agent = Agent(tools=["*", "run_code"], permissions=desk.agent.permissions)
    desk.turn(
        program("await edit(path='a.txt', old='one', new='1')\nawait bash(command='touch b')")
    )
    assert desk.rewind().unwrap().restored == ("a.txt", "b") and tree(desk.work) == start


def test_a_programs_calls_are_spans_below_it():
    traces = Traces()
    world = traces.over(ScriptedModel(program("await echo(text=await echo(text='a'))"), "Done."))
    run_pure(Agent(tools=[echo, "run_code"]).ask("Go."), world).unwrap()
    assert traces.paths()["invoke_agent main > execute_tool run_code > execute_tool echo"] == 2


@pytest.mark.slow
@pytest.mark.temporal
def test_on_temporal_a_program_waits_for_subagents_and_for_approval(temporal_server, tmp_path):
    tasks = "print([await task(agent='helper', prompt=word) for word in 'ab'])\n"

    def reply(request):
        is_first = len(request.messages) == 1 and not request.source.depth
        return program(tasks + REFUNDS) if is_first else request.messages[-1].text

    shop, address = Shop(subagents=[Agent(name="helper")]), f"{temporal_server.address}/code"
    here = defaults(db=tmp_path / "db")
    client = here.add(temporal(address), PAUSE)

    async def main():
        worker = asyncio.create_task(
            work(shop.agent, here.provide(Model, FunctionModel(reply)), address)
        )
        try:
            (asked,) = (await run(shop.agent.ask("Go.", session="s"), client)).failure().questions
            (await run(shop.agent.decide(asked, "once"), client)).unwrap()
            return (await run(shop.agent.resume("s"), client)).unwrap().text
        finally:
            worker.cancel()
            await asyncio.wait([worker])

    assert asyncio.run(main()) == f"['a', 'b']\n{PRINTED}"
    assert shop.ran == ["order 0", "order 1", "order 7", "refund 3"]


@pytest.mark.slow
@pytest.mark.temporal
@pytest.mark.parametrize(
    "code",
    [
        "[await note(number=n) for n in range(4)]",
        "import asyncio\nlist(await asyncio.gather(*[note(number=n) for n in range(4)]))",
    ],
)
def test_a_worker_that_stops_leaves_the_rest_of_a_program(temporal_server, tmp_path, code):
    workers, ran, address = [], [], f"{temporal_server.address}/leaving{len(code)}"

    @tool(concurrent=False)
    async def note(number: int) -> int:
        ran.append((number, len(workers)))
        if number == 1:
            workers[0].cancel()
            await activity.wait_for_worker_shutdown()
        return number

    def reply(request):
        return program(code) if len(request.messages) == 1 else request.messages[-1].text

    agent, here = Agent(tools=[note, "run_code"]), defaults(db=tmp_path / "db")

    async def main():
        serving = partial(work, agent, here.provide(Model, FunctionModel(reply)), address)
        workers.append(asyncio.create_task(serving()))
        answer = asyncio.create_task(run(agent.ask("Go."), here.add(temporal(address))))
        await asyncio.wait(workers)
        workers.append(asyncio.create_task(serving()))
        try:
            return (await answer).unwrap().text
        finally:
            workers[1].cancel()
            await asyncio.wait(workers)

    assert asyncio.run(main()) == "[0, 1, 2, 3]"
    assert ran == [(0, 1), (1, 1), (2, 2), (3, 2)]
