"""An interpreter built from parts: a service of your own, a cache and an audit. Needs no key."""

from typing import Any, Protocol

from effectagent import Agent, ToolError, run_sync
from effectagent.kernel import Call, Do, Effect, effect, fail, intercept, provide, service
from effectagent.layers import budget, retry
from effectagent.presets import SlidingWindow, core, store
from effectagent.services import Compaction, Model, Tools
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


seen: dict[Call, Any] = {}


def cache(request: Call, proceed: Effect[Any, Any]) -> Do[Any, Any]:
    if request not in seen:  # Calls are values, so they can be keys.
        seen[request] = yield from proceed
    return seen[request]


def audit(request: Call, proceed: Effect[Any, Any]) -> Effect[Any, Any]:
    if request.method == "run":
        print(f"audit: {request.arguments['call'].arguments}")
    return proceed


print("core() alone lacks:", "; ".join(core().missing()[:2]), "...")

model = ScriptedModel(
    call("quote", item="rye", count=2), call("quote", item="rye", count=3), "9.00, or 13.50."
)
interpreter = core().add(
    provide(Model).value(model),
    store(),  # Or store("sessions.db").
    provide(Prices).using(PriceList),
    provide(Compaction).using(SlidingWindow),  # A later provider replaces an earlier one.
    intercept(cache, Prices),
    intercept(audit, Tools),
    retry(),
    budget(tokens=100_000),
)

result = run_sync(Agent(tools=[quote]).ask("What do two loaves cost? And three?"), interpreter)
print(result.unwrap().text)
