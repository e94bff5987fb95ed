"""Real Postgres and Temporal servers on loopback. tests/conftest.py imports the fixtures."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from functools import cache
from glob import glob
from pathlib import Path

import pytest

PASSWORD = "pw-of-the-test-server"


def find(program):
    folders = [os.environ.get("PATH", ""), *sorted(glob("/usr/lib/postgresql/*/bin"))[::-1]]
    if found := shutil.which(program, path=os.pathsep.join(folders)):
        return Path(found)
    problem = f"{program} is not on PATH"
    return pytest.fail(problem) if os.environ.get("CI") == "true" else pytest.skip(problem)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@cache
def _held():
    (held := socket.socket()).bind(("127.0.0.1", 0))
    return held


def closed_port():
    """One that refuses connections. It stays bound, so no other test's server can take it."""
    return _held().getsockname()[1]


def until(condition, seconds=120):
    """Wait for something that must happen. The limit only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


class Server:
    user = None

    def __enter__(self):
        # Not pytest's folder, which no other user may enter.
        self.folder = Path(tempfile.mkdtemp(prefix="effectagent-"))
        self.process = None
        try:
            self.install()
            for _ in range(3):  # Someone else may take the port first.
                self.port = free_port()
                if self.start():
                    return self
            raise AssertionError((self.folder / "log").read_text())
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def install(self):
        pass

    def start(self):
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                self.command(), stdout=log, stderr=log, cwd=self.folder, user=self.user
            )
        until(lambda: self.process.poll() is not None or self.ready())
        return self.process.poll() is None

    def stop(self):
        if self.process:
            self.process.send_signal(self.ending)
            self.process.wait()


class Postgres(Server):
    ending = signal.SIGINT

    def __init__(self, durable=False):
        self.programs = find("initdb").resolve().parent
        self.durable, self.numbers = durable, itertools.count()
        self.user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.

    def install(self):
        (self.folder / "password").write_text(PASSWORD)
        for path in (self.folder, self.folder / "password") if self.user else ():
            shutil.chown(path, self.user)
        options = "-D data -U agent -A scram-sha-256 --pwfile password -E UTF8 --locale C --no-sync"
        command = [self.programs / "initdb", *options.split()]
        done = subprocess.run(command, cwd=self.folder, user=self.user, capture_output=True)
        assert done.returncode == 0, done.stderr

    def command(self):
        options = f"-D data -h 127.0.0.1 -p {self.port} -c fsync={self.durable}"
        return [self.programs / "postgres", *options.split(), "-k", ""]

    def ready(self):
        import psycopg

        try:
            return self.sql("SELECT 1")
        except psycopg.OperationalError:
            return False

    def url(self, database="postgres"):
        return f"postgresql://agent:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def sql(self, statement, url=None):
        import psycopg

        with psycopg.connect(url or self.url(), autocommit=True, connect_timeout=20) as db:
            cursor = db.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def database(self, options=""):
        """The URL of a new, empty database."""
        name = f"test{next(self.numbers)}"
        self.sql(f"CREATE DATABASE {name} {options}")
        return self.url(name)


class PgBouncer(Server):
    ending = signal.SIGKILL

    def __init__(self, postgres, **settings):
        self.postgres, self.user, self.settings = postgres, postgres.user, settings

    def command(self):
        (self.folder / "users").write_text(f'"agent" "{PASSWORD}"')
        settings = {"listen_addr": "127.0.0.1", "listen_port": self.port, "unix_socket_dir": ""}
        settings |= {"auth_type": "plain", "auth_file": "users", **self.settings}
        lines = ["[databases]", f"* = host=127.0.0.1 port={self.postgres.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        (self.folder / "ini").write_text("\n".join(lines))
        self.folder.chmod(0o755)
        return [find("pgbouncer"), "ini"]

    url, sql, ready = Postgres.url, Postgres.sql, Postgres.ready


class Temporal(Server):
    ending = signal.SIGKILL

    def __init__(self):
        self.program = find("temporal")

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def command(self):
        options = f"server start-dev --headless --ip 127.0.0.1 --port {self.port}"
        return [self.program, *options.split(), "--log-level", "error"]

    def ready(self):
        options = f"workflow count --address {self.address} --command-timeout 5s"
        return not subprocess.run([self.program, *options.split()], capture_output=True).returncode


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="module")
def temporal_server():
    with Temporal() as server:
        yield server
