"""Stores of format 1, as the release wrote them, open whole and take on what is new."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from effectagent import Agent, run_sync
from effectagent.backends.stores import schemas
from effectagent.domain import SessionInfo
from effectagent.layers import store
from effectagent.testing import ScriptedModel, call, doubles
from tests.stores.support import STORE, on, problem, sql

OLD = Path(__file__).parents[1] / "compatibility"
OPENER = """
import sys
from effectagent.domain import SessionInfo
from tests.stores.support import STORE, on
db, id = sys.argv[1:]
if "://" in db:
    import psycopg
input("ready\\n")
assert on(db, STORE.create(SessionInfo(id, id, owner="ann"))).unwrap()
assert len(on(db, STORE.read("bakery")).unwrap()) == 47
"""


@pytest.fixture
def old(db, request):
    if "://" in db:
        dump = (OLD / "sessions-v1.sql").read_text("utf-8").replace("public.", "")
        request.getfixturevalue("postgres").sql(dump, db)
    else:
        shutil.copy(OLD / "sessions-v1.db", db)
    return db


def test_an_old_store_is_listed_searched_resumed_and_deleted_from(old):
    (info,) = on(old, STORE.newest(None, 5)).unwrap()
    assert (info.id, info.title, info.owner) == ("bakery", "Bake 面包.", None)
    assert on(old, STORE.newest(None, 5, (info.created, "z"))).unwrap() == [info]
    assert on(old, STORE.newest(None, 5, (info.created - 1, "z"))).unwrap() == []
    on(old, STORE.remember("/workspace", ["The baker likes rye."])).unwrap()
    assert on(old, STORE.facts("/workspace", 9)).unwrap() == ["The baker likes rye."]
    assert on(old, STORE.search("bakery", "rye", 0, 5)).unwrap() == ["a1", "t1.1"]

    script = ScriptedModel(call("recall", query="rye minutes"), "Baked.")
    interpreter, agent = doubles(script).add(store(old)), Agent(tools=["write"])
    (question,) = run_sync(agent.questions("bakery"), interpreter).unwrap()
    run_sync(agent.decide(question, "once"), interpreter).unwrap()
    assert run_sync(agent.resume("bakery"), interpreter).unwrap().text == "Baked."
    assert "The rye took 47 minutes." in script.requests[-1].messages[-1].text

    on(old, STORE.delete("bakery")).unwrap()
    assert on(old, STORE.sessions("bakery")).unwrap() == []


def test_several_processes_may_meet_an_old_store_at_once(old):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    openers = [subprocess.Popen([sys.executable, "-c", OPENER, old, id], **pipes) for id in "abc"]
    assert [opener.stdout.readline() for opener in openers] == ["ready\n"] * 3
    for opener in openers:
        print(file=opener.stdin, flush=True)
    assert [(opener.communicate(), opener.returncode)[1] for opener in openers] == [0] * 3
    assert [info.id for info in on(old, STORE.newest("ann", 5)).unwrap()] == ["c", "b", "a"]


def test_a_migration_that_fails_changes_nothing(path, monkeypatch):
    def dump():
        with closing(sqlite3.connect(path)) as connection:
            return [*connection.iterdump(), sql(path, "PRAGMA user_version")]

    shutil.copy(OLD / "sessions-v1.db", path)
    before, (first, second, _) = dump(), schemas._SQLITE
    monkeypatch.setattr(schemas, "_SQLITE", (first, (*second, "SELECT no_such_column")))
    assert "no_such_column" in problem(path)
    assert dump() == before
    monkeypatch.undo()
    assert on(path, STORE.create(SessionInfo("s", "s"))).unwrap()
    assert sql(path, "PRAGMA user_version") == [(3,)]
