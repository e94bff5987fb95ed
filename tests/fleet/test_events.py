"""`Runtime.events` gives the same on every store and on Temporal, from any cursor."""

import anyio
import pytest

from effectagent import Agent, Approve, Retry, ToolContext, ask, defaults, open_runtime
from effectagent.domain import QuestionAsked, RunEnded, RunPaused, ToolStarted
from effectagent.layers import approvals, temporal
from effectagent.presets import ag_ui_app, work
from effectagent.services import Model
from effectagent.testing import FunctionModel, call
from tests.fleet.world import MODEL, Fleet, make_agent
from tests.remote.support import listening
from tests.web.test_ag_ui import body, post

pytestmark = [pytest.mark.temporal, pytest.mark.postgres, pytest.mark.anyio]
PAUSE = approvals(lambda question: "pause")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def fleet(temporal_server, postgres, tmp_path_factory):
    with Fleet(temporal_server, postgres.database(), tmp_path_factory.mktemp("fleet")) as fleet:
        fleet.start()
        yield fleet


async def lasting(events):
    return [event async for event in events if event.position]


async def hopping(runtime, session, cursor=None):
    """Reconnect after every event, until the run ends or pauses."""
    found = []
    while True:
        events = runtime.events(session, after=cursor)
        event = await anext(events, None)
        await events.aclose()
        if event is None:
            return found
        found.append(event)
        cursor = event.cursor


@pytest.mark.parametrize("where", ["sqlite", "postgres", "temporal"])
@pytest.mark.parametrize("plan", ["busy", "askers", "deep"])
async def test_a_reader_elsewhere_gets_every_event_once(fleet, tmp_path, where, plan):
    agent, session = make_agent(tmp_path, max_depth=2), f"{where}-{plan}"
    db = tmp_path / "db" if where == "sqlite" else fleet.db
    writer = fleet.client if where == "temporal" else defaults(db=db).add(MODEL)

    async def follow(writing, reading):
        (await writing.start(agent.ask(plan, session=session))).unwrap()
        heard = await hopping(reading, session)
        if plan != "busy":
            assert isinstance(heard[-1], RunPaused) and len(heard[-1].questions) == 3
            assert not heard[-1].source.depth
            for question in heard[-1].questions:
                (await writing.run(agent.decide(question, "once"))).unwrap()
            (await writing.start(agent.resume(session))).unwrap()
            heard += await hopping(reading, session, heard[-1].cursor)
        return heard

    async with open_runtime(writer.add(PAUSE)) as writing, open_runtime(defaults(db=db)) as reading:
        heard = await follow(writing, reading)
        whole = await lasting(reading.events(session))
    assert heard[-1].answer.text == f"Finished {plan}." and not heard[-1].source.depth
    for id in {event.source.session for event in heard + whole}:
        own = [
            [(type(e), e.position) for e in es if e.source.session == id] for es in (heard, whole)
        ]
        assert own[0] == own[1]
    ends = {"busy": 3, "askers": 4, "deep": 5}[plan]
    assert sum(isinstance(event, RunEnded) for event in heard) == ends
    assert sum(isinstance(event, QuestionAsked) for event in heard) == 3 * (plan != "busy")


async def test_a_run_on_temporal_outlives_the_runtime_that_started_it(fleet):
    async with open_runtime(fleet.client) as runtime:
        (await runtime.start(fleet.agent.ask("held", session="left"))).unwrap()
        async for event in runtime.events("left"):
            if isinstance(event, ToolStarted) and event.call.name == "hold":
                break
    fleet.open_gate()
    async with open_runtime(defaults(db=fleet.db)) as runtime:
        rest = await lasting(runtime.events("left", after=event.cursor))
    assert (rest[0].result.text, rest[-1].answer.text) == ("held", "Finished held.")


async def test_a_worker_makes_the_dependencies_and_runs_the_edited_call(temporal_server, postgres):
    paid = []

    async def refund(context: ToolContext[str], amount: int) -> str:
        paid.append((context.deps, amount))
        return "Paid."

    def signed(context, text):
        if not text.endswith(context.deps):
            raise Retry("Sign it.")

    def reply(request):
        signature = request.system.split("\n")[0]
        lines = {"Go.": call("refund", amount=99), "That": f"Done. {signature}"}
        return lines.get(request.messages[-1].text.split()[0], "Done.")

    options = {"prompt": lambda context: context.deps, "validate": signed}
    agent = Agent("test/x", deps=str, tools=[refund], permissions=[ask("refund")], **options)
    here, address = defaults(db=postgres.database()), f"{temporal_server.address}/deps"

    async def worker():
        interpreter = here.provide(Model, FunctionModel(reply))
        await work(agent, interpreter, address, deps=lambda view: f"shop-{view.info.owner}")

    client = here.add(temporal(address), PAUSE)
    async with anyio.create_task_group() as tasks, open_runtime(client) as runtime:
        tasks.start_soon(worker)
        given = {"owner": "ann", "deps": "shop-ann"}
        paused = (await runtime.run(agent.ask("Go.", session="s", **given))).failure()
        (await runtime.run(agent.decide(paused.questions[0], Approve({"amount": 5})))).unwrap()
        answer = (await runtime.run(agent.resume("s", **given))).unwrap()
        tasks.cancel_scope.cancel()
    assert (answer.text, paid) == ("Done. shop-ann", [("shop-ann", 5)])


def test_a_front_ends_context_is_not_dropped_in_silence(fleet, caplog):
    with listening(lambda _: ag_ui_app(fleet.agent, fleet.client)) as url:
        events = post(url, body("short", threadId="page", state={"cart": 2}))
    assert events[-1]["type"] == "RUN_FINISHED" and "not told `context`" in caplog.text
