"""The program that wrote the stores of format 2, with version 0.2.0. Its argument is the database.

`sessions-v2.db` is its SQLite file. `sessions-v2.sql` is `pg_dump --inserts --no-owner` of its
Postgres database, without the comments and settings. Both were made in an empty `/workspace`.
"""

import sys
import tempfile
from dataclasses import dataclass

from effectagent import Agent, Approve, CompactionConfig, allow, ask, defaults, run_sync, tool
from effectagent.domain.log import Own
from effectagent.kernel import attempt, effect, provide, service
from effectagent.layers import approvals, checkpoints
from effectagent.services import Model, Sessions, Store
from effectagent.testing import ScriptedModel, call


@dataclass
class Rated(Own):
    stars: int


def oven(loaf: str) -> str:
    """Bake a loaf."""
    return f"The {loaf} took 47 minutes."


def refund(amount: int) -> str:
    """Pay a customer back."""
    return f"Refunded {amount}."


@tool(deferrable=True, description="List the loaves. " * 300)
def catalog() -> str:
    return "Rye and spelt."


SHOP = Agent(
    "bakery/model",
    tools=[oven, catalog, refund, "write", "task"],
    permissions=[allow("write"), ask("refund")],
    compaction=CompactionConfig(trigger_messages=12, keep_messages=2),
)


@effect
def history():
    yield from SHOP.ask("Never burn the 面包.", session="shop", owner="ann")
    yield from SHOP.ask("Write a note.", session="shop")
    yield from SHOP.rewind("shop", turn=2)
    yield from SHOP.ask("Bake.", session="shop", output=list[int])
    yield from service(Sessions).append("shop", {"rating": Rated(5)})
    yield from service(Store).remember("/workspace", ["The baker likes rye."])
    paused = (yield from attempt(SHOP.ask("Refund me.", session="shop"))).failure()
    yield from SHOP.ask("How long will it take?", session="shop", aside=True)
    yield from SHOP.decide(paused.questions[0], Approve({"amount": 5}))
    yield from attempt(SHOP.resume("shop"))


if __name__ == "__main__":
    model = ScriptedModel(
        "Understood.",
        call("write", path="note.txt", content="Rye."),
        "Written.",
        call("task", agent="explore", prompt="Look.", background=True),
        call("job", id="t4.1", action="wait"),
        call("find_tools", query="list the loaves"),
        *[call("oven", loaf=loaf) for loaf in ("rye", "spelt", "barley", "oat")],
        "[4]",
        call("refund", amount=500),
        "A minute.",
        call("refund", amount=7),
        agents={"explore": ["The starter is lively."]},
        summaries=["Loaves were baked."] * 3,
        window=12_000,
    )
    with tempfile.TemporaryDirectory() as kept:
        world = defaults(workspace=".", db=sys.argv[1]).add(
            provide(Model).value(model),
            checkpoints(kept),
            approvals(lambda _: "pause"),
        )
        run_sync(history(), world).unwrap()
