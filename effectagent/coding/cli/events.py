"""Events on standard output, one JSON object a line: `sessions events` and `run --events`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Annotated, TypeVar

import anyio
import anyio.to_thread
import typer
from returns.result import Failure
from typer import Argument, Option

from effectagent.backends.codec import encode_event
from effectagent.backends.runtimes.live import Runtime
from effectagent.backends.runtimes.runtime import open_runtime
from effectagent.coding.cli.output import FAILED, INTERRUPTED, USAGE, line, note, stop
from effectagent.coding.cli.setup import Db, database
from effectagent.coding.cli.terminal import beside, interruptible
from effectagent.domain import Event, InvalidCursor, StoreError
from effectagent.features.following import follower as following
from effectagent.presets import defaults

T = TypeVar("T")
Events = Annotated[
    bool, Option("--events", help="Print the events in place of the answer, as JSON lines.")
]
_POLL_SECONDS = 0.05
_BATCH = 1000  # Events for one write.


def events(
    id: Annotated[str, Argument(help="The session.", metavar="ID")],
    after: Annotated[
        str | None, Option(metavar="CURSOR", help="Start after the event with this cursor.")
    ] = None,
    follow: Annotated[
        bool, Option("--follow", help="Wait for more, until the run ends or pauses.")
    ] = False,
    db: Db = None,
    as_json: Annotated[bool, Option("--json", hidden=True)] = True,
) -> None:
    """Print the events of a session and its subagents, one JSON object a line."""

    async def main() -> bool:
        async with (
            open_runtime(defaults(db=database(db))) as runtime,
            aclosing(runtime.events(id, after=after, follow=follow)) as found,
        ):
            batch: list[Event] = []
            async for event in found:
                batch.append(event)
                if follow or len(batch) == _BATCH:
                    await _print(batch)
                    batch = []
            await _print(batch)
        return True

    try:
        finished = anyio.run(interruptible, main)
    except StoreError as error:
        stop(error, USAGE if isinstance(error, InvalidCursor) else FAILED)
    raise typer.Exit(0 if finished else INTERRUPTED)


async def printing(runtime: Runtime, session: str, work: Callable[[], Awaitable[T]]) -> T:
    """Do `work`, and print the lasting events that the session gains meanwhile."""
    place = await runtime.run(following.at_end(session))
    if isinstance(place, Failure):  # The work meets the same failure, and reports it.
        return await work()
    follower, over = place.unwrap(), anyio.Event()
    broken: list[OSError] = []

    async def read() -> None:
        while True:
            last = over.is_set()
            if isinstance(batch := await runtime.run(follower.read()), Failure):
                return note(f"warning: the events stop here: {line(str(batch.failure()), 500)}")
            try:
                await _print(batch.unwrap())
            except OSError as error:  # The run outlives its reader.
                return broken.append(error)
            if not batch.unwrap():
                if last:
                    return None
                with anyio.move_on_after(_POLL_SECONDS):
                    await over.wait()

    async with beside(read, finish=True):
        outcome = await work()
        over.set()
    if broken:
        raise broken[0]
    return outcome


async def _print(batch: list[Event]) -> None:
    """In a thread, so that a full pipe holds up nothing else."""
    if text := "\n".join(map(encode_event, batch)):
        await anyio.to_thread.run_sync(lambda: print(text, flush=True), abandon_on_cancel=True)
