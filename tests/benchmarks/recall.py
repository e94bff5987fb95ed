"""The first `recall` over huge results: `python -m tests.benchmarks.recall RESULTS MEGABYTES [DB]`.

One session stores the results and then searches them, so the peak memory is that of the whole run.
One word in eight is unique, as ids are in a log. Each result ends in the variable EMOJI, if set.
"""

import json
import os
import random
import resource
import sys
import tempfile
import time

from effectagent import Agent, defaults
from effectagent.kernel import provide
from effectagent.services import Model
from effectagent.testing import FunctionModel, call

EMOJI = os.environ.get("EMOJI", "")


def log_text(megabytes, seed=0):
    chance = random.Random(seed)
    words = [f"{a}{b}" for a in ("get", "set", "retry", "") for b in ("User", "item", "_id", "Up")]

    def line():
        return f"{' '.join(chance.choices(words, k=7))} {chance.getrandbits(48):x}\n"

    blocks = ["".join([line() for _ in range(18_000)])[:1_000_000] for _ in range(megabytes)]
    return "".join([*blocks, f"\nthe walrus is number{seed}{EMOJI}"])


def main(results, megabytes, db):
    moments = []

    def dump(n: int) -> str:
        """Give a log."""
        return log_text(megabytes, n)

    def reply(request):
        moments.append(time.process_time())
        if (step := len(moments)) <= results:
            return call("dump", n=step)
        if step <= results + 2:
            return call("recall", query=f"walrus number{step - results}")
        return request.messages[-1].text

    interpreter = defaults(db=db).add(provide(Model).value(FunctionModel(reply)))
    agent = Agent("test/model", tools=[dump], context_window=2_000_000)
    assert "the walrus is" in agent.run_sync("Go.", interpreter=interpreter).unwrap().text
    figures = {
        "first_seconds": round(moments[-2] - moments[-3], 2),
        "second_seconds": round(moments[-1] - moments[-2], 2),
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(int(sys.argv[1]), int(sys.argv[2]), (*sys.argv[3:], f"{folder}/sessions.db")[0])
