"""The limits that a provider shows only by what it refuses and what it counts."""

import pytest

from effectagent import Agent, around, run_pure
from effectagent.domain import (
    AssistantMessage,
    Compacted,
    ContextOverflow,
    Image,
    ModelError,
    Reply,
    ToolCall,
    Usage,
    Warned,
)
from effectagent.domain.log import Shed
from effectagent.kernel import service
from effectagent.layers import on_event
from effectagent.rules import text_of
from effectagent.services import Refusals, Sessions, ToolOutput
from effectagent.testing import FunctionModel, ScriptedModel, doubles

PROSE = "The gateway was restarted at noon, and nothing of note came of it. "


def photo(n: int) -> ToolOutput:
    return ToolOutput(f"Photo {n}.", images=(Image("image/png", f"{n:04}" * 1000),))


class Server:
    """Calls a tool so many times. `judge` gives a request's usage, or its error."""

    def __init__(self, tool, steps, judge, **ask):
        self.accepted, self.refused, self.events = [], 0, []

        def reply(request):
            if request.purpose != "turn":
                return "A summary."
            if isinstance(verdict := judge(request), ModelError):
                self.refused += 1
                return verdict
            self.accepted.append(request)
            n = len(self.accepted)
            calls = (ToolCall(f"c{n}", tool.__name__, f'{{"n": {n}}}'),) * (n <= steps)
            return Reply(AssistantMessage("Well.", calls), verdict)

        world = doubles(FunctionModel(reply)).add(on_event(self.events.append))
        agent = Agent(tools=[tool], context_window=ask.pop("window", 200_000))
        self.result = run_pure(agent.ask("Go.", session="s", **ask), world)
        self.view = run_pure(service(Sessions).view("s"), world).unwrap()

    def heard(self, kind):
        return [event for event in self.events if isinstance(event, kind)]


def pictures(request):
    return [int(i.data[:4]) for m in request.messages for i in getattr(m, "images", ())]


def characters(request):
    return len(request.system) + sum(len(text_of(message)) for message in request.messages)


@pytest.mark.parametrize(
    "error",
    [
        ContextOverflow("Request exceeds the maximum size"),
        ContextOverflow("413 Request Entity Too Large"),
        ModelError("Request payload size exceeds the limit: 20971520 bytes."),
        ModelError("At most 4 image(s) may be provided in one request."),
        ModelError("Too many images in the request"),
    ],
)
def test_only_the_oldest_pictures_go_and_the_window_stays(error):
    server = Server(photo, 7, lambda request: error if len(pictures(request)) > 4 else Usage())
    assert server.result.unwrap().compactions == 0 and server.view.window == 200_000
    assert pictures(server.accepted[-1]) == [4, 5, 6, 7] and server.refused == 3
    assert 'recall(id="t1.1")' in server.accepted[-1].messages[2].text
    assert len(server.heard(Warned)) == 3


def test_a_named_number_of_pictures_is_met_at_once_and_a_prompt_keeps_one():
    def ask(most):
        error = ModelError(f"This model supports up to {most} images")
        given = [Image("image/png", f"{n:04}") for n in range(20)]
        return Server(
            photo, 0, lambda r: error if len(pictures(r)) > most else Usage(), files=given
        )

    assert pictures((server := ask(2)).accepted[0]) == [18, 19] and server.refused == 1
    assert "up to 0 images" in ask(0).result.failure().message


@pytest.mark.parametrize(
    "error", [ModelError("Could not process image"), ModelError("Too many images", "auth")]
)
def test_another_fault_costs_no_earlier_picture(error):
    server = Server(photo, 3, lambda request: error if 3 in pictures(request) else Usage())
    assert server.result.failure().message == error.message and server.refused == 1


def test_your_own_reading_of_a_refusal_is_followed_while_it_makes_room():
    @around(Refusals.read)
    def blaming_pictures(inner, view, error):
        return Shed(1)

    model = ScriptedModel(*[ModelError("E1742")] * 4)
    given = [Image("image/png", f"{n:04}") for n in range(2)]
    result = run_pure(Agent().ask("Go.", files=given), doubles(model).add(blaming_pictures))
    assert result.failure().message == "E1742"
    assert [pictures(each) for each in model.requests] == [[0, 1], [1], []]


def test_reasoning_that_is_not_sent_back_takes_no_room():
    server = Server(photo, 5, lambda r: Usage(characters(r) // 4, 42_000), window=50_000)
    assert server.result.unwrap().usage.output == 6 * 42_000
    assert not server.heard(Compacted) and server.view.tokens < 1000


@pytest.mark.parametrize("line", [PROSE, "def f(x): return x[0] + 1\n", "数据库已重启，一切正常。"])
@pytest.mark.parametrize("size", [2000, 40_000])
def test_a_server_that_cuts_in_silence_shows_its_window(line, size):
    def page(n: int) -> str:
        return f"Page {n}. {line * (size // len(line))}"

    server = Server(page, 40, lambda request: Usage(min(characters(request) // 4, 4000), 10))
    assert server.result.unwrap().text == "Well." and server.view.window == 4000
    assert max(map(characters, server.accepted[-20:])) // 4 < 4000
    assert ["read only 4,000 tokens" in each.message for each in server.heard(Warned)] == [True]


@pytest.mark.parametrize(
    ("line", "per_token"),
    [
        (PROSE, 5.5),
        ("Шлюз был перезапущен в полдень. ", 4.5),
        ("-" * 79 + "\n", 40),
        (" " * 60 + "x\n", 20),
    ],
)
def test_a_thrifty_tokenizer_is_not_taken_for_a_cut(line, per_token):
    def page(n: int) -> str:
        return f"Page {n}. {line * 100}"

    server = Server(page, 12, lambda request: Usage(int(characters(request) / per_token) + 100, 10))
    assert server.view.window == 200_000 and not server.heard(Warned)
