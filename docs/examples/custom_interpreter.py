"""An interpreter built from parts: a service of your own, a cache and an audit. Needs no key."""

from typing import Protocol

from effectagent import Agent, RunError, ToolContext, ToolError, around
from effectagent.domain import ToolCall
from effectagent.kernel import Do, Effect, effect, fail, provide, service
from effectagent.layers import budget, retry, store
from effectagent.presets import SlidingWindow, core
from effectagent.services import Compaction, Model, ToolOutput, Tools
from effectagent.testing import ScriptedModel, call


class Prices(Protocol):
    def of(self, item: str) -> Effect[float, ToolError]: ...


class PriceList:
    @effect
    def of(self, item: str) -> Do[float, ToolError]:
        print(f"looking up {item}")
        if item != "rye":
            yield from fail(ToolError(f"We do not sell {item}."))
        return 4.5


def quote(item: str, count: int) -> Do[str, ToolError]:
    """Quote a price."""
    price = yield from service(Prices).of(item)  # The tool does not know who answers.
    return f"{count * price:.2f}"


seen: dict[str, float] = {}


@around(Prices.of)
def cache(inner: Prices, item: str) -> Do[float, ToolError]:
    if item not in seen:
        seen[item] = yield from inner.of(item)
    return seen[item]


@around(Tools.run)
def audit(
    inner: Tools, call: ToolCall, context: ToolContext
) -> Effect[ToolOutput, ToolError | RunError]:
    print(f"audit: {call.arguments}")
    return inner.run(call, context)


print("core() alone lacks:", "; ".join(core().missing()[:2]), "...")

model = ScriptedModel(
    call("quote", item="rye", count=2), call("quote", item="rye", count=3), "9.00, or 13.50."
)
interpreter = core().add(
    provide(Model).value(model),
    store(),  # Or store("sessions.db").
    provide(Prices).using(PriceList),
    provide(Compaction).using(SlidingWindow),  # A later provider replaces an earlier one.
    cache,
    audit,
    retry(),
    budget(tokens=100_000),
)

result = Agent(tools=[quote]).ask("What do two loaves cost? And three?").run_sync(interpreter)
print(result.unwrap().text)
