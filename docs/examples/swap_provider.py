"""One agent on three kinds of model. Only the interpreter changes. Needs no key."""

import os

from effectagent import Agent, defaults
from effectagent.domain import ModelError, ModelRequest, ToolResult
from effectagent.kernel import provide
from effectagent.services import Model
from effectagent.testing import FunctionModel, ScriptedModel, StrictModel, call


def weather(city: str) -> str:
    """Today's weather in a city."""
    return f"Sunny in {city}."


def by_rules(request: ModelRequest) -> object:
    last = request.messages[-1]
    return last.text if isinstance(last, ToolResult) else call("weather", city="Oslo")


agent = Agent(os.environ.get("EFFECTAGENT_MODEL", ""), tools=[weather])
overloaded = ModelError("overloaded", "server", retry_after=0)  # The retry layer absorbs it.

script = ScriptedModel(overloaded, call("weather", city="Oslo"), "It is sunny.")
# StrictModel refuses what a provider would: a broken history, or one that is too long.
function = StrictModel(FunctionModel(by_rules), window=4096)

interpreters = {
    "script": defaults().add(provide(Model).value(script)),
    "function": defaults().add(provide(Model).value(function)),
}
if agent.model:
    interpreters[agent.model] = defaults()

for name, interpreter in interpreters.items():
    answer = agent.ask("What is the weather in Oslo?").run_sync(interpreter).unwrap()
    print(f"{name}: {answer.text} ({answer.steps} steps)")
