"""Resources, prompts, progress, questions and changes, on the SDK's server and on npm's."""

from typing import Annotated

import anyio
import pytest
from mcp.server import MCPServer
from mcp.server.elicitation import ElicitationResult
from mcp.server.mcpserver import Context, Elicit, Resolve
from mcp.server.mcpserver.prompts.base import AssistantMessage, UserMessage
from mcp.types import ToolListChangedNotification
from pydantic import BaseModel
from starlette.responses import Response

from effectagent import Agent, Refuse, Supply, ToolContext
from effectagent.backends.mcp import HttpServer, mcp_servers
from effectagent.backends.mcp.exchange import Exchange, asker
from effectagent.backends.runtimes.live import open_runtime
from effectagent.coding.cli.commands import available
from effectagent.domain import SessionInfo, ToolProgress, View, Warned
from effectagent.kernel import around, provide
from effectagent.layers import approvals
from effectagent.services import Approval, Tools
from effectagent.testing import ScriptedApproval, call
from tests.project.mcp_support import connected, everything, mcp
from tests.remote.support import listening
from tests.support import Bench
from tests.timing import limits

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Size(BaseModel):
    size: str


def ask_size() -> Elicit[Size]:
    return Elicit("Which size?", Size)


STARTS = []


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

    @server.tool()
    async def bake(ctx: Context) -> str:
        await ctx.report_progress(1, 2, "Rising.")
        return "Baked."

    @server.tool()
    def slice_it(
        size: Annotated[ElicitationResult[Size], Resolve(ask_size)],
    ) -> str:
        return size.data.size if size.action == "accept" else size.action

    @server.tool()
    async def interview(ctx: Context) -> str:
        """Asks in the middle of the call, as only the older protocols allow."""
        STARTS.append(1)
        answers = [await ctx.elicit(f"Size of loaf {n}?", Size) for n in (1, 2)]
        return " and ".join(answer.data.size for answer in answers)

    @server.tool()
    async def learn(ctx: Context) -> str:
        server.add_tool(lambda: "Iced.", name="ice")
        if ctx.protocol_version > "2026":
            await ctx.notify_tools_changed()
        else:
            await ctx.session.send_notification(ToolListChangedNotification(), ctx.request_id)
        return "Learnt."

    return server


def older(app):
    """The same server, as it was before the protocol of 2026."""

    async def refusing(scope, receive, send):
        is_new = dict(scope.get("headers", ())).get(b"mcp-protocol-version", b"") > b"2026"
        await (Response(status_code=400) if is_new else app)(scope, receive, send)

    return refusing


@pytest.fixture(scope="module")
def ovens():
    with (
        listening(lambda _: bakery().streamable_http_app()) as new,
        listening(lambda _: older(bakery().streamable_http_app())) as old,
        listening(lambda _: bakery().sse_app()) as sse,
    ):
        yield {
            "new": {"oven": HttpServer(f"{new}/mcp")},
            "old": {"oven": HttpServer(f"{old}/mcp")},
            "sse": {"oven": HttpServer(f"{sse}/sse", sse=True)},
        }


@pytest.fixture
def oven(ovens):
    STARTS.clear()
    return ovens["new"]


def bench(servers, *names, layers=(), **options):
    """A model that calls these tools of the server in turn."""
    calls = [call(f"mcp__oven__{name}") if isinstance(name, str) else name for name in names]
    return Bench(*calls, "Done.", layers=[mcp_servers(servers, **options), *layers])


AGENT = Agent(tools=[])
LARGE, SMALL = Supply({"size": "large"}), Supply({"size": "small"})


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


@pytest.mark.parametrize("era", ["new", "old", "sse"])
async def test_progress_is_an_event_and_a_question_reaches_the_user(era, ovens):
    approval = ScriptedApproval(LARGE, Refuse())
    run = bench(
        ovens[era], "bake", "slice_it", "slice_it", layers=[provide(Approval).value(approval)]
    )
    await AGENT.ask("Go.").run(run.interpreter)
    assert [result.text for result in run.results()] == ["Baked.", "large", "decline"]
    assert [(e.call.name, e.text, e.done, e.total) for e in run.heard(ToolProgress)] == [
        ("mcp__oven__bake", "Rising.", 1, 2)
    ]
    assert approval.questions[0].message == "The MCP server 'oven' asks: Which size?"
    assert approval.questions[0].schema["required"] == ["size"]


async def test_the_time_that_a_person_takes_is_not_the_servers(oven):
    for seconds in limits(0.2):

        async def slowly(_, seconds=seconds):
            await anyio.sleep(seconds * 1.1)
            return LARGE

        run = bench(oven, "slice_it", layers=[approvals(slowly)], timeout=seconds)
        await AGENT.ask("Go.").run(run.interpreter)
        if run.results()[0].text == "large":
            break


@pytest.mark.parametrize("era", ["old", "sse"])
async def test_a_paused_call_is_held_open_and_runs_once(era, ovens, oven):
    run = bench(ovens[era], "interview")
    async with open_runtime(run.interpreter) as runtime:
        result = await runtime.run(AGENT.ask("Go.", session="s"))
        for answer in (LARGE, SMALL):
            (question,) = result.failure().questions
            (await runtime.run(AGENT.decide(question, answer))).unwrap()
            result = await runtime.run(AGENT.resume("s"))
    assert (run.results()[0].text, len(STARTS)) == ("large and small", 1)


@pytest.mark.parametrize(
    ("era", "name", "answers", "said"),
    [
        ("new", "slice_it", [LARGE], "large"),
        ("old", "interview", [LARGE, SMALL], "large and small"),
    ],
)
async def test_a_question_can_be_answered_after_a_restart(era, name, answers, said, ovens):
    run = bench(ovens[era], name)
    result = await AGENT.ask("Go.", session="s").run(run.interpreter)
    for answer in answers:
        (question,) = result.failure().questions
        (await AGENT.decide(question, answer).run(run.interpreter)).unwrap()
        result = await AGENT.resume("s").run(run.interpreter)
    assert run.results()[0].text == said


async def test_a_question_is_never_shown_to_another_session():
    def exchange(root):
        return Exchange(ToolContext(View(SessionInfo(root, root)), "1.1"))

    ours, also_ours, theirs = exchange("a"), exchange("a"), exchange("b")
    assert asker([ours, also_ours], may_guess=True) is ours
    assert asker([ours, theirs], may_guess=True) is None
    assert asker([ours], may_guess=False) is None


@pytest.mark.parametrize("era", ["new", "old", "sse"])
async def test_a_run_takes_up_a_servers_new_tools(era, ovens):
    @around(Tools.run)
    async def patient(inner, made, context):
        """Since 2026 the news comes on another stream, so it may be later than the result."""
        output = await inner.run(made, context)
        while era == "new" and "mcp__oven__ice" not in await mcp.tools():
            await anyio.sleep(0.01)
        return output

    run = bench(ovens[era], "learn", "ice", layers=[patient])
    await AGENT.ask("Go.").run(run.interpreter)
    assert ["mcp__oven__ice" in [t.name for t in r.tools] for r in run.requests()[:2]] == [
        False,
        True,
    ]
    assert run.results()[1].text == "Iced."


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_npms_server_has_it_all(repo):
    uri = "demo://resource/static/document/features.md"
    run = bench(
        {"oven": everything()},
        "list_resources",
        call("mcp__oven__read_resource", uri=uri),
        call("mcp__oven__trigger-long-running-operation", duration=0.02, steps=2),
        "trigger-elicitation-request",
        call("mcp__oven__get-structured-content", location="Chicago"),
        layers=[approvals(lambda _: Supply({"name": "Rye"}))],
    )
    async with open_runtime(run.interpreter) as runtime:
        (await runtime.run(AGENT.ask("Go."))).unwrap()
        command = (await runtime.run(available(repo))).unwrap()["mcp__oven__args-prompt"]
        assert "Oslo" in (await runtime.run(command.expand("Oslo"))).unwrap()
    listed, read, _, asked, structured = (result.text for result in run.results())
    assert uri in listed
    assert read.startswith("# Everything Server")
    assert "Name: Rye" in asked
    assert structured.count("temperature") == 1
    assert {event.total for event in run.heard(ToolProgress)} == {2}
    assert run.heard(Warned) == []


async def test_a_servers_words_are_cut():
    server = MCPServer("oven", instructions="§" * 32_001, log_level=None)

    @server.tool(name="t" * 54, description="d" * 8001)
    async def chatter(ctx: Context) -> str:
        await ctx.report_progress(1, 2, "p" * 4001)
        return "Said."

    with listening(lambda _: server.streamable_http_app()) as url:
        servers = {"oven": HttpServer(f"{url}/mcp")}
        async with connected(servers) as client:
            (tool,) = (await client.run(mcp.tools())).values()
            (instructions,) = await client.run(mcp.instructions())
        run = bench(servers, call(tool.spec.name))
        await AGENT.ask("Go.").run(run.interpreter)
    assert (len(tool.spec.name), tool.spec.description) == (64, "d" * 8000)
    assert instructions.text == "§" * 32_000
    assert [event.text for event in run.heard(ToolProgress)] == ["p" * 4000]


async def test_a_paused_call_is_held_open_only_for_a_while(ovens, oven, monkeypatch):
    monkeypatch.setattr("effectagent.backends.mcp.exchange.HELD_SECONDS", 0)
    run = bench(ovens["old"], "interview")
    async with open_runtime(run.interpreter) as runtime:
        (question,) = (await runtime.run(AGENT.ask("Go.", session="s"))).failure().questions
        (await runtime.run(AGENT.decide(question, LARGE))).unwrap()
        (question,) = (await runtime.run(AGENT.resume("s"))).failure().questions
    assert question.message.endswith("loaf 2?") and len(STARTS) == 2


async def test_a_servers_event_has_a_largest_size(monkeypatch):
    monkeypatch.setattr("effectagent.backends.mcp.transports._MAX_EVENT", 10_000)
    server = MCPServer("oven", log_level=None)
    server.add_tool(lambda text: "x" * len(text), name="say", structured_output=False)
    with listening(lambda _: older(server.streamable_http_app())) as url:
        async with connected({"oven": HttpServer(f"{url}/mcp")}) as client:
            assert (await client.call("say", "x" * 9500)).text == "x" * 9500
            assert "10000" in await client.call("say", "x" * 10_001)
