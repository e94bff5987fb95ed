"""An approval is carried out, whatever the user says next."""

import pytest

from effectagent import Agent, ask, run_pure
from effectagent.layers import approvals
from effectagent.testing import FunctionModel, StrictModel, call, doubles


class Shop:
    def __init__(self, first):
        self.paid, self.requests, self.first = [], [], first

        def refund(order: str) -> str:
            self.paid.append(order)
            return f"Refunded {order}."

        clerk = Agent(name="clerk", tools=[refund])
        self.agent = Agent(tools=[refund], subagents=[clerk], permissions=[ask("refund")])
        model = StrictModel(FunctionModel(self.reply))
        self.world = doubles(model).add(approvals(lambda _: "pause"))

    def reply(self, request):
        self.requests.append(request)
        if len(request.messages) > 1:
            return "Fine."
        return BOTH if request.source.depth else self.first

    def do(self, operation):
        return run_pure(operation, self.world)


BOTH = [call("refund", order="A"), call("refund", order="B")]
TASK = {"agent": "clerk", "prompt": "Refund."}


@pytest.mark.parametrize("aside", [False, True])
@pytest.mark.parametrize(
    "first",
    [BOTH, call("task", **TASK), call("task", **TASK, background=True)],
    ids=["own", "subagent", "job"],
)
def test_an_approved_call_runs_before_a_new_prompt_and_the_others_do_not(first, aside):
    shop = Shop(first)
    agent = shop.agent
    a, _ = shop.do(agent.ask("Refund both.", session="s")).failure().questions
    if aside:
        shop.do(agent.ask("How long?", session="s", aside=True))
    shop.do(agent.decide(a, "once")).unwrap()
    assert shop.do(agent.ask("Thanks!", session="s")).unwrap().text == "Fine."
    assert shop.paid == ["A"]
    assert shop.do(agent.questions("s")).unwrap() == []
    assert shop.do(agent.resume("s")).unwrap().text == "Fine." and shop.paid == ["A"]
    if first is BOTH:
        *_, done, closed, thanks = shop.requests[-1].messages
        assert (done.text, closed.is_error, thanks.text) == ("Refunded A.", True, "Thanks!")
