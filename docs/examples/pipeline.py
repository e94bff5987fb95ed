"""A pipeline that survives being killed. Run it, kill it at any moment, and run it again.

python pipeline.py runs.db notes/*.md
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from returns.result import Failure

from effectagent import Agent, RunError, Supply, ask_for, defaults, step, workflow
from effectagent.domain import Paused
from effectagent.kernel import Do, gather, sleep

reader = Agent("anthropic/claude-sonnet-4-5", name="reader", prompt="Sum up the document.")


@dataclass
class Note:
    summary: str


@step
def publish(text: str, page: str) -> str:
    with open(page, "a") as file:
        file.write(f"{text}\n")
    return f"Published in {page}."


@workflow
def review(documents: list[str], page: str, embargo: float = 24 * 3600) -> Do[str, RunError]:
    notes = yield from gather([reader.ask(each, output=Note) for each in documents], 5)
    if not (yield from ask_for("Publish this?", bool)):
        return "Dropped."
    yield from sleep(embargo)
    return (yield from publish("\n".join(note.value.summary for note in notes), page))


if __name__ == "__main__":
    world = defaults(db=sys.argv[1])
    run = review.start("review-7", [Path(name).read_text() for name in sys.argv[2:]], "review.md")
    while isinstance(result := run.run_sync(world), Failure):
        if not isinstance(paused := result.failure(), Paused):
            sys.exit(str(paused))
        for question in paused.questions:
            answer = json.loads(input(f"{question} Answer in JSON: "))
            review.decide(question, Supply(answer)).run_sync(world)
    print(result.unwrap())
