"""Resources, prompts, progress, questions and changes, on the SDK's server and on npm's."""

import pytest
from mcp.server import MCPServer
from mcp.server.mcpserver.prompts.base import AssistantMessage, UserMessage

from effectagent.adapters.mcp import HttpServer
from effectagent.cli.commands import available
from tests.project.mcp_support import connected, everything, mcp
from tests.remote.support import listening

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def bakery():
    server = MCPServer("oven", log_level=None)

    @server.resource("menu://today", description="What is on sale.")
    def menu() -> str:
        return "Rye and spelt."

    @server.resource("recipe://{loaf}", mime_type="text/plain")
    def recipe(loaf: str) -> bytes:
        return f"Soak the {loaf}.".encode()

    @server.prompt()
    def order(loaf: str, note: str = "none") -> str:
        """Order a loaf."""
        return f"Order {loaf}. Note: {note}."

    @server.prompt()
    def review(code: str) -> list:
        return [UserMessage(code), AssistantMessage("Which part?")]

    return server


@pytest.fixture(scope="module")
def oven():
    with listening(lambda _: bakery().streamable_http_app()) as url:
        yield {"oven": HttpServer(f"{url}/mcp")}


async def test_resources_are_listed_and_read(oven):
    async with connected(oven) as client:
        assert (await client.call("list_resources")).text == (
            "menu://today (menu) What is on sale.\nrecipe://{loaf} (recipe)"
        )
        for uri, text in (("menu://today", "Rye and spelt."), ("recipe://rye", "Soak the rye.")):
            assert (await client.call("read_resource", raw=f'{{"uri": "{uri}"}}')).text == text
        assert "menu://never" in await client.call("read_resource", raw='{"uri": "menu://never"}')
        assert (await client.call("read_resource")).is_error


async def test_a_server_that_lists_no_resources_gets_no_tools_for_them():
    with listening(lambda _: MCPServer("bare", log_level=None).streamable_http_app()) as url:
        async with connected({"bare": HttpServer(f"{url}/mcp")}) as client:
            assert (await client.run(mcp.tools()), client.warnings) == ({}, [])


async def test_prompts_are_commands(oven, repo):
    async with connected(oven) as client:
        commands = await client.run(available(repo))
        order, review = commands["mcp__oven__order"], commands["mcp__oven__review"]
        assert (order.description, order.hint) == ("Order a loaf.", "loaf [note]")
        for typed, prompt in {
            "rye": "Order rye. Note: none.",
            '"dark rye" by noon, please': "Order dark rye. Note: by noon, please.",
            "note=x=1 rye": "Order rye. Note: x=1.",
            "rye don't slice": "Order rye. Note: don't slice.",
        }.items():
            assert await client.run(order.expand(typed)) == prompt
        assert await client.run(review.expand('f("a",\n  b)')) == (
            'user: f("a",\n  b)\n\nassistant: Which part?'
        )
        for typed, problem in (("", "loaf is missing"), ("loaf=a note=b c", "left for 'c'")):
            message = (await client.runtime.run(order.expand(typed))).failure().message
            assert message.endswith(f"{problem}. Write: /mcp__oven__order loaf [note]")


async def test_npms_server_has_it_all(repo):
    async with connected({"oven": everything()}) as client:
        uri = (await client.call("list_resources")).text.split()[0]
        assert "#" in (await client.call("read_resource", raw=f'{{"uri": "{uri}"}}')).text
        command = (await client.run(available(repo)))["mcp__oven__args-prompt"]
        assert "Oslo" in await client.run(command.expand("Oslo"))
    assert client.warnings == []
