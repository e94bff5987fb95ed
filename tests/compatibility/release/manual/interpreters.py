from typing import Any

from effectagent import Agent, defaults
from effectagent.kernel import Call, Effect, intercept, provide
from effectagent.layers import budget
from effectagent.services import Model, Tools, ToolOutput
from effectagent.testing import ScriptedModel, call


def dry_run(request: Call, proceed: Effect[Any, Any]) -> object:
    if request.method == "run":
        return ToolOutput(f"Would run {request.arguments['call'].name}.")
    return proceed


model = ScriptedModel(call("glob", pattern="*"), "Done.")
interpreter = defaults().add(
    provide(Model).value(model),
    intercept(dry_run, Tools),
    budget(tokens=1_000_000),
)
Agent(tools=["glob"]).run_sync("Look around.", interpreter=interpreter).unwrap()
assert model.requests[-1].messages[-1].text == "Would run glob."
