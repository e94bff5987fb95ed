"""One process serves many sessions, so work on a large one must let the others in."""

import pytest

from effectagent import Agent, run_sync
from effectagent.core.session import reader
from effectagent.features import following
from effectagent.kernel import gather, race, service, sleep
from effectagent.kernel.effects import effect
from effectagent.layers import store
from effectagent.services import Sessions
from effectagent.testing import ScriptedModel, call, doubles
from tests.support import page

VIEW = service(Sessions).view("s")


@pytest.fixture
def world(path):
    model = ScriptedModel(*(call("page", n=n, size=3000) for n in range(4)), "Done.")
    world = doubles(model).add(store(path))
    run_sync(Agent(tools=[page]).ask("Go.", session="s"), world).unwrap()
    return world


@pytest.mark.parametrize(
    "work",
    [VIEW, following.after("s", None).bind(lambda place: place.read())],
    ids=["loading", "reading events"],
)
def test_others_run_between_large_records(world, monkeypatch, work):
    turns, seen, apply = [], [], reader.apply

    @effect
    def other():
        while True:
            turns.append(None)
            yield from sleep(0)

    def watched(view, record):
        seen.extend([len(turns)] * (record.tokens > 10_000))
        return apply(view, record)

    monkeypatch.setattr(reader, "apply", watched)
    run_sync(race(work, other()), world).unwrap()
    assert len(seen) == 4 and seen[0] < seen[-1]


def test_two_that_load_a_session_at_once_fold_each_record_once(world):
    alone = run_sync(VIEW, world).unwrap()
    assert list(run_sync(gather([VIEW] * 3), world).unwrap()) == [alone] * 3
