"""A stateful feature: the model is offered `pay` only once it has checked a customer."""

from collections.abc import Sequence

from effectagent import Agent, State, ToolContext, around, tool
from effectagent.domain import StoreError, ToolSpec, View
from effectagent.kernel import Effect
from effectagent.services import Shortlist

checked = State("checked", list[str], default=[], briefing=True)


@tool(repeatable=True)
async def check(context: ToolContext, customer: str) -> str:
    """Check who a customer is."""
    await checked.update(context.view.info.id, lambda names: [*names, customer])
    return "Checked. You can now pay them."


def pay(context: ToolContext, customer: str) -> str:
    """Pay a customer."""
    return "Paid." if customer in checked.of(context.view) else "Check them first."


@around(Shortlist.choose)
def unlocking(
    inner: Shortlist, view: View, offered: Sequence[ToolSpec], window: int
) -> Effect[Sequence[ToolSpec], StoreError]:
    shown = [each for each in offered if each.name != "pay" or checked.of(view)]
    return inner.choose(view, shown, window)


agent = Agent(tools=[check, pay])  # Run it on an interpreter that has `unlocking` added.
