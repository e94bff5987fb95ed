"""`effectagent sessions`: what is stored. Also the events of `run --events`."""

from __future__ import annotations

import os
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import anyio
import anyio.to_thread
import typer
from attrs import asdict
from returns.result import Failure
from typer import Argument, Option

from effectagent import Agent, run_sync
from effectagent.backends import codec
from effectagent.backends.codec import encode_event
from effectagent.backends.runtimes.live import Runtime
from effectagent.backends.runtimes.runtime import open_runtime
from effectagent.backends.stores import FORMAT
from effectagent.backends.stores.sqlite import open_sqlite
from effectagent.coding.cli import undo
from effectagent.coding.cli.display import Display, warnings_shown
from effectagent.coding.cli.options import (
    Db,
    Json,
    Options,
    database,
    remembered,
    with_options,
)
from effectagent.coding.cli.output import (
    FAILED,
    INTERRUPTED,
    USAGE,
    beside,
    interruptible,
    line,
    note,
    plain,
    print_json,
    stop,
    value_of,
)
from effectagent.coding.cli.setup import build
from effectagent.coding.undo import rewinding
from effectagent.domain import Event, InvalidCursor, Record, Rewind, RunError, StoreError
from effectagent.features.following import follower as following
from effectagent.kernel import Do, Effect, Interpreter, effect, from_result, service, succeed
from effectagent.layers import checkpoints, on_event
from effectagent.presets import defaults
from effectagent.services import Sessions, Store

T = TypeVar("T")
app = typer.Typer(help="List, show, export, fork, rewind, compact and prune stored sessions.")
Id = Annotated[str, Argument(help="The session.", metavar="ID")]
Force = Annotated[bool, Option("--force", help="Overwrite files that have changed since.")]
_store, _sessions = service(Store), service(Sessions)
_DAY = 86_400
_LISTED = ("id", "parent", "title", "workspace", "created", "updated", "owner")
Events = Annotated[
    bool, Option("--events", help="Print the events in place of the answer, as JSON lines.")
]
_POLL_SECONDS = 0.05
_BATCH = 1000  # Events for one write.


def _do(work: Effect[T, RunError], where: str | Interpreter | None) -> T:
    interpreter = where if isinstance(where, Interpreter) else defaults(db=database(where))
    return value_of(run_sync(work, interpreter))


def _with_files(db: str | None) -> Interpreter:
    return defaults(db=database(db)).add(checkpoints(), warnings_shown)


def _turn(help: str) -> Any:
    return Option(metavar="N", min=1, help=f"{help} The first is 1.", show_default=False)


@app.command("list")
def list_(db: Db = None, as_json: Json = False) -> None:
    """List the sessions, the latest first. `show` has their subagents."""
    where, agent = database(db), Agent()

    @effect
    def rows(done: Mapping[str, tuple[str, int]]) -> Do[list[dict[str, Any]], StoreError]:
        found = []
        for info in sorted((yield from _store.sessions()), key=lambda info: -info.updated):
            status, (model, steps) = "done", done.get(info.id, ("", -1))
            if steps < 0:
                view = yield from _sessions.view(info.id)
                waits = view.status != "done" and (yield from agent.questions(info.id))
                status = "paused" if waits else view.status
                model, steps = view.profile.model, view.replies
            row = {name: getattr(info, name) for name in _LISTED}
            found.append(row | {"status": status, "model": model, "steps": steps})
        return found

    found = _do(_plainly_done(where).bind(rows), where)
    if as_json:
        return print_json(found)
    projects = {each: line(os.path.basename(each), 24) for each in {r["workspace"] for r in found}}
    ids, names = (
        max(map(len, each), default=0) for each in ([r["id"] for r in found], projects.values())
    )
    for row in found:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(row["updated"]))
        counts = f"{row['status']:6} {row['steps']:5} step{'s' if row['steps'] != 1 else ' '}"
        about = f"{projects[row['workspace']]:{names}}  {line(row['title'], 60)}"
        print(f"{plain(row['id']):{ids}}  {when}  {counts}  {about}")
    return None if found else note("there are no sessions yet")


def _plainly_done(db: str) -> Effect[Mapping[str, tuple[str, int]], StoreError]:
    """Folding every log takes long, and SQLite can tell of most sessions that they are done."""
    if "://" in db or not os.path.isfile(db):
        return succeed({})
    with open_sqlite(db) as store:
        return from_result(run_sync(store.plainly_done()))


@app.command()
def show(
    id: Id,
    html: Annotated[Path | None, Option(help="Write a self-contained page to this file.")] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Draw a session's subagents, and its context size by step."""
    from effectagent.coding.cli import report

    found = _do(report.collect(id), db)
    if html:
        if html.exists() and html.suffix.lower() not in (".html", ".htm") and html.stat().st_size:
            stop(f"{html} exists and is no web page: choose another file")
        try:
            with open(html, "w", encoding="utf-8", opener=partial(os.open, mode=0o600)) as file:
                if html.is_file():  # It may have been there, with another mode.
                    html.chmod(0o600)
                file.write(report.to_html(found))
        except OSError as error:
            stop(f"cannot write {html}: {error.strerror}")
        note(f"wrote {html}")
    if as_json:
        print_json(report.to_data(found))
    elif not html:
        report.render(found)


@app.command()
def export(id: Id, db: Db = None, as_json: Json = False) -> None:
    """Print a session's whole log, and its subagents', as one JSON object."""

    @effect
    def logs() -> Do[dict[str, Any], StoreError]:
        tree = yield from _store.sessions((yield from _store.find(id)).root)
        nodes: dict[str | None, dict[str, Any]] = {}
        for info in tree:  # Parents come before their children.
            if info.id == id or info.parent in nodes:
                entries = codec.to_data((yield from _store.read(info.id)), list[Record])
                nodes[info.id] = asdict(info) | {"entries": entries, "children": []}
                nodes.get(info.parent, {"children": []})["children"].append(nodes[info.id])
        return {"format": FORMAT} | nodes[id]

    print_json(_do(logs(), db))


@app.command()
def fork(
    id: Id,
    turn: Annotated[int | None, _turn("Branch just before this prompt.")] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Copy a session, and print the copy's id. The files stay as they are."""
    copy = _do(_sessions.fork(id) if turn is None else undo.fork(id, turn), _with_files(db))
    print_json({"session": copy}) if as_json else print(copy)


@app.command()
def rewind(
    id: Id,
    turn: Annotated[int, _turn("Go back to just before this prompt.")],
    keep_files: Annotated[bool, Option("--keep-files", help="Leave the files alone.")] = False,
    force: Force = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Take the conversation and the files back to an earlier turn."""
    _move(Agent().rewind(id, turn, keep_files=keep_files, force=force), db, as_json)


@app.command()
def redo(id: Id, force: Force = False, db: Db = None, as_json: Json = False) -> None:
    """Take back the latest rewind."""
    _move(Agent().redo(id, force=force), db, as_json)


@app.command()
def restore(
    id: Id,
    paths: Annotated[list[str] | None, Argument(metavar="[PATH]...", show_default=False)] = None,
    older: Annotated[int, Option(metavar="N", min=0, help="Pass over N newer versions.")] = 0,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Bring back files that a rewind overwrote or removed. Paths start at the workspace."""
    done = _do(rewinding.restore(id, paths or (), older=older), _with_files(db))
    print_json({"session": id, "restored": done}) if as_json else print(undo.restored(done))


def _move(work: Effect[Rewind, RunError], db: str | None, as_json: bool) -> None:
    done = _do(undo.advised(work), _with_files(db))
    print_json(asdict(done)) if as_json else print("\n".join(undo.told(done)))


@app.command()
def diff(
    id: Id,
    turn: Annotated[int | None, _turn("Only what changed from this prompt on.")] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Show what a session has changed in the files."""
    text, warnings = _do(rewinding.diff(id, turn), _with_files(db))
    if as_json:
        return print_json({"session": id, "diff": text, "warnings": warnings})
    for warning in warnings:
        note(f"warning: {warning}")
    print("\r\n".join(map(plain, text.split("\r\n"))), end="")  # So that it still applies.
    return None if text else note("no file has changed")


@app.command()
def prune(
    older_than: Annotated[float, Option(metavar="DAYS", min=0, help="Idle this long.")] = 30,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would go.")] = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Delete finished sessions that have long been idle. Unfinished ones always stay."""
    gone = _do(_sessions.prune(older_than * _DAY, dry_run=dry_run), _with_files(db))
    if as_json:
        return print_json({"deleted": gone, "dry_run": dry_run})
    for session in gone:
        print(plain(session))
    verb = "would delete" if dry_run else "deleted"
    return note(f"{verb} {len(gone)} finished sessions idle for over {older_than:g} days")


@app.command()
@with_options
def compact(
    id: Id,
    options: Options,
    focus: Annotated[str, Option(help="What the summary should keep above all.")] = "",
    as_json: Json = False,
) -> None:
    """Summarise a session's history now."""
    before = _do(_sessions.view(id), options.db)
    setup = build(remembered(options, before, same_run=True))
    after = _do(setup.agent.compact(id, focus), setup.interpreter.add(on_event(Display())))
    compacted = after.compactions > before.compactions
    if as_json:
        sizes = {"before": before.tokens, "after": after.tokens}
        print_json({"session": id, "compacted": compacted, **sizes})
    elif not compacted:
        note("there is nothing to compact")


@app.command()
def events(
    id: Id,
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
