"""What goes wrong with real databases: each gives one clear line, and loses nothing."""

import socket
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import anyio
import pytest

from effectagent import open_runtime, run_sync
from effectagent.domain import Record, SessionBusy, SessionInfo, StoreError
from effectagent.domain.log import Began
from effectagent.kernel import Interpreter, gather, provide, service
from effectagent.kernel.calls import Clock
from effectagent.presets import store
from effectagent.services import Store
from effectagent.testing import ManualClock
from tests.servers import PASSWORD, free_port

STORE = service(Store)
RECORD = Record("a", Began())
FILL = STORE.create(SessionInfo("s", "s")).bind(lambda _: STORE.append("s", [RECORD], 0, None))
HOLDER = """
import sys
from effectagent import run_sync
from effectagent.kernel import Interpreter, service
from effectagent.presets import store
from effectagent.services import Store
hold = service(Store).claim("s").map(lambda claim: (print(claim, flush=True), input()))
run_sync(hold, Interpreter(store(sys.argv[1])))
"""


def on(db, program, *layers):
    return run_sync(program, Interpreter(store(db), *layers))


def problem(db, program=FILL, *layers):
    error = on(db, program, *layers).failure()
    assert type(error) is StoreError and "\n" not in error.message
    return error.message


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute(statement)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sessions.db"


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def db(request, path):
    return (
        str(path) if request.param == "sqlite" else request.getfixturevalue("postgres").database()
    )


def test_a_killed_writers_claim_is_taken_over(db):
    on(db, FILL).unwrap()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLDER, db], **pipes) as holder:
        old = holder.stdout.readline().strip()
        assert isinstance(on(db, STORE.claim("s")).failure(), SessionBusy)
        holder.kill()
    assert on(db, STORE.claim("s")).unwrap() != old
    assert isinstance(on(db, STORE.append("s", [], 0, old)).failure(), SessionBusy)
    assert on(db, STORE.read("s")).unwrap() == [RECORD]


def test_many_writers_may_meet_an_empty_database(db):
    def write(n):
        return on(db, FILL.bind(lambda _: STORE.append("s", [Record(str(n), Began())], 0, None)))

    with ThreadPoolExecutor(12) as threads:
        assert all(result.unwrap() for result in threads.map(write, range(12)))
    assert len(on(db, STORE.read("s")).unwrap()) == 13


def test_a_locked_file_is_named_and_works_afterwards(path):
    on(path, FILL).unwrap()
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert "locked" in problem(path, FILL, provide(Clock).value(ManualClock()))
    assert on(path, FILL).unwrap() == [RECORD]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.write_bytes(b"my notes\n" * 500), "no database"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "damaged"),
        (lambda path: sql(path, "UPDATE entries SET entry = '{'"), "damaged"),
        (lambda path: sql(path, "UPDATE entries SET entry = '[1]'"), "damaged"),
        (lambda path: sql(path, "UPDATE entries SET entry = '{}'"), "damaged"),
        (lambda path: sql(path, "UPDATE entries SET entry = 'null'"), "damaged"),
        (lambda path: sql(path, "PRAGMA user_version = 99"), "newer format 99"),
        (lambda path: (path.unlink(), sql(path, "CREATE TABLE mine (x)")), "another program's"),
    ],
)
def test_a_file_that_cannot_be_used_is_left_as_it_is(path, spoil, words):
    on(path, FILL).unwrap()
    spoil(path)
    before = path.read_bytes()
    message = problem(path, STORE.read("s"))
    assert words in message and path.name in message
    assert path.read_bytes() == before


def test_a_folder_is_no_file(tmp_path):
    assert "cannot be opened" in problem(tmp_path)


def test_a_damaged_snapshot_is_no_snapshot(path):
    on(path, FILL).unwrap()
    sql(path, "INSERT INTO snapshots VALUES (1, '1:{')")
    assert on(path, STORE.load("s")).unwrap() is None


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter2@127.0.0.1:{}/db",
        "postgres://me@127.0.0.1:{}/db?password=hunter2",
        "postgresql://me:hunter2%zz@127.0.0.1:{}/db",
        "postgresql://me:a@hunter2@127.0.0.1:{}/db",
        "postgresql://me:hunter2/a@127.0.0.1:{}/db",
        "postgresql://me:hunter2@127.0.0.1:{}/db?nonsense=1",
        "postgresql://me:hunter2@127.0.0.1:{}/db?connect_timeout=soon",
    ],
)
def test_a_bad_url_or_no_server_shows_no_password(url, caplog, capfd):
    url = url.format(free_port())
    assert "hunter2" not in problem(url) + repr(store(url))
    assert not caplog.records and capfd.readouterr() == ("", "")


def test_a_silent_server_times_out():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgresql://127.0.0.1:{silent.getsockname()[1]}/db?connect_timeout=2"
        assert "timeout" in problem(url)


@pytest.mark.postgres
class TestPostgres:
    def test_a_refusal_names_its_cause(self, postgres):
        wrong = problem(postgres.url().replace(PASSWORD, "hunter2"))
        assert "password authentication failed" in wrong and "hunter2" not in wrong
        assert '"absent" does not exist' in problem(postgres.url("absent"))
        assert "UTF8" in problem(postgres.database("TEMPLATE template0 ENCODING 'LATIN1'"))

    def test_a_damaged_or_newer_database_is_refused(self, postgres):
        on(url := postgres.database(), FILL).unwrap()
        postgres.sql("UPDATE effectagent_entries SET entry = '{'", url)
        assert "damaged" in problem(url, STORE.read("s"))
        postgres.sql("UPDATE effectagent_format SET version = 99", url)
        assert "newer format 99" in problem(url)

    def test_a_pool_is_lazy_and_bounded_and_outlasts_restarts(self, postgres, caplog):
        url = postgres.database()
        connections = (
            "SELECT count(*) FROM pg_stat_activity "
            "WHERE application_name = 'effectagent' AND datname = current_database()"
        )

        async def scenario():
            async with open_runtime(Interpreter(store(url))) as runtime:
                assert postgres.sql(connections, url) == [(0,)]
                (await runtime.run(gather([FILL] * 100))).unwrap()
                assert postgres.sql(connections, url) <= [(8,)]
                claim = (await runtime.run(STORE.claim("s"))).unwrap()
                write = STORE.append("s", [Record("b", Began())], 1, claim)
                postgres.stop()
                assert postgres.start()
                assert len((await runtime.run(write)).unwrap()) == 1
                postgres.stop()
                assert "refused" in (await runtime.run(write)).failure().message
                assert postgres.start()
                assert len((await runtime.run(write)).unwrap()) == 1

        anyio.run(scenario)
        assert not caplog.records
