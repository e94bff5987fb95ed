from effectagent import Agent, tool


@tool(repeatable=True, timeout=10)
def stock(item: str, warehouse: str = "main") -> int:
    """Count the units in stock.

    Args:
        item: The product code.
    """
    return 3


agent = Agent("ollama/qwen3", tools=[stock, "read", "grep"])
assert stock.spec.parameters["required"] == ["item"]

from effectagent import allow, run_pure
from effectagent.testing import MemoryFiles, ScriptedModel, ScriptedShell, call, doubles

files, shell = MemoryFiles({"app.py": "x = 1\n"}), ScriptedShell({"pytest": "1 passed"})
model = ScriptedModel(
    call("edit", path="app.py", old="1", new="2"), call("bash", command="pytest"), "Fixed."
)
agent = Agent("test/model", tools=["edit", "bash"], permissions=[allow("edit"), allow("bash")])
run_pure(agent.ask("Fix it."), doubles(model, files=files, shell=shell)).unwrap()

assert files["app.py"] == "x = 2\n"
assert shell.commands == ["pytest"]
