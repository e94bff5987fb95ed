"""An approval is carried out, whatever the user says next."""

import pytest

from effectagent import Agent, allow, ask, run_pure
from effectagent.layers import approvals
from effectagent.testing import FunctionModel, ScriptedModel, StrictModel, call, doubles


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


@pytest.mark.parametrize("answer", ["once", "no"])
def test_a_call_that_was_cut_off_asks_before_it_is_made_again(answer):
    paid = []

    def pay(order: str, cents: int) -> str:
        paid.append(order)
        if len(paid) == 1:
            raise KeyboardInterrupt
        return "Paid."

    agent, again = Agent(tools=[pay], permissions=[allow("*")]), call("pay", cents=5, order="A")
    model = ScriptedModel(
        call("pay", order="A", cents=5), call("pay", order="B", cents=5), again, "Ok."
    )
    world = doubles(model).add(approvals(lambda _: "pause"))
    with pytest.raises(KeyboardInterrupt):
        run_pure(agent.ask("Pay.", session="s"), world)
    [question] = run_pure(agent.resume("s"), world).failure().questions
    assert paid == ["A", "B"] and "may have taken effect" in str(question)
    run_pure(agent.decide(question, answer), world).unwrap()
    run_pure(agent.resume("s"), world).unwrap()
    assert paid == ["A", "B"] + ["A"] * (answer == "once")
