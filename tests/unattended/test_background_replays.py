"""A replay has no time, and must still tell of each job's end at the step that was recorded."""

import pytest

from effectagent import Agent, allow, run_pure
from effectagent.kernel import around, sleep
from effectagent.layers import record, replay
from effectagent.services import Shell
from effectagent.testing import ScriptedModel, ScriptedShell, call, doubles
from tests.unattended.plans import behind, following, job, nap

AGENT = Agent(
    tools=["bash", nap],
    subagents=[Agent(name="helper", tools=[nap])],
    permissions=[allow("bash")],
)
MAKE, SHORT, LONG = (
    call("bash", command="make", background=True),
    call("nap", seconds=2),
    call("nap", seconds=20),
)


@around(Shell.run)
def slow(inner, command, timeout):
    yield from sleep(5)
    return (yield from inner.run(command, timeout))


@pytest.mark.parametrize(
    "plan",
    [
        [MAKE, SHORT, LONG, job("t1.1")],
        [MAKE, job("t1.1", "wait")],
        [behind("slow"), SHORT, MAKE],
        [behind("slow"), SHORT, job("t1.1", "wait")],
        [behind("slow"), SHORT, job("t1.1", "stop")],
    ],
)
@pytest.mark.parametrize("seed", [None, 1])
def test_a_run_with_jobs_replays(tmp_path, plan, seed):
    tape, work = tmp_path / "tape.jsonl", AGENT.ask("main", session="s")
    world = doubles(following(main=plan, slow=[LONG]), shell=ScriptedShell({"make": "made"}))
    recorded = run_pure(work, world.add(slow, record(tape))).unwrap()
    shell = ScriptedShell()
    again = run_pure(work, doubles(ScriptedModel(), shell=shell).add(replay(tape)), seed=seed)
    assert again.unwrap() == recorded and not shell.commands
