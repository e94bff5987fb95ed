"""Compare two prompts on a data set with pydantic-evals, and replay the comparison with no key.

python evals.py --record    # Asks the real model, and writes a recording for each prompt.
python evals.py             # Replays them. Commit the recordings, and run this in CI.
"""

import sys
from pathlib import Path
from typing import Literal

import anyio
from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import EqualsExpected
from pydantic_evals.reporting import EvaluationReport

from effectagent import Agent, defaults, open_runtime
from effectagent.kernel import Interpreter
from effectagent.layers import record, replay

Team = Literal["billing", "delivery", "returns"]

PROMPTS = {
    "short": "Choose the team for the customer's message.",
    "guided": "Choose the team for the customer's message. Money for a return is a return.",
}
TICKETS = Dataset(
    name="tickets",
    cases=[
        Case(name="twice", inputs="I was charged twice.", expected_output="billing"),
        Case(name="late", inputs="My parcel has not come.", expected_output="delivery"),
        Case(name="money", inputs="I sent it back. Where is my money?", expected_output="returns"),
    ],
    evaluators=[EqualsExpected()],
)


async def evaluate(name: str, interpreter: Interpreter) -> EvaluationReport:
    agent = Agent("anthropic/claude-sonnet-4-5", prompt=PROMPTS[name])
    async with open_runtime(interpreter) as runtime:

        async def triage(message: str) -> Team:
            return (await runtime.run(agent.ask(message, output=Team))).unwrap().value

        return await TICKETS.evaluate(triage, name=name, progress=False)


async def compare(folder: Path, live: Interpreter | None = None) -> dict[str, float]:
    """Give each prompt's share of right answers. With `live`, record. Without it, replay."""
    reports = {}
    for name in PROMPTS:
        tape = folder / f"{name}.jsonl"
        interpreter = live.add(record(tape)) if live else defaults().add(replay(tape))
        reports[name] = await evaluate(name, interpreter)
        for failure in reports[name].failures:  # The averages would leave these out.
            raise RuntimeError(f"{name}, {failure.name}: {failure.error_message}")
    reports["guided"].print(baseline=reports["short"], include_durations=False)
    return {name: report.averages().assertions for name, report in reports.items()}


if __name__ == "__main__":
    scores = anyio.run(compare, Path(), defaults() if "--record" in sys.argv else None)
    sys.exit(scores["guided"] < scores["short"])
