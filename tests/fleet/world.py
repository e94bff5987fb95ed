"""An agent whose prompt names a plan, and workers for it: `python -m tests.fleet.world`."""

import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import anyio
from temporalio.client import Client

from effectagent import Agent, CompactionConfig, allow, ask, defaults, run_sync
from effectagent.backends.stores import postgres_pool
from effectagent.backends.temporal.layer import temporal, work
from effectagent.coding.cli.output import interruptible
from effectagent.core.session.fold import apply
from effectagent.domain import ModelError, SessionInfo, View
from effectagent.domain.log import Returned
from effectagent.kernel import effect, provide, service
from effectagent.rules import history_problem
from effectagent.services import Model, Sessions, Store, ToolContext
from effectagent.testing import FunctionModel, StrictModel, call
from tests.servers import until

MARK, HOLD, DEPLOY = call("mark"), call("hold"), call("deploy")


def task(plan):
    return call("task", agent="helper", prompt=plan)


def behind(plan):
    return call("task", agent="helper", prompt=plan, background=True)


PLANS = {
    "behind": [[behind("held"), behind("short")], MARK, MARK],
    "asker behind": [[behind("asking"), behind("short")], MARK],
    "awaited": [behind("asking"), call("job", id="t1.1", action="wait")],
    "stopped": [behind("endless"), HOLD, call("job", id="t1.1", action="stop")],
    "impatient": [
        behind("held"),
        call("job", id="t1.1", action="wait", timeout=0.5),
        MARK,
        call("job", id="t1.1", action="wait"),
    ],
    "endless": [call("linger")],
    "server": [call("bash", command="sleep 60", background=True)],
    "short": [MARK] * 2,
    "twenty": [MARK] * 19,
    "long": [MARK] * 1999,
    "child": [MARK, [MARK, MARK], MARK],
    "busy": [*[MARK] * 6, [task("child"), task("child"), MARK], *[MARK] * 6],
    "held": [MARK, HOLD, MARK],
    "busy and held": [*[MARK] * 6, [task("child"), task("held"), MARK], *[MARK] * 6],
    "holders": [[task("held")] * 3],
    "asking": [MARK, DEPLOY, MARK],
    "askers": [[task("asking"), task("asking"), task("short"), DEPLOY], MARK],
    "asker and holder": [[task("asking"), task("held")]],
    "ask, then hold": [DEPLOY, HOLD],
    "deep": [task("askers")],
    "refused": [MARK, ModelError("no credit", "quota")],
    "buggy": [MARK, "raise"],
    "failing children": [[task("refused"), task("buggy")]],
}


def decide(request):
    if request.purpose == "summary":
        return "Marks were made."
    view = yield from service(Sessions).view(request.source.session)
    first, *later = [item.message.text for item in view.history if item.id in view.requests]
    plan = PLANS[first]
    if view.steps >= len(plan):
        return " ".join([f"Finished {first}.", *later])
    if plan[view.steps] == "raise":
        raise KeyError("a-secret")
    return plan[view.steps]


def make_agent(folder, **options):
    def write(what, context):
        with open(folder / "ledger", "a") as ledger:
            ledger.write(f"{what} {context.view.info.id} {context.key} {os.getpid()}\n")
        return f"{what} {context.key} " + "private text " * 8

    async def mark(context: ToolContext) -> str:
        return write("mark", context)

    async def deploy(context: ToolContext) -> str:
        return write("deploy", context)

    async def hold(context: ToolContext) -> str:
        write("hold", context)
        try:
            while not (folder / "open").exists():
                await anyio.sleep(0.05)
        finally:
            write("left", context)
        return "held"

    async def linger(context: ToolContext) -> str:
        write("linger", context)
        try:
            await anyio.sleep_forever()
        finally:
            write("gone", context)

    tools = [mark, hold, deploy, linger]
    settings = {
        "subagents": [Agent(name="helper", tools=[*tools, "task"])],
        "permissions": [ask("deploy"), allow("bash")],
        "compaction": CompactionConfig(trigger_messages=12, keep_messages=2),
        "max_steps": 0,
    }
    return Agent("test/plans", tools=[*tools, "bash"], **settings | options)


MODEL = provide(Model).value(StrictModel(FunctionModel(decide)))


class Fleet:
    """A task queue, a database and a ledger of the tools that ran, with workers as processes."""

    def __init__(self, server, db, folder, lost_after=60):
        self.server, self.db, self.folder = server, str(db), folder
        self.queue = uuid.uuid4().hex
        self.address = f"{server.address}/{self.queue}"
        self.agent = make_agent(folder)
        self.client = defaults(db=db).add(temporal(self.address, lost_after=lost_after))
        self.workers = {}
        (folder / "ledger").touch()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in list(self.workers):
            self.stop(pid)

    def start(self, count=1, db=None):
        command = [sys.executable, "-m", __spec__.name, db or self.db, self.address, self.folder]
        root = Path(__file__).parents[2]
        started = [subprocess.Popen(command, cwd=root) for _ in range(count)]
        self.workers |= {worker.pid: worker for worker in started}
        for worker in started:
            ready = self.folder / f"ready{worker.pid}"
            until(lambda: ready.exists() or worker.poll() is not None)  # noqa: B023
            assert worker.poll() is None
        return started[0].pid

    def stop(self, pid, number=signal.SIGKILL):
        worker = self.workers.pop(pid)
        worker.send_signal(number)
        return worker.wait()

    def run(self, program, *layers):
        return run_sync(program, self.client.add(*layers))

    def ran(self, what=None):
        """(what, session, key, pid) for each time that a tool ran."""
        rows = [line.split() for line in (self.folder / "ledger").read_text().split("\n")[:-1]]
        return [(*row[:3], int(row[3])) for row in rows if what in (None, row[0])]

    async def seen(self, what, count=1):
        await anyio.to_thread.run_sync(until, lambda: len(self.ran(what)) >= count)
        return self.ran(what)

    def open_gate(self):
        (self.folder / "open").touch()

    async def handle(self, session, run=None):
        client = await Client.connect(self.server.address)
        return client.get_workflow_handle(f"{self.queue}:{session}", run_id=run)

    async def status(self, session):
        return (await (await self.handle(session)).describe()).status.name

    async def histories(self, session):
        """Those of the latest workflow, across its continuations."""
        found, run = [], None
        while run != "":
            found.append(await (await self.handle(session, run)).fetch_history())
            started = found[-1].events[0].workflow_execution_started_event_attributes
            run = started.continued_execution_run_id
        return found

    def logs(self, *roots):
        """Each session's final view and its results, once the tree is shown to be sound."""

        def read():
            store, found = service(Store), {}
            for root in roots:
                for info in (yield from store.sessions(root)):
                    found[info.id] = yield from store.read(info.id)
            return found

        ran = [row[:3] for row in self.ran()]
        assert len(set(ran)) == len(ran), "a tool ran twice"
        ran, logs = set(ran), {}
        for session, records in self.run(effect(read)()).unwrap().items():
            view = View(SessionInfo(session, session))
            for record in records:
                view = apply(view, record)
                if isinstance(record.entry, Returned):
                    assert history_problem(view.history.messages) is None
            returned = [r.entry for r in records if isinstance(r.entry, Returned)]
            assert len({entry.key for entry in returned}) == len(returned)
            for entry in returned:
                name = entry.result.name
                own = name not in ("task", "job") and not entry.result.is_error
                assert not own or (name, session, entry.key) in ran
            logs[session] = view, [entry.result for entry in returned]
        return logs


if __name__ == "__main__":
    db, address, folder = *sys.argv[1:3], Path(sys.argv[3])
    ready = (folder / f"ready{os.getpid()}").touch
    postgres_pool.OUTAGE_SECONDS = 1  # So that a test need not wait out the real patience.
    interpreter = defaults(db=db).add(MODEL)
    ended = anyio.run(
        interruptible, lambda: work(make_agent(folder), interpreter, address, ready=ready)
    )
    sys.exit(ended and str(ended))
