"""The report's list of what an agent did."""

from effectagent import Agent, run_pure
from effectagent.coding.cli.report import collect
from effectagent.testing import ScriptedModel, doubles


def test_an_earlier_answer_stands_between_its_prompt_and_the_next():
    world = doubles(ScriptedModel("Rye.", "Spelt."))
    for prompt in ("Which flour?", "Or else?"):
        run_pure(Agent().ask(prompt, session="s"), world).unwrap()
    report = run_pure(collect("s"), world).unwrap()
    assert [each.title for each in report.actions] == ["Which flour?", "Rye.", "Or else?"]
