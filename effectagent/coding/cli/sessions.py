"""`effectagent sessions`: what is stored. Also how a rewind is told, and events are printed."""

import json
import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import aclosing, closing
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import anyio.to_thread
from attrs import asdict, frozen
from typer import Argument

from effectagent import Agent, defaults, open_runtime, run_sync
from effectagent.backends import codec
from effectagent.backends.stores import FORMAT
from effectagent.backends.stores.sqlite import SqliteStore
from effectagent.coding.cli import output
from effectagent.coding.cli.display import Display, warnings_shown
from effectagent.coding.cli.options import DB, JSON, Options, database, flags, option, remembered
from effectagent.coding.cli.output import line, note, plain, plural, print_json, stop, value_of
from effectagent.coding.cli.setup import build
from effectagent.coding.undo import rewinding
from effectagent.domain import Event, Record, Rewind, RewindError, RunError, StoreError
from effectagent.kernel import Do, Effect, effect, service
from effectagent.layers import checkpoints, on_event
from effectagent.services import Rewinds, Sessions, Store

T = TypeVar("T")
Id = Annotated[str, Argument(help="The session.", metavar="ID")]
_FORCE = option("--force", "Overwrite files that have changed since.", False)
_store, _sessions = service(Store), service(Sessions)
_DAY = 86_400
_LISTED = ("id", "parent", "title", "workspace", "created", "updated", "owner")
_BATCH = 1000  # Events for one write.


@frozen(field_transformer=flags)
class Stored:
    """The options that every one of these commands has."""

    db: str | None = DB
    as_json: bool = JSON

    def do(self, work: Effect[T, RunError]) -> T:
        interpreter = defaults(db=database(self.db)).add(checkpoints(), warnings_shown)
        return value_of(run_sync(work, interpreter))

    def give(self, data: object, text: str, *remarks: str) -> None:
        """Print the data as JSON, or else the text, with the remarks on stderr."""
        text = json.dumps(data) if self.as_json else text
        print(text, end="\n" * (text[-1:] not in "\n"))
        for remark in filter(None, () if self.as_json else remarks):
            note(remark)


def list_(stored: Stored) -> None:
    """List the sessions, the latest first. `show` has their subagents."""
    where, agent = database(stored.db), Agent()
    done: Mapping[str, tuple[str, int]] = {}
    # Folding every log takes long, and SQLite can tell of most sessions that they are done.
    if "://" not in where and os.path.isfile(where):
        with closing(SqliteStore(where)) as store:
            done = value_of(run_sync(store.plainly_done()))

    @effect
    def rows() -> Do[list[dict[str, Any]], StoreError]:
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

    found = stored.do(rows())
    if stored.as_json or not found:
        return stored.give(found, "", "there are no sessions yet")
    projects = {each: line(os.path.basename(each), 24) for each in {r["workspace"] for r in found}}
    ids, names = max(len(row["id"]) for row in found), max(map(len, projects.values()))
    for row in found:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(row["updated"]))
        counts = f"{row['status']:6} {row['steps']:5} step{'s' if row['steps'] != 1 else ' '}"
        about = f"{projects[row['workspace']]:{names}}  {line(row['title'], 60)}"
        print(f"{plain(row['id']):{ids}}  {when}  {counts}  {about}")
    return None


def show(
    id: Id,
    stored: Stored,
    html: Path | None = option("--html FILE", "Write a self-contained page to this file."),
) -> None:
    """Draw a session's subagents, and its context size by step."""
    from effectagent.coding.cli.report import collect, page, to_data, words

    found = stored.do(collect(id))
    if html:
        if html.exists() and html.suffix.lower() not in (".html", ".htm") and html.stat().st_size:
            stop(f"{html} exists and is no web page: choose another file")
        try:
            with open(html, "w", encoding="utf-8", opener=partial(os.open, mode=0o600)) as file:
                if html.is_file():  # It may have been there, with another mode.
                    html.chmod(0o600)
                file.write(page.to_html(found))
        except OSError as error:
            stop(f"cannot write {html}: {error.strerror}")
        note(f"wrote {html}")
    if stored.as_json:
        print_json(to_data(found))
    elif not html:
        words.render(found)


def export(id: Id, stored: Stored) -> None:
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

    print_json(stored.do(logs()))


def fork(
    id: Id, stored: Stored, turn: int | None = option("--turn N", "Branch just before prompt N.")
) -> None:
    """Copy a session, and print the copy's id. The files stay as they are."""
    if turn:
        stored.do(service(Rewinds).plan(id, turn))  # So that a wrong turn makes no copy.
    copy = stored.do(_sessions.fork(id))
    if turn:
        stored.do(Agent().rewind(copy, turn, keep_files=True))
    stored.give({"session": copy}, copy)


def rewind(
    id: Id,
    stored: Stored,
    turn: int = option("--turn N", "Go back to just before prompt N. The first is 1.", ...),
    keep_files: bool = option("--keep-files", "Leave the files alone.", False),
    force: bool = _FORCE,
) -> None:
    """Take the conversation and the files back to an earlier turn."""
    done = stored.do(advised(Agent().rewind(id, turn, keep_files=keep_files, force=force)))
    stored.give(asdict(done), told(done))


def redo(id: Id, stored: Stored, force: bool = _FORCE) -> None:
    """Take back the latest rewind."""
    done = stored.do(advised(Agent().redo(id, force=force)))
    stored.give(asdict(done), told(done))


def restore(
    id: Id,
    stored: Stored,
    paths: Annotated[list[str] | None, Argument(metavar="[PATH]...", show_default=False)] = None,
    older: int = option("--older N", "Pass over N newer versions.", 0, min=0),
) -> None:
    """Bring back files that a rewind overwrote or removed. Paths start at the workspace."""
    done = stored.do(rewinding.restore(id, paths or (), older=older))
    stored.give({"session": id, "restored": done}, line(_restored(done), 2000))


def diff(
    id: Id, stored: Stored, turn: int | None = option("--turn N", "Only from prompt N on.")
) -> None:
    """Show what a session has changed in the files."""
    text, warnings = stored.do(rewinding.diff(id, turn))
    shown = "\r\n".join(map(plain, text.split("\r\n")))  # So that it still applies.
    remarks = [*map("warning: {}".format, warnings), "no file has changed" * (not text)]
    stored.give({"session": id, "diff": text, "warnings": warnings}, shown, *remarks)


def prune(
    stored: Stored,
    days: float = option("--older-than DAYS", "Idle this long.", 30, min=0),
    dry_run: bool = option("--dry-run", "Only say what would go.", False),
) -> None:
    """Delete finished sessions that have long been idle. Unfinished ones always stay."""
    gone = stored.do(_sessions.prune(days * _DAY, dry_run=dry_run))
    verb = "would delete" if dry_run else "deleted"
    remark = f"{verb} {len(gone)} finished sessions idle for over {days:g} days"
    stored.give({"deleted": gone, "dry_run": dry_run}, "\n".join(map(plain, gone)), remark)


def compact(
    id: Id,
    options: Options,
    focus: str = option("--focus TEXT", "What the summary should keep above all.", ""),
    as_json: bool = JSON,
) -> None:
    """Summarise a session's history now."""
    stored = Stored(options.db, as_json)
    before = stored.do(_sessions.view(id))
    setup = build(remembered(options, before, same_run=True))
    interpreter = setup.interpreter.add(on_event(Display()))
    after = value_of(setup.agent.compact(id, focus).run_sync(interpreter))
    done = after.compactions > before.compactions
    data = {"session": id, "compacted": done, "before": before.tokens, "after": after.tokens}
    stored.give(data, "", "there is nothing to compact" * (not done))


def events(
    id: Id,
    stored: Stored,
    after: str | None = option("--after CURSOR", "Start after the event with this cursor."),
    follow: bool = option("--follow", "Wait for more, until the run ends or pauses.", False),
) -> int:
    """Print the events of a session and its subagents, one JSON object a line."""

    async def main() -> bool:
        async with (
            open_runtime(defaults(db=database(stored.db))) as runtime,
            aclosing(runtime.events(id, after=after, follow=follow)) as found,
        ):
            batch: list[Event] = []
            async for event in found:
                batch.append(event)
                if follow or len(batch) == _BATCH:
                    await print_events(batch)
                    batch = []
            await print_events(batch)
        return True

    return 0 if anyio.run(output.interruptible, main) else output.INTERRUPTED


sessions = list_, show, export, fork, rewind, redo, restore, diff, prune, compact, events


async def print_events(batch: list[Event]) -> None:
    """In a thread, so that a full pipe holds up nothing else."""
    if text := "\n".join(map(codec.encode_event, batch)):
        await anyio.to_thread.run_sync(lambda: print(text, flush=True), abandon_on_cancel=True)


@effect
async def advised(move: Effect[Rewind, RunError]) -> Rewind:
    """The same move, but a conflict also says which flag gets past it."""
    try:
        return await move
    except RewindError as error:
        advice = ". --force overwrites them, and that can be undone too" * bool(error.conflicts)
        raise RewindError(f"{error}{advice}", error.conflicts) from None


def told(done: Rewind) -> str:
    """What a rewind or a redo did."""
    back = f"back before turn {done.turns + 1}: {line(done.prompt, 200)}" if done.prompt else ""
    rows = [back or f"the conversation has {plural(done.turns, 'turn')} now"]
    rows.append(_restored(done.restored))
    if done.restored:
        rows += [f"what they held is kept: effectagent sessions restore {done.session} [PATH...]"]
    if done.left_out:  # A `__pycache__` in every folder must not crowd out the file that matters.
        names = {path: path.rpartition("/")[2] for path in done.left_out}
        counts = Counter(names.values())
        paths = {f"**/{name}" if counts[name] > 2 else path: 0 for path, name in names.items()}
        rows.append(f"left out, as ignored or very large: {rewinding.listed(list(paths))}")
    return "\n".join(line(row, 2000) for row in [*rows, *map("warning: {}".format, done.warnings)])


def _restored(paths: Sequence[str]) -> str:
    return f"restored: {rewinding.listed(paths)}" if paths else "no file changed"
