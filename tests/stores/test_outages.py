"""Postgres restarts and drops connections. Runs go on, and keep their sessions to themselves."""

import itertools
import socket
import subprocess
import sys

import anyio
import psycopg
import pytest
from anyio.to_thread import run_sync as aside

from effectagent import Agent, open_runtime
from effectagent.backends.stores import postgres as postgres_store
from effectagent.domain import Record, SessionBusy, SessionInfo, UserMessage
from effectagent.domain.log import Began, Prompted
from effectagent.kernel import Clock, Interpreter, TimedOut, effect, gather, provide, timeout
from effectagent.layers import store
from effectagent.presets import core
from effectagent.services import Model
from effectagent.testing import FunctionModel, ManualClock, call
from tests.servers import until
from tests.stores.support import FILL, STORE, Cutter, on

pytestmark = pytest.mark.postgres
OURS = "FROM pg_stat_activity WHERE application_name = 'effectagent'"
DROP = f"SELECT pg_terminate_backend(pid, 10000) {OURS}"


def write(id, after, claim):
    return STORE.append("s", [Record(id, Began())], after, claim)


def holding(url, scenario, *layers):
    """Run `scenario(run, claim)` while this process holds session `s`."""

    async def main():
        async with open_runtime(Interpreter(store(url), *layers)) as runtime:
            claim = (await runtime.run(FILL.bind(lambda _: STORE.claim("s")))).unwrap()
            await scenario(runtime.run, claim)

    anyio.run(main)


def test_runs_outlast_a_restart_with_every_result(postgres, url, caplog):
    paid = []

    async def scenario():
        down = anyio.Event()

        async def pay(who: str) -> str:
            """Pay."""
            paid.append(who)
            await down.wait()
            return f"paid {who}"

        def reply(request):
            last = request.messages[-1].text
            return last if last.startswith("paid") else call("pay", who=last)

        async def restart():
            await aside(until, lambda: len(paid) == 20)
            assert postgres.sql(f"SELECT count(*) {OURS}") <= [(8,)]
            await aside(postgres.stop)
            down.set()
            assert await aside(postgres.start)

        agent = Agent("test/model", tools=[pay])
        interpreter = core().add(store(url), provide(Model).value(FunctionModel(reply)))
        async with open_runtime(interpreter) as runtime, anyio.create_task_group() as group:
            group.start_soon(restart)
            return await runtime.run(gather(agent.ask(str(n)) for n in range(20)))

    answers = anyio.run(scenario).unwrap()
    assert [answer.text for answer in answers] == [f"paid {n}" for n in range(20)]
    assert len(paid) == 20 and not caplog.records


def test_a_server_that_stays_away_is_named_and_its_claims_end_later(postgres, url):
    async def scenario(run, claim):
        postgres.stop()
        try:
            message = (await run(write("b", 1, claim))).failure().message
            assert (await run(STORE.release("s", claim))).failure()
        finally:
            assert postgres.start()
        assert "refused" in message and "waited 30 s" in message
        until(lambda: postgres.sql("SELECT claim FROM effectagent_sessions", url) == [(None,)])

    holding(url, scenario, provide(Clock).value(ManualClock()))


def test_idle_session_timeout_frees_no_claim(postgres, url, monkeypatch):
    monkeypatch.setattr(postgres_store, "BEAT_SECONDS", 1000)
    url += "%20-cidle_session_timeout%3D50"

    async def scenario(run, claim):
        with psycopg.connect(url, autocommit=True) as idle:  # It shows that the time has passed.
            there = f"SELECT FROM pg_stat_activity WHERE pid = {idle.info.backend_pid}"
            until(lambda: not postgres.sql(there))
        assert isinstance((await aside(on, url, STORE.claim("s"))).failure(), SessionBusy)
        assert (await run(write("b", 1, claim))).unwrap()

    holding(url, scenario)


def test_an_idle_writer_that_is_cut_off_comes_back_by_itself(postgres, url, monkeypatch):
    monkeypatch.setattr(postgres_store, "GRACE_SECONDS", 60)

    async def scenario(run, claim):
        postgres.sql(DROP)
        assert isinstance((await aside(on, url, STORE.claim("s"))).failure(), SessionBusy)
        assert (await run(write("b", 1, claim))).unwrap()

    holding(url, scenario)


@pytest.mark.parametrize("rival", ["left", "wrote", "stays"])
def test_a_writer_taken_for_dead_goes_on_only_if_nobody_wrote(postgres, url, monkeypatch, rival):
    monkeypatch.setattr(postgres_store, "BEAT_SECONDS", 1000)

    def take_over():
        claim = on(url, STORE.claim("s")).unwrap()
        if rival == "wrote":
            on(url, write("theirs", 1, claim)).unwrap()
        if rival != "stays":
            on(url, STORE.release("s", claim)).unwrap()

    async def scenario(run, claim):
        postgres.sql(DROP)
        await aside(take_over)
        outcome = await run(write("ours", 1, claim))
        if rival == "left":
            assert [record.id for record in outcome.unwrap()] == ["ours"]
            assert isinstance((await aside(on, url, STORE.claim("s"))).failure(), SessionBusy)
        else:
            assert isinstance(outcome.failure(), SessionBusy)

    holding(url, scenario)


def test_a_log_that_lost_its_end_is_not_written_to(url):
    async def scenario(run, claim):
        assert "lost the end" in (await run(write("c", 2, claim))).failure().message

    holding(url, scenario)


@effect
def a_sessions_life():
    first, second = Record("a", Prompted(UserMessage("rye"))), Record("b", Began())
    assert (yield from STORE.create(SessionInfo("s", "s"))) is True
    claim = yield from STORE.claim("s")
    assert (yield from STORE.append("s", [first], 0, claim)) == [first]
    assert (yield from STORE.append("s", [first, second], 0, claim)) == [first, second]
    assert (yield from STORE.read("s", 2)) == []
    assert (yield from STORE.search("s", "rye", 0, 5)) == ["a"]
    yield from STORE.release("s", claim)
    assert (yield from STORE.read("s")) == [first, second]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["reset", "torn"])
def test_a_connection_may_die_at_any_message(postgres, monkeypatch, caplog, how):
    """From the first contact of a process, through the handshake and the making of the tables."""
    monkeypatch.setattr(postgres_store, "BEAT_SECONDS", 1000)
    with (
        Cutter(postgres.port, how) as cutter,
        psycopg.connect(postgres.url(), autocommit=True) as db,
    ):
        for at in itertools.count():
            db.execute(f"CREATE SCHEMA {how}{at}")
            url = postgres.url().replace(f":{postgres.port}", f":{cutter.port}")
            cutter.left = at
            on(f"{url}?options=-csearch_path%3D{how}{at}", a_sessions_life()).unwrap()
            assert db.execute(f"SELECT claim FROM {how}{at}.effectagent_sessions").fetchall() == [
                (None,)
            ]
            if cutter.left >= 0:
                break
    assert at > 50 and not caplog.records


@pytest.mark.parametrize(
    "reason",
    [
        "Connection reset by peer",
        "No route to host",
        "SSL SYSCALL error: EOF detected",
        "FATAL:  sorry, too many clients already",
        "FATAL:  das Datenbanksystem startet",
    ],
)
def test_a_first_contact_that_fails_for_a_passing_reason_is_tried_again(url, monkeypatch, reason):
    def connect(*_, **__):
        monkeypatch.undo()
        raise psycopg.OperationalError(f"connection failed: connection to server failed: {reason}")

    monkeypatch.setattr(psycopg.Connection, "connect", connect)
    assert on(url, FILL).unwrap()


def test_an_append_that_is_cancelled_keeps_its_connection_and_so_its_claim(postgres, url):
    async def scenario(run, claim):
        before = postgres.sql(f"SELECT pid {OURS}")
        with psycopg.connect(url) as other:
            (await run(write("b", 1, claim))).unwrap()
            other.execute("LOCK effectagent_entries")
            assert isinstance((await run(timeout(write("c", 2, claim), 0.05))).failure(), TimedOut)
        assert (await run(write("c", 2, claim))).unwrap()[0].id == "c"
        assert [each.id for each in (await run(STORE.read("s"))).unwrap()] == ["a", "b", "c"]
        assert set(before) & set(postgres.sql(f"SELECT pid {OURS}"))

    holding(url, scenario)


def test_appends_go_on_after_a_rollback_has_dropped_what_was_prepared(url):
    async def scenario(run, claim):
        for n in range(1, 12):
            assert len((await run(write(str(n), n, claim))).unwrap()) == 1
            assert isinstance((await run(write("x", n, "stale"))).failure(), SessionBusy)

    holding(url, scenario)


def test_a_lock_that_is_never_let_go_is_named(url, monkeypatch):
    on(url, FILL).unwrap()
    monkeypatch.setattr("effectagent.backends.stores.postgres_pool.LOCK_SECONDS", 0.05)
    with psycopg.connect(url) as other:
        other.execute("LOCK effectagent_sessions")
        assert "lock timeout" in on(url, write("b", 1, None)).failure().message
        connected = STORE.facts("", 1).bind(lambda _: write("b", 1, None))
        assert "lock timeout" in on(url, connected).failure().message
    assert on(url, write("b", 1, None)).unwrap()


GIVES_UP = """
import sys
from effectagent import run_sync
from effectagent.kernel import Interpreter, service, timeout
from effectagent.layers import store
from effectagent.services import Store

print(run_sync(timeout(service(Store).find("s"), 0.5), Interpreter(store(sys.argv[1]))).failure())
"""


def test_the_process_exits_though_the_server_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgresql://127.0.0.1:{silent.getsockname()[1]}/db?connect_timeout=1000"
        said = subprocess.check_output([sys.executable, "-c", GIVES_UP, url], timeout=120)
    assert b"timed out" in said
