"""The CPU time of a workflow's step of 200 characters, beside DBOS and LangGraph's `@task`.

    python tests/benchmarks/workflows.py effectagent|async|unrepeatable DB [STEPS]
    python tests/benchmarks/workflows.py dbos|dbos_async|langgraph DB [STEPS]
    python tests/benchmarks/workflows.py resume DB 10000

DB is a new SQLite file or a postgresql:// URL. The peers need dbos, langgraph and its two
checkpointers. Each figure is the median of five workflows after a first one, and counts every
thread of this process but not the database's server.
"""

import asyncio
import statistics
import sys
import time
import uuid

TEXT = "x" * 200


def text(n: int) -> str:
    return TEXT


async def async_text(n: int) -> str:
    return TEXT


def effectagent(db, function=text, repeatable=True, pausing=False):
    from effectagent import ask_for, defaults, step, workflow

    one, world = step(function, repeatable=repeatable), defaults(db=db)

    @workflow
    def many(steps: int):
        for n in range(steps):
            yield from one(n)
        if pausing:
            yield from ask_for("Go on?", bool)

    def run(id, steps):
        outcome = many.start(id, steps).run_sync(world)
        return outcome.failure().questions if pausing else outcome.unwrap()

    return run


def dbos(db, awaiting=False):
    from dbos import DBOS, SetWorkflowID

    url = db if "://" in db else f"sqlite:///{db}"
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
    one, loop = DBOS.step()(async_text if awaiting else text), asyncio.Runner()

    @DBOS.workflow()
    def many(steps):
        for n in range(steps):
            one(n)

    @DBOS.workflow()
    async def async_many(steps):
        for n in range(steps):
            await one(n)

    async def start(id, steps):
        with SetWorkflowID(id):
            await async_many(steps)

    def run(id, steps):
        with SetWorkflowID(id):
            many(steps)

    DBOS.launch()
    return (lambda id, steps: loop.run(start(id, steps))) if awaiting else run


def dbos_async(db):
    return dbos(db, awaiting=True)


def langgraph(db):
    from langgraph.checkpoint.postgres import PostgresSaver
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.func import entrypoint, task

    one = task(text)

    def many(steps):
        for n in range(steps):
            one(n).result()

    def run(id, steps):
        with (PostgresSaver if "://" in db else SqliteSaver).from_conn_string(db) as saver:
            saver.setup()
            entrypoint(checkpointer=saver)(many).invoke(steps, {"configurable": {"thread_id": id}})

    return run


def seconds(run, id, steps):
    began = time.process_time()
    run(id, steps)
    return time.process_time() - began


if __name__ == "__main__":
    name, db, steps = sys.argv[1], sys.argv[2], int([*sys.argv, 500][3])
    if name == "resume":
        run, ids = effectagent(db, pausing=True), [uuid.uuid4().hex] * 6
    else:
        ours = {"async": (async_text,), "unrepeatable": (text, False)}
        run = effectagent(db, *ours[name]) if name in ours else globals()[name](db)
        ids = [uuid.uuid4().hex for _ in range(6)]
    took = statistics.median([seconds(run, id, steps) for id in ids][1:])
    print(f"{name}: {took:.3f} s in all, {took / steps * 1e6:.0f} µs a step", flush=True)
