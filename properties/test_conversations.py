"""Whatever a user does, in any order and through crashes, a session goes on and rules hold."""

from collections import Counter
from contextlib import suppress
from itertools import count

from hypothesis import given
from hypothesis import strategies as st
from returns.result import Failure

from effectagent import Agent, Supply, ask, ask_user, run_pure, tool
from effectagent.domain import Paused, RewindError
from effectagent.kernel import intercept
from effectagent.layers import approvals
from effectagent.testing import FunctionModel, MemoryStore, StrictModel, call, doubles
from effectagent.testing.faults import Crashed, crash

WINDOW = 6000
MOVES = ["ask", "send", "compact", "fork", "redo", *["aside", "decide", "resume", "rewind"] * 2]


class Spinning(BaseException):
    pass


class Conversation:
    def __init__(self, random):
        self.random, self.session, self.numbers = random, "s", count()
        self.ran, self.approved, self.calls, self.quiet = Counter(), set(), 0, False

        def refund(n: int) -> str:
            self.ran[n] += 1
            return "Paid. " * random.choice([1, 300])

        @tool(repeatable=True)
        def work(n: int):
            """The user types while this runs."""
            yield from self.agent.send(self.session, f"Also {n}.")
            return "Done."

        clerk = Agent(name="clerk", tools=[refund])
        tools = [refund, work, ask_user]
        self.agent = Agent(tools=tools, subagents=[clerk], permissions=[ask("refund")])
        self.model = StrictModel(FunctionModel(self.reply, WINDOW), WINDOW)
        self.store = MemoryStore()

    def counted(self, request, proceed):
        self.calls += 1
        if self.calls > 50_000:
            raise Spinning
        return proceed

    def reply(self, request):
        if self.quiet or request.purpose != "turn" or self.random.randrange(5) < 2:
            return "An answer."
        return [self.call(request.source.depth) for _ in range(self.random.choice([1, 1, 2]))]

    def call(self, depth):
        n, behind = next(self.numbers), self.random.choice([False, True])
        self.quiet = n > 60
        calls = [
            call("refund", n=n),
            call("work", n=n),
            call("ask_user", question=f"{n}?"),
            call("task", agent="clerk", prompt=f"Do {n}.", background=behind),
        ]
        return calls[0] if depth else self.random.choice(calls)

    def run(self, operation, *faults):
        """Each operation is a process of its own."""
        self.store = self.store.reopened()
        layers = approvals(lambda _: "pause"), intercept(self.counted), *faults
        return run_pure(operation, doubles(self.model, store=self.store).add(*layers))

    def questions(self):
        return self.run(self.agent.questions(self.session)).unwrap()

    def decide(self):
        for question in self.questions():
            answers = [Supply("Yes.")] if question.schema else ["once", "no"]
            if answer := self.random.choice([*answers, None]):
                self.run(self.agent.decide(question.id, answer)).unwrap()
                assert question not in self.questions()
                self.approved |= {question.arguments["n"]} if answer == "once" else set()

    def move(self, name):
        agent, session = self.agent, self.session
        if name == "decide":
            self.decide()
            return
        result = self.run(
            {
                "ask": agent.ask("Go.", session=session),
                "aside": agent.ask("Well?", session=session, aside=True),
                "send": agent.send(session, "Hurry."),
                "resume": agent.resume(session),
                "compact": agent.compact(session),
                "fork": agent.fork(session),
                "rewind": agent.rewind(session),
                "redo": agent.redo(session),
            }[name],
            *[crash(self.random.randint(1, 150))] * (self.random.randrange(3) == 2),
        )
        if not isinstance(result, Failure):
            self.session = result.unwrap() if name == "fork" else session
        elif isinstance(error := result.failure(), Paused):
            assert error.questions and all(each in self.questions() for each in error.questions)
        else:
            assert isinstance(error, RewindError) or "has no prompt" in str(error)


@given(st.randoms(use_true_random=False), st.lists(st.sampled_from(MOVES), min_size=4, max_size=14))
def test_no_order_of_moves_wedges_a_session_or_repeats_a_call(random, moves):
    chat = Conversation(random)
    chat.run(chat.agent.ask("Start.", session="s"))
    for move in moves:
        with suppress(Crashed):
            chat.move(move)
    chat.quiet = True
    assert chat.run(chat.agent.ask("Bye.", session=chat.session)).unwrap().text == "An answer."
    assert chat.questions() == [] and not chat.model.refusals
    assert set(chat.ran) <= chat.approved and set(chat.ran.values()) <= {1}
