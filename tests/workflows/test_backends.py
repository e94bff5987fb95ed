"""Workflows on real stores and on Temporal, with processes that are really killed."""

import subprocess
import sys
import uuid
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import anyio
import pytest
from temporalio.client import Client

from docs.examples.pipeline import review
from effectagent import (
    Agent,
    Approve,
    StepFailed,
    Supply,
    ToolContext,
    ask,
    ask_for,
    defaults,
    open_runtime,
    run_sync,
    step,
    workflow,
)
from effectagent.domain import SessionNotFound, ToolResult
from effectagent.kernel import TimedOut, attempt, catch, gather, service, sleep
from effectagent.layers import approvals, temporal
from effectagent.presets import work
from effectagent.services import Model, Sessions
from effectagent.testing import FunctionModel, call
from tests.servers import until
from tests.workflows.pipeline import DOCUMENTS, start

pytestmark = pytest.mark.slow
ON_POSTGRES = pytest.param("postgres", marks=pytest.mark.postgres)
ON_TEMPORAL = pytest.param("temporal", marks=[pytest.mark.postgres, pytest.mark.temporal])


@pytest.mark.parametrize("backend", ["sqlite", ON_POSTGRES, ON_TEMPORAL])
def test_the_pipeline_survives_sigkill(backend, request, tmp_path):
    db = tmp_path / "db" if backend == "sqlite" else request.getfixturevalue("postgres").database()
    command = [sys.executable, "-m", "tests.workflows.pipeline", db, tmp_path]
    here = client = defaults(db=db)
    if backend == "temporal":
        command.append(f"{request.getfixturevalue('temporal_server').address}/{uuid.uuid4().hex}")
        client = here.add(temporal(command[-1], lost_after=3))

        async def begin():
            async with open_runtime(client) as runtime:
                (await runtime.start(start(tmp_path))).unwrap()

        anyio.run(begin)
    (tmp_path / "asked").touch()

    def asked():
        return (tmp_path / "asked").read_text().split()

    def calls():
        view = run_sync(catch(SessionNotFound)(service(Sessions).view("review-7")), here).unwrap()
        return {each.call.name: each for each in getattr(view, "calls", ())}

    @contextmanager
    def process():
        with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as running:
            try:
                yield
            finally:
                running.kill()

    for reached in (12, 35):
        with process():
            until(lambda: len(asked()) >= reached)  # noqa: B023
    with process():
        until(lambda: getattr(calls().get("ask_for"), "question", None))
    review.decide(calls()["ask_for"].question, Supply(True)).run_sync(client).unwrap()
    with process():
        until(lambda: "sleep" in calls() or (tmp_path / "page").exists())
    with process():
        until(lambda: (tmp_path / "page").exists() and not calls())
    assert "Published" in start(tmp_path).run_sync(client).unwrap()
    assert (tmp_path / "page").read_text().split() == [each.upper() for each in DOCUMENTS]
    assert len(asked()) <= len(DOCUMENTS) + 2 * 5  # Only the calls that were under way.


def reply(request):
    last = request.messages[-1]
    return last.text if isinstance(last, ToolResult) or " " in last.text else call(last.text)


@pytest.fixture
def fleet(temporal_server, postgres):
    here, queue = defaults(db=postgres.database()), uuid.uuid4().hex
    address = f"{temporal_server.address}/{queue}"

    @asynccontextmanager
    async def serving(*served):
        client = here.add(temporal(address), approvals(lambda _: "pause"))
        async with anyio.create_task_group() as tasks, open_runtime(client) as runtime:
            tasks.start_soon(work, served, here.provide(Model, FunctionModel(reply)), address)
            yield runtime
            tasks.cancel_scope.cancel()

    async def timers(session):
        handle = (await Client.connect(temporal_server.address)).get_workflow_handle(
            f"{queue}:{session}"
        )
        events = (await handle.fetch_history()).events
        return sum(each.HasField("timer_fired_event_attributes") for each in events)

    serving.timers = timers
    return serving


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.anyio
@pytest.mark.temporal
@pytest.mark.postgres
async def test_a_worker_serves_several_agents_and_workflows(fleet):
    fates = [ValueError("no van")]

    def pay() -> str:
        return "paid"

    @step
    def ship() -> str:
        if fates:
            raise fates.pop()
        return "shipped"

    @workflow
    def nap():
        """Rest."""
        yield from sleep(2)
        return "rested"

    payer, napper = (
        Agent("x/y", name="payer", tools=[pay], permissions=[ask("pay")]),
        Agent("x/y", tools=[nap]),
    )

    @workflow
    def order():
        paid, late = yield from gather(payer.ask("pay"), attempt(ask_for("Gift?", bool, timeout=2)))
        return [paid.text, isinstance(late.failure(), TimedOut), (yield from ship())]

    async with fleet(payer, napper, order) as runtime:
        paused = (await runtime.run(order.start("o"))).failure()
        approval = next(each for each in paused.questions if each.schema is None)
        assert (await runtime.run(napper.ask("nap", session="n"))).unwrap().text == "rested"
        while (await runtime.run(order.questions("o"))).unwrap() != [approval]:
            await anyio.sleep(0.1)
        (await runtime.run(order.decide(approval, Approve()))).unwrap()
        async for _ in runtime.events("o"):
            pass
        assert not fates and await fleet.timers("n") == 1
        assert (await runtime.run(order.resume("o"))).unwrap() == ["paid", True, "shipped"]
        fates.append(OSError("gone"))
        shipping = workflow(lambda: ship(), name="order")
        strangers = [Agent("x/y", name="other").ask("a b"), Agent("x/y", tools=[pay]).ask("pay")]
        strangers.append(workflow(lambda: ship(), name="unknown").start("u"))
        errors = [str((await runtime.run(each)).failure()) for each in strangers]
        assert [
            "no agent" in errors[0],
            "lacks the tools pay" in errors[1],
            "no workflow" in errors[2],
        ] == [True] * 3
    async with fleet(shipping) as runtime:
        assert type((await runtime.run(shipping.start("s"))).failure()) is StepFailed


@pytest.mark.anyio
@pytest.mark.temporal
@pytest.mark.postgres
async def test_a_paused_turn_is_rewound_and_a_message_is_answered(fleet):
    def pay() -> str:
        return "paid"

    agent = Agent("x/y", tools=[pay], permissions=[ask("pay")])
    async with fleet(agent) as runtime:
        for session, before in {"first": [], "later": ["hello there"]}.items():
            for prompt in [*before, "pay"]:
                await runtime.run(agent.ask(prompt, session=session))
            (await runtime.run(agent.rewind(session))).unwrap()
            assert (await runtime.run(agent.send(session, "never mind"))).unwrap() is False
            assert (await runtime.run(agent.resume(session))).unwrap().text == "never mind"


@pytest.mark.anyio
@pytest.mark.temporal
@pytest.mark.postgres
async def test_agents_inside_tools_and_handoffs_work_as_in_one_process(fleet):
    researcher = Agent("x/y", name="researcher", output=int)

    async def research(context: ToolContext) -> str:
        named = f"{context.view.info.id}/research"
        answers = await gather(researcher.ask(" 20", session=named), researcher.ask(" 22"))
        return str(sum(each.value for each in answers))

    billing = Agent(name="billing", tools=[research])
    agent = Agent("x/y", tools=[research], handoffs=[billing])
    async with fleet(agent) as runtime:
        said = [
            (await runtime.run(agent.ask(prompt, session="s"))).unwrap().text
            for prompt in ("research", "transfer_to_billing", "research")
        ]
        view = (await runtime.run(service(Sessions).view("s"))).unwrap()
    assert (said[::2], view.profile.name) == (["42", "42"], "billing")
