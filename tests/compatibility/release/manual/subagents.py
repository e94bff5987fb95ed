from effectagent import Agent, CompactionConfig, allow, deny, run_pure
from effectagent.testing import ScriptedModel, call, doubles

reviewer = Agent(
    name="reviewer",
    description="Reviews a change.",
    tools=["read", "grep", "bash"],
    permissions=[deny("bash:git push *")],
    compaction=CompactionConfig(trigger_tokens=60_000),
)
lead = Agent("openai/gpt-5", subagents=[reviewer], permissions=[allow("bash:git *")])

model = ScriptedModel(
    call("task", agent="reviewer", prompt="Review HEAD."),
    "It is sound.",
    agents={"reviewer": ["No faults."]},
)
assert run_pure(lead.ask("Is HEAD sound?"), doubles(model)).unwrap().text == "It is sound."

from effectagent import tool
from effectagent.domain import Access


@tool(needs=lambda table: [Access("drop", table, default="ask")])
def drop(table: str) -> str:
    """Drop a table."""
    return f"Dropped {table}."


admin = Agent(tools=[drop], permissions=[allow("drop:tmp_*"), deny("drop:users")])

from effectagent.presets import approvals

writer = Agent(tools=["write"])
model = ScriptedModel(call("write", path="a.txt", content="rye"), "Written.")
interpreter = doubles(model).add(approvals(lambda question: "pause"))

paused = run_pure(writer.ask("Write a.txt."), interpreter).failure()
for question in run_pure(writer.questions(paused.session), interpreter).unwrap():
    run_pure(writer.decide(question, "once"), interpreter)
assert run_pure(writer.resume(paused.session), interpreter).unwrap().text == "Written."
