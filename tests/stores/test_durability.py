"""What a store needs of the disk and of the network, so that a crash repeats and blocks nothing."""

import errno
import os
import shutil
import threading

import pytest

from effectagent import Agent, allow, around, run_sync, tool
from effectagent.domain import AgentSpec, StoreError, ToolCall
from effectagent.layers import store
from effectagent.services import Remote
from effectagent.testing import ScriptedModel, call, doubles
from tests.servers import PgBouncer
from tests.stores.support import FILL, RECORD, on, problem, sql


def pay_once(path, steps, repeatable):
    @tool(repeatable=repeatable)
    def pay() -> str:
        """Pay."""
        steps.append("paid")
        return "Paid."

    model = ScriptedModel(ToolCall("1", "pay"), "Done.")
    return run_sync(Agent(tools=[pay]).ask("Pay."), doubles(model).add(store(path)))


@pytest.mark.parametrize("repeatable", [False, True])
def test_only_an_unrepeatable_calls_mark_is_synced_first_and_off_the_loop(
    path, monkeypatch, repeatable
):
    steps, loop = [], threading.current_thread()

    def fsync(file):
        marked = "entry ->> 'type' = 'started' OR entry ->> 'starts'"
        marks = sql(path, f"SELECT count(*) FROM entries WHERE {marked}")
        steps.append((file.name, marks, threading.current_thread() is loop))

    monkeypatch.setattr(os, "fsync", fsync)
    pay_once(path, steps, repeatable).unwrap()
    assert steps == (["paid"] if repeatable else [(f"{path}-wal", [(1,)], False), "paid"])


def test_a_call_to_a_remote_agent_is_synced_first(path, monkeypatch):
    @around(Remote.call)
    def far(inner, agent, prompt, conversation):
        steps.append("called")
        return "Paid."

    steps, spec = [], AgentSpec("far", url="https://example.com")
    monkeypatch.setattr(os, "fsync", lambda _: steps.append("synced"))
    model = ScriptedModel(call("task", agent="far", prompt="Pay."), "Done.")
    agent = Agent(subagents=[spec], permissions=[allow("task")])
    run_sync(agent.ask("Pay."), doubles(model).add(store(path), far)).unwrap()
    assert steps == ["synced", "called"]


def test_a_call_whose_mark_cannot_be_synced_does_not_run(path, monkeypatch):
    def fsync(_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fsync)
    error = pay_once(path, steps := [], False).failure()
    assert isinstance(error, StoreError) and "cannot be written" in error.message and not steps


@pytest.mark.postgres
@pytest.mark.skipif(not shutil.which("pgbouncer"), reason="pgbouncer is not on PATH")
@pytest.mark.parametrize(
    "settings", [{}, {"server_round_robin": 1, "min_pool_size": 3}, {"default_pool_size": 1}]
)
def test_a_pooler_in_transaction_mode_is_refused_and_one_in_session_mode_works(postgres, settings):
    name = postgres.database().rpartition("/")[2]
    with PgBouncer(postgres, pool_mode="transaction", **settings) as pooler:
        assert "pooler in transaction mode" in problem(pooler.url(name))
    with PgBouncer(postgres, pool_mode="session") as pooler:
        assert on(pooler.url(name), FILL).unwrap() == [RECORD]
