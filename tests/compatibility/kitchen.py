"""The program that wrote the stores of format 3, with version 0.3.0. Its argument is the database.

`sessions-v3.db` and `sessions-v3.sql` were made from it as `shop.py` says. It leaves a workflow
that waits for a person, and a conversation with a state, a handoff and a remembered fact.
"""

import sys

from effectagent import Agent, State, ToolContext, ask_for, run_sync, step, workflow
from effectagent.kernel import Clock, attempt, effect, service
from effectagent.layers import store
from effectagent.testing import ScriptedModel, call, doubles

basket = State("basket", dict[str, int], default={})
ran = []


async def add(context: ToolContext, loaf: str) -> str:
    await basket.put(context.view.info.id, loaf, 2)
    return "Added."


BILLING = Agent(name="billing", description="Takes payments.")
DESK = Agent(name="desk", tools=[add, "memory"], handoffs=[BILLING])
TASTER = Agent(name="taster", output=int)


@step
def bake(loaf: str) -> list[str]:
    ran.append(loaf)
    return [loaf, "面包"]


@workflow
async def batch(loaf: str) -> str:
    loaves, began = await bake(loaf), await service(Clock).now()
    stars = (await TASTER.ask("Taste it.")).value
    price = await ask_for("At what price?", int)
    return f"{loaves} from {began:.0f}, with {stars} stars, at {price}."


@effect
def history():
    yield from attempt(batch.start("batch", "rye", owner="ann"))
    yield from DESK.ask("Two of rye, as ever.", session="desk", owner="ann")


if __name__ == "__main__":
    model = ScriptedModel(
        "5",
        call("add", loaf="rye"),
        call("memory", add="Ann likes rye."),
        call("transfer_to_billing"),
        "That is 9 euros.",
    )
    run_sync(history(), doubles(model).add(store(sys.argv[1]))).unwrap()
