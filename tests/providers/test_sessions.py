"""Whole runs through the real loop, against the stand-ins and against a real model."""

import os
from itertools import count

import pytest
from attrs import evolve

from effectagent import Agent, defaults
from effectagent.backends.providers import providers
from effectagent.domain import AssistantMessage, ModelError, ToolCall, ToolResult
from tests.providers.support import APIS, BUDGET, each_api
from tests.standins.messages import MessagesServer
from tests.standins.server import call, in_turn


def weather(city: str) -> str:
    """Get the weather in a city."""
    return f"It is 17 degrees and raining in {city}."


def test_one_session_moves_across_all_three(tmp_path):
    session, asked = None, []
    for number, api in enumerate(APIS * 2):
        # Ids that only their own provider would take, and that repeat.
        calls = tuple(ToolCall("weather:0", "weather", f'{{"city": "{c}{number}"}}') for c in "AB")
        asked += [f"It is 17 degrees and raining in {c}{number}." for c in "AB"]
        with api(in_turn(AssistantMessage("Checking.", calls), "Wet."), thinks=True) as server:
            answer = (
                Agent(server.model, tools=[weather])
                .run_sync(
                    f"Question {number}.",
                    session=session,
                    interpreter=defaults(db=tmp_path / "log.db", base_url=server.url),
                )
                .unwrap()
            )
        session = answer.session
        results = [m.text for m in server.requests[-1].messages if isinstance(m, ToolResult)]
        assert (answer.text, results) == ("Wet.", asked)
        # Only a server that comes back may refuse: it has forgotten what it made, or wants more.
        assert number >= 3 or server.refusals == []


@pytest.mark.parametrize(
    ("api", "settings"), [*((api, {}) for api in APIS), (MessagesServer, BUDGET)]
)
def test_a_thinking_model_is_refused_nothing_through_prunes_and_compactions(api, settings):
    def page(number: int) -> str:
        """Read a page."""
        return f"Page {number} says something long. " * 40

    def decide(seen):
        if "Write the summary" in seen.messages[-1].text:
            return "Pages were read."
        number = next(numbers)
        return evolve(call("page", number=number), text="Next. " * 60) if number < 60 else "Read."

    numbers = count()
    with api(decide, window=6000, thinks=True) as server:
        agent = Agent(server.model, tools=[page])
        layers = defaults().add(providers(base_url=server.url, settings=settings))
        answer = agent.run_sync("Read.", interpreter=layers).unwrap()
    assert (answer.text, server.refusals) == ("Read.", [])
    assert answer.compactions > 0
    if settings:  # It thinks on after a summary in the middle of a tool loop.
        assert all(seen.body["thinking"]["type"] == "enabled" for seen in server.requests)


@each_api
def test_a_cut_stream_is_retried_and_leaves_nothing_behind(api):
    script = ModelError("", "connection"), call("weather", city="Oslo"), "Wet."
    with api(in_turn(*script)) as server:
        agent = Agent(server.model, tools=[weather])
        answer = agent.run_sync("Oslo?", interpreter=defaults(base_url=server.url)).unwrap()
    assert answer.text == "Wet."
    assert server.requests[0].raw == server.requests[1].raw
    assert b"cut short" not in server.requests[2].raw


@pytest.mark.live
@pytest.mark.skipif(not os.getenv("EFFECTAGENT_LIVE_URL"), reason="EFFECTAGENT_LIVE_URL is not set")
@pytest.mark.parametrize("provider", ["compatible", "openai", "anthropic"])
def test_a_real_model_completes_a_tool_task(provider):
    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        cities.append(city)
        return weather(city)

    cities = []
    settings = {provider: {"temperature": 0}}  # A small model must not be left to chance.
    layer = providers(base_url=os.environ["EFFECTAGENT_LIVE_URL"], settings=settings)
    agent = Agent(f"{provider}/local", prompt="Use your tools.", tools=[get_weather], max_steps=4)
    result = agent.run_sync("What is the weather in Paris?", interpreter=defaults().add(layer))
    answer = result.unwrap()
    print(f"{provider}: {cities} -> {answer.text!r}, {answer.usage}")
    assert "Paris" in cities
    assert "17" in answer.text
    assert answer.usage.output > 0
