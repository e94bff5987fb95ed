"""Against a real model. Set EFFECTAGENT_LIVE_URL, and run with -s to see the transcripts."""

import os

import pytest

from effectagent import Agent, defaults
from effectagent.coding.cli.display import Display
from effectagent.layers import on_event

URL = os.environ.get("EFFECTAGENT_LIVE_URL", "").removesuffix("/").removesuffix("/v1")
MODEL = f"compatible/{os.environ.get('EFFECTAGENT_LIVE_MODEL', 'local')}"
CITIES = "Oslo Lima Rome Cairo Perth Quito Delhi Paris Tokyo Accra Bern Doha"
pytestmark = [
    pytest.mark.live,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not URL, reason="EFFECTAGENT_LIVE_URL is not set"),
]


def test_run_reads_a_file_and_answers_from_it(cli):
    (cli.dir / "notes.txt").write_text("The oven temperature is 230 degrees.\n")
    (cli.dir / "subagents").mkdir()
    # A small model chooses well only among few tools, and steadily only at temperature 0.
    (cli.dir / "subagents/reader.md").write_text("---\ntools: read\ntemperature: 0\n---\n")
    options = ["--model", MODEL, "--base-url", f"{URL}/v1", "--agent", "reader"]
    done = cli("run", "Read the file notes.txt", *options)
    print(done.stderr, done.stdout)
    assert done.returncode == 0 and "> read notes.txt" in done.stderr and "230" in done.stdout


def test_a_one_tool_agent_compacts_in_2048_tokens_and_goes_on():
    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        return f"It is sunny in {city}. " + "The air is calm, and no rain is expected today. " * 6

    agent = Agent(MODEL, tools=[get_weather], context_window=2048, temperature=0)
    interpreter = defaults(base_url=f"{URL}/v1").add(on_event(Display()))
    compactions = 0
    for city in CITIES.split():
        compacted = compactions > 0
        prompt = f"What is the weather in {city}?"
        answer = agent.run_sync(prompt, session="s", interpreter=interpreter).unwrap()
        print(f"{prompt} -> {answer.text}")
        compactions += answer.compactions
        if compacted:
            assert city in answer.text
            return
    pytest.fail("it never compacted")
