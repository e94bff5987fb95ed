from itertools import permutations

import pytest

from effectagent import Agent, CompactionConfig, deny, tool
from effectagent.backends.runtimes.simulation import EPOCH
from effectagent.domain import Instructions, Skill
from effectagent.features.system_prompt import PROMPTS
from effectagent.kernel import Clock, intercept, provide, service, sleep
from effectagent.rules import family
from effectagent.services import Mcp, Project
from effectagent.testing import call
from tests.support import Bench, NoProject, echo


@pytest.mark.parametrize(
    ("name", "models"),
    [
        ("beast", "gpt-4o GPT-4.1-mini openai/o1 o3-mini openai/o4-mini"),
        ("codex", "gpt-5-codex openai/GPT-5.1-Codex-Max"),
        ("gpt", "gpt-5 gpt-oss-120b"),
        ("gemini", "gemini/Gemini-3-pro"),
        ("anthropic", "anthropic/Claude-Sonnet-4-5"),
        ("kimi", "kimi/kimi-k2 openrouter/moonshotai/Kimi-K2"),
        ("default", "qwen3 pro1 yolo3 o100 codex-mini gemini/gemma-3 kimi/moonshot-v1"),
    ],
)
def test_routing(name, models):
    assert {family(model) for model in models.split()} == {name}
    assert len(set(PROMPTS.values())) == 7


class Bakery(NoProject):
    rule = "Use rye."

    def instructions(self):
        return [Instructions("AGENTS.md", self.rule)]

    def skills(self):
        return [Skill("knead", "Kneads.", "a"), Skill("shape", "Shapes.", "b")]

    def skill(self, name):
        return f"How to {name}."


class Oven:
    def tools(self):
        return {"mcp__oven__heat": tool(echo, name="mcp__oven__heat")}

    def instructions(self):
        return [Instructions("oven", "Preheat.", ("mcp__oven__heat",))]


WORLD = [provide(Project).value(Bakery()), provide(Mcp).value(Oven())]


@pytest.mark.parametrize("seconds", list(permutations([1, 2, 3, 4])))
def test_the_four_parts_load_together_and_join_in_order(seconds):
    parts = [
        (Project, "environment"),
        (Project, "instructions"),
        (Mcp, "instructions"),
        (Project, "skills"),
    ]
    waits = dict(zip(parts, seconds, strict=True))
    slow = intercept(
        lambda c, go: sleep(waits.get((c.service, c.method), 0)).bind(lambda _: go), Project, Mcp
    )
    bench = Bench("Hi.", "Hi.", layers=WORLD)
    bench.ask()
    work = Agent("claude-x", tools=["skill", "read"]).ask("Go.", session="s")
    ended = bench.run(work.bind(lambda _: service(Clock).now()), slow, seed=1).unwrap()
    # Opening the session looks at the environment once, before the prompt does.
    assert ended - EPOCH == 4 + seconds[0]
    system = bench.requests()[-1].system
    marks = [
        PROMPTS["anthropic"],
        "Working folder",
        "Date: 2026-01-01",
        "Use rye.",
        "Preheat.",
        "- knead: Kneads.",
    ]
    places = [system.index(mark) for mark in marks]
    assert places == sorted(places)


def test_what_is_denied_or_not_listed_is_left_out():
    bench = Bench([call("skill", name="knead"), call("skill", name="shape")], "Hi.", layers=WORLD)
    bench.run(
        Agent(prompt="Mine.", skills=["knead"], permissions=[deny("mcp__oven__*")]).ask("Go.")
    )
    system = bench.requests()[0].system
    assert (
        system.startswith("Mine.\n\nPlatform") and "Preheat" not in system and "shape" not in system
    )
    assert [(r.text[:13], r.is_error) for r in bench.results()] == [
        ("How to knead.", False),
        ("No skill is n", True),
    ]


def test_the_prompt_is_fixed_until_a_compaction():
    project = Bakery()
    change = tool(lambda n: setattr(project, "rule", "Use spelt."), name="change")
    bench = Bench(
        *[call("change", n=n) for n in range(3)], "Hi.", layers=[provide(Project).value(project)]
    )
    bench.ask(tools=[change], compaction=CompactionConfig(trigger_messages=7))
    assert ["spelt" in request.system for request in bench.requests()] == [
        False,
        False,
        False,
        True,
    ]
