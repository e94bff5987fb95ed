"""`effectagent worker`."""

from __future__ import annotations

import logging
from typing import Annotated

import anyio
from typer import Option

from effectagent.backends.temporal.layer import work
from effectagent.coding.cli.output import FAILED, note, stop
from effectagent.coding.cli.setup import Options, build, with_options
from effectagent.coding.cli.terminal import interruptible

# These reach a worker through each session's log.
_CLIENTS = ("agent", "context_window", "max_steps", "allow", "ask", "deny", "on_ask")


@with_options
def worker(
    options: Options,
    temporal: Annotated[
        str, Option(metavar="ADDRESS", help="Temporal's HOST:PORT, or HOST:PORT/QUEUE.")
    ] = "localhost:7233",
    slots: Annotated[
        int, Option(metavar="N", min=1, max=10_000, help="Sessions to step at once.")
    ] = 100,
) -> None:
    """Step the sessions that `run --temporal` starts, until stopped."""
    if given := [name for name in _CLIENTS if getattr(options, name) not in (None, [])]:
        stop(f"--{given[0].replace('_', '-')} has no effect on a worker: give it to `run`")
    setup = build(options, needs_model=False)
    logging.basicConfig(format="%(asctime)s %(message)s")
    outcome = anyio.run(
        interruptible,
        lambda: work(
            setup.agent,
            setup.interpreter,
            temporal,
            slots=slots,
            ready=lambda: note(f"working for Temporal at {temporal}. Ctrl-C stops it."),
        ),
    )
    if outcome is not None:
        outcome.alt(lambda error: stop(error, FAILED))
