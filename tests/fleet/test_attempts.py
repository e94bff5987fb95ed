"""What needs no server: attempts that overlap on one worker, and set-ups that cannot work."""

import anyio
import pytest

from effectagent import Agent, defaults, open_runtime, run, run_sync
from effectagent.backends.temporal.layer import temporal, work
from effectagent.backends.temporal.worker import advance
from effectagent.core.run.openings import Prompting
from effectagent.domain import Profile, SessionBusy, UserMessage
from effectagent.kernel import service
from effectagent.services import Sessions
from effectagent.testing import ScriptedModel, call, doubles
from tests.servers import closed_port

SESSIONS = service(Sessions)


def test_an_attempt_that_was_given_up_cannot_write_with_its_successors_claim():
    ran, outcomes = [], []

    async def scenario():
        entered, replaced, gave_up = anyio.Event(), anyio.Event(), anyio.Event()

        async def first() -> str:
            ran.append("first")
            entered.set()
            await replaced.wait()
            return "late"

        async def second() -> str:
            ran.append("second")
            replaced.set()
            await gave_up.wait()
            return "fine"

        async def attempt():
            outcomes.append(await runtime.run(advance("s", lambda: False)))
            gave_up.set()

        model = ScriptedModel(call("first"), call("second"), "Done.")
        async with open_runtime(doubles(model).add(Agent(tools=[first, second]).layer)) as runtime:
            await runtime.run(SESSIONS.create("s"))
            opening = Prompting(Profile(tools=("*",)), "u", UserMessage("Go."))
            view = (await runtime.run(SESSIONS.view("s"))).unwrap()
            await runtime.run(SESSIONS.append("s", opening(view)))
            async with anyio.create_task_group() as group:
                group.start_soon(attempt)
                await entered.wait()
                group.start_soon(attempt)
            await attempt()  # Once more, as when Temporal lost the result.
            return (await runtime.run(SESSIONS.view("s"))).unwrap()

    view = anyio.run(scenario)
    assert ran == ["first", "second"] and view.answer == "Done."
    assert isinstance(outcomes[0].failure(), SessionBusy)
    assert [outcome.unwrap().state for outcome in outcomes[1:]] == ["ended", "ended"]
    assert view.history[2].message.text.startswith("Interrupted")


@pytest.mark.parametrize(
    ("address", "stored", "backend", "words"),
    [
        ("127.0.0.1:{}", False, "asyncio", "a store in memory"),
        ("127.0.0.1:{}", True, "asyncio", "cannot reach Temporal at 127.0.0.1"),
        ("127.0.0.1:{}", True, "trio", "needs asyncio"),
        ("http://127.0.0.1:{}", True, "asyncio", "HOST:PORT"),
        ("", True, "asyncio", "HOST:PORT"),
    ],
)
def test_a_fleet_that_cannot_work_says_why(address, stored, backend, words, tmp_path, capfd):
    address, agent = address.format(closed_port()), Agent("test/x")
    interpreter = defaults(db=tmp_path / "db" if stored else None)
    asking = agent.ask("Go.", session="s"), interpreter.add(temporal(address))
    for attempt in ((run, *asking), (work, agent, interpreter, address)):
        message = anyio.run(*attempt, backend=backend).failure().message
        assert words in message and "\n" not in message
    assert run_sync(SESSIONS.view("s"), interpreter).unwrap().length == 0
    assert capfd.readouterr() == ("", "")
