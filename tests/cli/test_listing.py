"""`sessions list` takes a short cut on SQLite, which must never differ from the fold."""

import json
from contextlib import closing

import pytest

from effectagent import Agent, Retry, ask, run_sync
from effectagent.backends.stores.sqlite import SqliteStore
from effectagent.coding.cli.app import invoke
from effectagent.domain import ModelError
from effectagent.kernel import effect, service
from effectagent.layers import approvals, store
from effectagent.services import Sessions, Store
from effectagent.testing import ScriptedModel, call, doubles
from tests.support import echo


def picky(answer):
    if answer == "Draft.":
        raise Retry("Again.")


PLAIN, ECHO = Agent("a/one", tools=[echo]), call("echo", text="x")
STORIES = {
    "two models": (lambda: [PLAIN.ask("1", session="s"), Agent("a/two").ask("2", session="s")], []),
    "tools": (lambda: [PLAIN.ask("1", session="s")], [ECHO, "", ECHO]),
    "failed": (lambda: [PLAIN.ask("1", session="s"), PLAIN.resume("s")], [ModelError("no")]),
    "limit": (lambda: [Agent(tools=[echo], max_steps=1).ask("1", session="s")], [ECHO]),
    "paused": (
        lambda: [Agent(tools=[echo], permissions=[ask("echo")]).ask("1", session="s")],
        [ECHO],
    ),
    "checked": (lambda: [Agent(validate=picky).ask("1", session="s")], ["Draft."]),
    "sent": (lambda: [PLAIN.ask("1", session="s"), PLAIN.send("s", "2"), PLAIN.resume("s")], []),
    "rewound": (
        lambda: [PLAIN.ask("1", session="s"), PLAIN.rewind("s"), PLAIN.ask("2", session="s")],
        [],
    ),
}


@pytest.mark.parametrize("story", STORIES)
def test_the_list_says_what_the_fold_does_at_every_length(story, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("warnings.showwarning", None)  # `invoke` replaces it.
    steps, script = STORIES[story]
    db, stored = tmp_path / "db", service(Store)
    world = doubles(ScriptedModel(*script, "Done.", "Done."))
    world = world.add(store(db), approvals(lambda _: "pause"))
    for step in steps():
        run_sync(step, world)

    async def prefixes():
        records, views = await stored.read("s"), {}
        for length in range(len(records) + 1):
            id = await service(Sessions).create(f"cut{length}")
            await stored.append(id, records[:length], 0, None)
            view = await service(Sessions).view(id)
            views[id] = [view.status, view.profile.model, view.replies]
        return views

    folded = run_sync(effect(prefixes)(), world).unwrap()
    assert invoke(["sessions", "list", "--json", "--db", str(db)]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert {
        r["id"]: [r["status"], r["model"], r["steps"]] for r in rows if r["id"] != "s"
    } == folded
    if story in ("two models", "tools"):
        with closing(SqliteStore(db)) as opened:
            assert "s" in run_sync(opened.plainly_done()).unwrap()
        assert invoke(["sessions", "list", "--db", str(db)]) == 0
        assert "  workspace  1\n" in capsys.readouterr().out  # The project, and the title.
