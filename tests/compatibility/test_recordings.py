"""Recordings of other versions replay, and still notice a change in the user's own program."""

from pathlib import Path

import pytest
from attrs import evolve

from effectagent import CompactionConfig, run_pure, tool
from effectagent.domain import Compacted, Pruned, Warned
from effectagent.layers import on_event, replay
from effectagent.testing import Diverged, ScriptedModel, doubles
from tests.compatibility.bakery import BAKER, CLERK, day, oven

CHANGES = {
    "Bake none.": {"prompt": "Bake none."},
    "You fry.": {"baker": evolve(BAKER, prompt="You fry.")},
    "bakery/other": {"baker": evolve(BAKER, model="bakery/other")},
    "Burn a loaf.": {
        "baker": evolve(BAKER, tools=[tool(description="Burn a loaf.")(oven), "task"])
    },
    "Shorten:": {
        "clerk": evolve(
            CLERK,
            compaction=CompactionConfig(trigger_messages=5, summary_prompt="Shorten: {messages}"),
        )
    },
}


@pytest.fixture(params=["0.1.0", "0.2.0", "0.3.0"])
def offline(request, monkeypatch):
    """A replay as the next version will make it, so that no recording is of its own version."""
    monkeypatch.setattr("importlib.metadata.version", lambda _: "next")
    tape = Path(__file__).with_name(f"recording-{request.param}.jsonl")
    return doubles(ScriptedModel()).add(replay(tape))


def test_it_replays_with_one_warning(offline):
    heard = []
    answers = run_pure(day(), offline.add(on_event(heard.append))).unwrap()
    assert answers == ["All are baked.", "They were good.", "Three more are baked."]
    (warning,) = [event.message for event in heard if isinstance(event, Warned)]
    assert "another version" in warning
    baker = [event for event in heard if event.source.root == heard[0].source.root]
    assert {Pruned, Compacted} <= set(map(type, baker))
    assert any(event.source.depth for event in baker)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_the_users_own_diverges(offline, change):
    with pytest.raises(Diverged, match=change):
        run_pure(day(**CHANGES[change]), offline)
