"""What goes wrong with real databases: each gives one clear line, and loses nothing."""

import os
import shutil
import socket
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import anyio
import pytest

from effectagent import open_runtime
from effectagent.domain import Record, SessionBusy
from effectagent.domain.log import Began
from effectagent.kernel import Interpreter, provide, service
from effectagent.kernel.calls import Clock
from effectagent.layers import store
from effectagent.testing import ManualClock
from tests.servers import PASSWORD, closed_port
from tests.stores.support import FILL, RECORD, STORE, on, problem, sql

HOLDER = """
import sys
from effectagent import run_sync
from effectagent.kernel import Interpreter, service
from effectagent.layers import store
from effectagent.services import Store
hold = service(Store).claim("s").map(lambda claim: (print(claim, flush=True), input()))
run_sync(hold, Interpreter(store(sys.argv[1])))
"""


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


class SlowClock(ManualClock):
    """Every pause takes a second longer than it should, as on a loop that is far too busy."""

    def sleep(self, seconds):
        return super().sleep(seconds + 1)


@pytest.mark.parametrize("kind", [ManualClock, SlowClock])
@pytest.mark.parametrize(("work", "seconds"), [(FILL, 5), (STORE.append("s", [], 0, None), 30)])
def test_a_lock_is_waited_for_by_the_clock_and_then_named(path, kind, work, seconds):
    on(path, FILL).unwrap()
    timed = provide(Clock).value(kind())
    began = on(path, service(Clock).now(), timed).unwrap()
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert "locked" in problem(path, work, timed)
        assert on(path, STORE.read("s")).unwrap() == [RECORD]
    assert seconds <= on(path, service(Clock).now(), timed).unwrap() - began + 1e-3 < seconds + 1.3
    assert on(path, work).unwrap() == [RECORD]


def test_a_claim_that_a_lock_kept_from_ending_ends_with_the_next(path):
    async def scenario():
        layers = Interpreter(store(path), provide(Clock).value(ManualClock()))
        async with open_runtime(layers) as runtime:
            claim = (await runtime.run(FILL.bind(lambda _: STORE.claim("s")))).unwrap()
            with closing(sqlite3.connect(path, isolation_level=None)) as other:
                other.execute("BEGIN IMMEDIATE")
                assert (await runtime.run(STORE.release("s", claim))).failure()
            (await runtime.run(STORE.release("another", "claim"))).unwrap()
            assert (await runtime.run(STORE.claim("s"))).unwrap()

    anyio.run(scenario)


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


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: path.mkdir(), "it is a folder"),
        (lambda path: os.mkfifo(path), "it is a FIFO"),
        (lambda path: path.symlink_to(os.devnull), "it is a device"),
        (lambda path: path.symlink_to(path), "too many levels of symbolic links"),
        (lambda path: path.symlink_to(path / "below"), "too many levels of symbolic links"),
        (lambda path: path.symlink_to(f"{__file__}/below"), "not a directory"),
        (lambda path: path.symlink_to("x" * 300), "name too long"),
    ],
)
def test_a_path_that_is_no_file_is_named_for_what_it_is(path, make, words):
    make(path)
    assert words in problem(path)


def test_a_link_to_a_file_that_is_yet_to_be_made_works(path):
    path.symlink_to("new/real.db")
    assert on(path, FILL).unwrap() == on(path.parent / "new/real.db", STORE.read("s")).unwrap()


ON_A_SMALL_DISK = """
import os, sys
from effectagent.domain import Record, UserMessage, log
from tests.stores.support import FILL, STORE, on
big = STORE.append("s", [Record("b", log.Prompted(UserMessage("x" * 600_000)))], 1, None)
for n, free in enumerate((0, 4096, 16384, 40960, 400_000)):
    db, ballast = f"{sys.argv[1]}/{n}.db", f"{sys.argv[1]}/ballast"
    disk = os.statvfs(sys.argv[1])
    with open(ballast, "wb") as file:
        file.write(bytes(disk.f_bavail * disk.f_frsize - free))
    print(on(db, FILL.bind(lambda _: big)).failure())
    os.remove(ballast)
    assert on(db, FILL.bind(lambda _: big)).unwrap()
    os.remove(db)
"""


def test_a_full_disk_is_named_and_the_file_works_once_there_is_room(tmp_path):
    disk = ["bwrap", "--dev-bind", "/", "/", "--size", "2097152", "--tmpfs", str(tmp_path)]
    if not shutil.which("bwrap") or subprocess.run([*disk, "true"]).returncode:
        pytest.skip("a small disk needs bubblewrap")
    said = subprocess.check_output([*disk, sys.executable, "-c", ON_A_SMALL_DISK, tmp_path])
    assert [b"the disk is full" in line for line in said.splitlines()] == [True] * 5, said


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
    url = url.format(closed_port())
    assert "hunter2" not in problem(url, FILL, provide(Clock).value(ManualClock())) + repr(
        store(url)
    )
    assert not caplog.records and capfd.readouterr() == ("", "")


def test_a_server_that_never_answered_is_waited_for_only_briefly():
    url = f"postgresql://127.0.0.1:{closed_port()}/db"
    assert "refused (waited 2 s)" in problem(url, FILL, provide(Clock).value(ManualClock()))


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

    def test_a_damaged_or_newer_database_is_refused(self, postgres, url):
        on(url, FILL).unwrap()
        postgres.sql("UPDATE effectagent_entries SET entry = '{'", url)
        assert "damaged" in problem(url, STORE.read("s"))
        postgres.sql("UPDATE effectagent_format SET version = 99", url)
        assert "newer format 99" in problem(url)
