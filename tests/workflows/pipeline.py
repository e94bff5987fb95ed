"""The manual's pipeline in a process of its own: `python -m tests.workflows.pipeline`."""

import json
import sys
from pathlib import Path

import anyio

from docs.examples.pipeline import review
from effectagent import defaults
from effectagent.kernel import provide, sleep
from effectagent.presets import work
from effectagent.services import Model
from effectagent.testing import FunctionModel

DOCUMENTS = [f"doc{n}" for n in range(50)]


def start(folder):
    return review.start("review-7", DOCUMENTS, str(folder / "page"), embargo=2)


if __name__ == "__main__":
    db, folder = sys.argv[1], Path(sys.argv[2])

    def reply(request):
        with open(folder / "asked", "a") as asked:
            asked.write(f"{request.messages[0].text}\n")
        yield from sleep(0.1)
        return json.dumps({"summary": request.messages[0].text.upper()})

    world = defaults(db=db).add(provide(Model).value(FunctionModel(reply)))
    if sys.argv[3:]:
        anyio.run(work, review, world, sys.argv[3])
    else:
        start(folder).run_sync(world)
