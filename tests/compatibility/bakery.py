"""The program behind each `recording-VERSION.jsonl`. That of 0.3.0 is the first of format 2.

Each was made by running this file with that version, and with the recording's path as its argument.
"""

import sys

from effectagent import Agent, CompactionConfig, run_pure
from effectagent.kernel import effect
from effectagent.layers import record
from effectagent.testing import ScriptedModel, StrictModel, call, doubles


def oven(loaf: str, size: int) -> str:
    """Bake a loaf."""
    return f"The {loaf} is baked. " + "Steam, then dry heat. " * size


BAKER = Agent("bakery/model", prompt="You bake.", tools=[oven, "task"])
CLERK = Agent(
    "bakery/model",
    tools=[oven],
    compaction=CompactionConfig(trigger_messages=5, summary_prompt="Sum up: {messages}"),
)


@effect
def day(baker=BAKER, clerk=CLERK, prompt="Bake them all."):
    """The baker has the default compaction and a subagent, and the clerk a summary prompt."""
    first = yield from baker.ask(prompt)
    second = yield from baker.ask("Now think it over.", session=first.session)
    third = yield from clerk.ask("Bake three more.")
    return [answer.text for answer in (first, second, third)]


if __name__ == "__main__":
    model = ScriptedModel(
        call("task", agent="explore", prompt="Is there flour?"),
        *[call("oven", loaf=f"rye {n}", size=130) for n in range(8)],
        "All are baked.",
        *[["Let me think. " * 200, call("oven", loaf=f"bun {n}", size=1)] for n in range(8)],
        "They were good.",
        *[call("oven", loaf=f"roll {n}", size=1) for n in range(3)],
        "Three more are baked.",
        agents={"explore": [call("glob", pattern="*"), "There is flour."]},
    )
    world = doubles(StrictModel(model, 8000), files={"flour.txt": "Two sacks."})
    run_pure(day(), world.add(record(sys.argv[1]))).unwrap()
