"""`effectagent demo`: a compaction, a kill and a resume, with no key and no network."""

from __future__ import annotations

import shlex
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from effectagent.coding.cli.output import DIM, note
from effectagent.coding.cli.setup import database, workspace


def demo(
    folder: Annotated[Path | None, Argument(metavar="[DIR]", help="By default, this one.")] = None,
    db: Annotated[str | None, Option(help="Keep the session here, to look at later.")] = None,
) -> None:
    """See a run compacted, killed and resumed. Needs no key, and changes nothing in the folder."""
    from effectagent.coding.cli.demo.stage import Stage
    from effectagent.coding.cli.demo.tour import tour

    folder = workspace(folder)
    kept = database(db) if db and db != ":memory:" else None  # Two processes share no memory.
    with tempfile.TemporaryDirectory() as scratch:
        session = tour(Stage(str(folder), kept or f"{scratch}/demo.db", f"{scratch}/calls"))
    if kept:
        where = "URL" if "://" in kept else shlex.quote(kept)  # A URL may hold a password.
        note(f"\nSee it again: effectagent sessions show {session} --db {where}", DIM)
    note("\nNext, with a real model: effectagent run 'your task' --model PROVIDER/NAME", DIM)
