"""Summing 200 results of 2 KB by a program, beside plain calls: input tokens, and CPU time.

    python tests/benchmarks/code_mode.py [DB]

The model is scripted. Tokens are the runtime's estimate, summed over all requests. CPU time is
what one more call adds, from runs of 200 and 2,200 calls, with the interpreter's own process.
The last line is Monty alone, whose calls are answered at once with a value that is ready.
"""

import resource
import statistics
import sys
import time

from pydantic_monty import Monty, MontyComplete

from effectagent import Agent, defaults, tool
from effectagent.domain import StepStarted
from effectagent.kernel import provide
from effectagent.layers import on_event
from effectagent.services import Model
from effectagent.testing import ScriptedModel, call

PROGRAM = """\
total = 0
for n in range({}):
    total += (await order(number=n))["cents"]
print(total)"""
GATHERING = """\
import asyncio
sum(each["cents"] for each in await asyncio.gather(*[order(number=n) for n in range({})]))"""


def plain_order(number: int) -> dict:
    """Look up an order."""
    return {"cents": number, "note": "Leave it with the neighbour, please. " * 54}


async def async_order(number: int) -> dict:
    """Look up an order."""
    return plain_order(number)


def run(way, count, order, *layers):
    calls = [call("order", number=n) for n in range(count)]
    script, tools = [calls] if way == "one reply" else calls, [tool(order, name="order")]
    if code := {"a program": PROGRAM, "gathered": GATHERING}.get(way):
        script, tools = [call("run_code", code=code.format(count))], [*tools, "run_code"]
    agent = Agent("any/model", tools=tools, context_window=10**8, max_steps=0)
    model = provide(Model).value(ScriptedModel(*script, "Done."))
    world = defaults(db=sys.argv[1] if sys.argv[1:] else None).add(model, *layers)
    began = cpu()
    agent.run_sync(f"Sum the cents of orders 0 to {count - 1}.", interpreter=world).unwrap()
    return cpu() - began


def alone(count):
    began, result = cpu(), {"return_value": plain_order(1)}
    with Monty() as pool, pool.checkout(limits={"max_suspensions": 3 * count}) as session:
        at = session.feed_start(PROGRAM.format(count), print_callback=lambda *_: None)
        while not isinstance(at, MontyComplete):
            number = at.call_id
            at = at.resume({"future": ...}).resume({number: result})
    return cpu() - began


def cpu():
    time.sleep(0.05)  # A child counts once it has ended.
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def tokens(way):
    events = []
    run(way, 200, async_order, on_event(events.append))
    return sum(event.tokens for event in events if isinstance(event, StepStarted))


if __name__ == "__main__":
    for way in ("a program", "one reply", "a step each"):
        print(f"{way}: {tokens(way):,} input tokens")
    for order in (async_order, plain_order):
        for way in ("a program", "gathered", "a step each"):
            more = [run(way, 2200, order) - run(way, 200, order) for _ in range(5)]
            print(f"{way}, {order.__name__}: {statistics.median(more) / 2000 * 1e6:.0f} µs a call")
    more = [alone(2200) - alone(200) for _ in range(5)]
    print(f"Monty alone: {statistics.median(more) / 2000 * 1e6:.0f} µs a call")
