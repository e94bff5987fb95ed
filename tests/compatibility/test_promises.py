"""What users wrote and stored with an earlier version. Never edit the files here to pass."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from effectagent import Agent, CompactionConfig, ask, run_pure
from effectagent.backends.recordings import read_tape
from effectagent.kernel import service
from effectagent.layers import approvals, replay, store
from effectagent.services import Sessions, Store
from effectagent.testing import ScriptedModel, StrictModel, call, doubles

HERE = Path(__file__).parent


def oven(loaf: str) -> str:
    """Bake a loaf."""
    return f"The {loaf} took 47 minutes. " + "Steam, then dry heat. " * 60


@pytest.mark.parametrize("snapshots", [True, False])
def test_a_format_1_database_opens_whole_and_goes_on(tmp_path, snapshots):
    db = shutil.copy(HERE / "sessions-v1.db", tmp_path)
    if not snapshots:
        with closing(sqlite3.connect(db)) as connection, connection:
            connection.execute("UPDATE snapshots SET view = '0:of another version'")
    script = ScriptedModel(call("recall", query="rye minutes"), "Baked.")
    interpreter = doubles(StrictModel(script)).add(store(db))

    def do(effect):
        return run_pure(effect, interpreter).unwrap()

    root, child = do(service(Store).sessions("bakery"))
    entries = [record.entry for record in do(service(Store).read(root.id))]
    assert " ".join(sorted({type(entry).__name__ for entry in entries})) == (
        "Answered Asked Began Briefed Configured Ended Granted Hidden Marked Nudged Prompted "
        "Refused Replied Returned Spent Started Summarized Unmarked"
    )
    assert do(service(Sessions).view(child.id)).answer == "The starter is lively."
    assert do(service(Store).facts("/workspace", 9)) == ["The baker likes rye."]
    view = do(service(Sessions).view("bakery"))
    assert (view.status, view.summary, view.window) == ("paused", "Loaves were baked.", 3000)

    agent = Agent(tools=[oven, "write"])
    (question,) = do(agent.questions("bakery"))
    do(agent.decide(question, "once"))
    assert do(agent.resume("bakery")).text == "Baked."
    assert "The rye took 47 minutes." in script.requests[-1].messages[-1].text


def recorded_agent():
    config = CompactionConfig(trigger_messages=5, summary_prompt="Sum up: {messages}")
    return Agent(
        "bakery/model",
        prompt="You bake.",
        tools=[oven],
        permissions=[ask("oven")],
        compaction=config,
    )


def test_a_format_1_recording_replays():
    tape = HERE / "recording-v1.jsonl"
    assert {x.kind for x in read_tape(tape)} == {"info", "reply", "accesses", "output", "decision"}
    interpreter = doubles(ScriptedModel()).add(approvals(lambda _: "no"), replay(tape))
    answer = run_pure(recorded_agent().ask("Bake two loaves."), interpreter).unwrap()
    assert (answer.text, answer.compactions) == ("Both are baked.", 1)


def test_a_format_1_recording_of_a_structured_answer_replays():
    interpreter = doubles(ScriptedModel()).add(replay(HERE / "recording-v1-output.jsonl"))
    work = Agent("bakery/model", prompt="You bake.").ask("How many loaves?", output=list[int])
    assert run_pure(work, interpreter).unwrap().value == [2]
