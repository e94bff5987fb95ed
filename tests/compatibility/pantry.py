"""Run by version 0.2.0 in an empty /tmp/pantry, which was then packed as checkpoints-v2.tar.gz."""

from pathlib import Path

from effectagent import Agent, allow, defaults
from effectagent.kernel import provide
from effectagent.layers import checkpoints
from effectagent.services import Model
from effectagent.testing import ScriptedModel, call

if __name__ == "__main__":
    Path("work").mkdir()
    Path("work/flour").write_text("rye\n")
    first, second = (call("bash", command=each) for each in ("echo oat > flour", "touch salt"))
    model = provide(Model).value(ScriptedModel(first, "Done.", second, "Done."))
    world = defaults(workspace="work", db="s.db").add(model, checkpoints("kept"))
    agent = Agent(tools=["bash"], permissions=[allow("bash")])
    for prompt in ("Change the flour.", "Add salt."):
        agent.ask(prompt, session="s").run_sync(world).unwrap()
    agent.rewind("s").run_sync(world).unwrap()
