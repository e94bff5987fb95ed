"""A store of each format opens whole, on SQLite and on Postgres. Never edit the files to pass."""

import hashlib
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from effectagent import Agent, Supply, defaults, run_sync
from effectagent.domain import SessionNotFound
from effectagent.domain.log import Unknown
from effectagent.kernel import service
from effectagent.layers import checkpoints, store
from effectagent.services import Sessions, Store
from effectagent.testing import ScriptedModel, StrictModel, call, doubles
from tests.compatibility import kitchen
from tests.compatibility.shop import SHOP, oven

HERE = Path(__file__).parent


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def opened(request, tmp_path):
    def opened(version, model):
        if request.param == "sqlite":
            db = shutil.copy(HERE / f"sessions-v{version}.db", tmp_path)
        else:
            server = request.getfixturevalue("postgres")
            db = server.database()
            server.sql((HERE / f"sessions-v{version}.sql").read_text("utf-8"), db)
        interpreter = doubles(StrictModel(model)).add(store(db))
        return lambda work: run_sync(work, interpreter)

    return opened


def entries(do, session):
    return [record.entry for record in do(service(Store).read(session)).unwrap()]


def kinds(entries):
    return " ".join(sorted({type(entry).__name__ for entry in entries}))


def test_format_1(opened):
    model = ScriptedModel(call("recall", query="rye minutes"), "Baked.")
    do, agent = opened(1, model), Agent(tools=[oven, "write"])
    assert len(entries(do, "bakery")) == 47
    assert do(agent.history("bakery")).unwrap()[0].text == "Bake 面包."
    (question,) = do(agent.questions("bakery")).unwrap()
    do(agent.decide(question, "once")).unwrap()
    assert do(agent.resume("bakery")).unwrap().text == "Baked."
    assert "The rye took 47 minutes." in model.requests[-1].messages[-1].text


def test_format_2(opened):
    model = ScriptedModel(call("recall", query="rye minutes"), "Paid.")
    do = opened(2, model)
    log = entries(do, "shop")
    assert kinds(log) == (
        "Accepted Answered Asked Began Briefed Changed Checkpointed Configured Marked Nudged "
        "Prompted Reaped Replied Restoring Returned Rewound SetAside Spawned Started Summarized "
        "Suspended TakenUp Unknown"
    )
    assert Unknown("__main__:Rated", {"stars": 5}) in log
    root, child = do(service(Store).sessions("shop")).unwrap()
    assert (root.owner, child.owner) == ("ann", "ann")
    assert do(service(Sessions).view(child.id)).unwrap().answer == "The starter is lively."
    assert do(service(Store).facts("/workspace", 9)).unwrap() == ["The baker likes rye."]
    assert isinstance(do(SHOP.questions("shop", owner="bob")).failure(), SessionNotFound)

    (question,) = do(SHOP.questions("shop", owner="ann")).unwrap()
    assert question.arguments == {"amount": 7}
    do(SHOP.decide(question, "once")).unwrap()
    assert do(SHOP.resume("shop")).unwrap().text == "Paid."
    seen = "\n".join(message.text for message in model.requests[-1].messages)
    assert "Never burn the 面包." in seen and "The rye took 47 minutes." in seen
    assert {"catalog", "job"} <= {tool.name for tool in model.requests[-1].tools}
    assert "Write a note." not in seen  # That turn was rewound.


def test_format_3(opened):
    do = opened(3, model := ScriptedModel("It is paid."))
    log = entries(do, "batch")
    (note,) = [each for each in log if type(each).__name__ == "Unknown"]  # No class lost its name.
    assert (note.kind, note.data["name"]) == ("workflow", "now")
    began = float(note.data["text"])
    (question,) = do(kitchen.batch.questions("batch", owner="ann")).unwrap()
    do(kitchen.batch.decide(question, Supply(4))).unwrap()
    result = do(kitchen.batch.resume("batch")).unwrap()
    assert result == f"['rye', '面包'] from {began:.0f}, with 5 stars, at 4."
    assert (kitchen.ran, model.requests) == ([], [])

    assert do(kitchen.basket.get("desk")).unwrap() == {"rye": 2}
    assert do(kitchen.DESK.facts(owner="ann")).unwrap() == ["Ann likes rye."]
    do(kitchen.DESK.ask("Here you are.", session="desk")).unwrap()
    assert model.requests[-1].source.agent == "billing"


def test_checkpoints_of_format_2_still_rewind(tmp_path):
    subprocess.run(["tar", "-xf", HERE / "checkpoints-v2.tar.gz"], cwd=tmp_path, check=True)
    work, kept = tmp_path / "work", tmp_path / "kept"
    # They name their workspace, which is now somewhere else.
    [repository] = kept.glob("*/")
    repository.rename(kept / hashlib.sha256(bytes(work)).hexdigest()[:32])
    with closing(sqlite3.connect(tmp_path / "s.db")) as db, db:
        db.execute("UPDATE entries SET entry = replace(entry, '/tmp/pantry/work', ?)", [str(work)])
    world = defaults(workspace=work, db=tmp_path / "s.db").add(checkpoints(kept))
    assert run_sync(Agent().redo("s"), world).unwrap().restored == ("salt",)
    assert run_sync(Agent().rewind("s", 1), world).unwrap().restored == ("flour", "salt")
    assert {path.name: path.read_text() for path in work.iterdir()} == {"flour": "rye\n"}
