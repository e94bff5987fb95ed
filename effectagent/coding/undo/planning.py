"""Which files a rewind puts back, and which it may not touch.

Snapshots are taken around every call that may write. What differs across a call is the run's
doing, and what differs between calls is the user's. A path is restored only if the run changed it,
and it is a conflict if the user changed it afterwards.

While a background command runs, a change between calls may be its doing or the user's. Unless its
line redirects to that file, the change is in doubt. It counts as the user's, unless the rewind is
forced. So is a file that a call makes as something left out goes: it may be that thing, moved.
"""

from collections.abc import Container, Mapping, Sequence
from typing import Literal, TypeAlias

from attrs import Factory, define, evolve, frozen

from effectagent.coding.undo import snapshots
from effectagent.coding.undo.snapshots import LEFT_OUT, NOTHING, Change, Node, Snapshot, is_folder
from effectagent.domain import Record
from effectagent.domain.log import Prompted, Replied

Nodes: TypeAlias = Mapping[str, Node]
Author: TypeAlias = Literal["run", "user", "either", "doubt"]


@frozen
class Span:
    """A stretch of time in which the run could change files. With no `after`, it lasts till now."""

    before: Snapshot
    after: Snapshot | None = None
    author: Author = "run"
    planned: Mapping[str, Node] | None = None  # A rewind is known to have changed nothing else.
    claimed: Container[str] = ()  # These are surely the run's, whoever the `author` is.


def spans(records: Sequence[Record]) -> list[Span]:
    """One for each group of calls that overlapped, and one for each restoring of files.

    The gaps between them have one too, if a call was cut short or a background command ran.
    """
    entries = [record.entry for record in records]
    ended = {m.call for m in entries if isinstance(m, snapshots.Checkpointed) and m.done}
    found, group, running, named = list[Span](), list[Snapshot](), set[str](), set[str]()
    jobs: dict[str, tuple[str, ...]] = {}
    cut_short = False
    for mark in entries:
        if isinstance(mark, Prompted | Replied | snapshots.Restoring):
            cut_short = False  # No earlier call is still running.
        if isinstance(mark, Prompted | snapshots.Restoring):
            jobs = {call: files for call, files in jobs.items() if call in ended}
        if not isinstance(mark, snapshots.Checkpointed | snapshots.Restoring):
            continue
        if mark.snapshot.id:
            group.append(mark.snapshot)
            if found and found[-1].after is None:
                found[-1] = evolve(found[-1], after=mark.snapshot)
        if isinstance(mark, snapshots.Restoring):
            found.append(Span(mark.snapshot, None, "user" if mark.by_hand else "run", mark.planned))
        elif mark.done:
            jobs.pop(mark.call, None)
            running.discard(mark.call)
            cut_short |= mark.job is None and not mark.snapshot.id
        elif mark.job is not None:  # After a crash, the user may have had its files for days.
            jobs[mark.call] = mark.job if mark.call in ended else ()
        elif mark.call in ended:
            running.add(mark.call)
            named.update(mark.named)
        else:
            cut_short = True
        if not running:
            if group and isinstance(mark, snapshots.Checkpointed):
                group.sort(key=lambda snapshot: snapshot.order)
                if group[0].id != (last := group[-1]).id:
                    found.append(Span(group[0], last, claimed=named))
                if cut_short:  # What changed next may be the call's doing or the user's.
                    found.append(Span(last, author="either"))
                elif jobs:
                    found.append(Span(last, author="doubt", claimed=set().union(*jobs.values())))
            group, named = [], set()
    return found


def plan_key(path: str) -> str:
    """A file's name may be any bytes, and the log holds only text."""
    return ascii(path)[1:-1]


def _above(path: str) -> set[str]:
    return snapshots.with_folders([path.rpartition("/")[0]])


def node_at(nodes: Nodes, path: str) -> Node:
    if path in nodes:
        return nodes[path]
    return LEFT_OUT if LEFT_OUT in map(nodes.get, _above(path)) else NOTHING


@frozen
class Plan:
    changes: Mapping[str, Change] = Factory(dict)  # Those of the conflicts included.
    conflicts: Sequence[str] = ()
    left_out: Sequence[str] = ()
    doubtful: Sequence[str] = ()  # Only `force` takes these all the way back.
    unclaimed: Sequence[str] = ()  # They changed in a call, but the user may have saved them.


@define
class Trails:
    """The states that each touched path has passed through, and who brought it to each.

    A path that returns to an earlier state forgets the detour. So rewinds, which are changes like
    any other, cancel what they took back.
    """

    _steps: dict[str, list[tuple[Node, Author]]] = Factory(dict)
    _lost: set[str] = Factory(set)  # The run changed these, but they are left out on one side.
    _unclaimed: set[str] = Factory(set)

    @property
    def paths(self) -> list[str]:
        return sorted(path for path, steps in self._steps.items() if len(steps) > 1)

    def add(self, span: Span, before: Nodes, after: Nodes) -> None:
        changed = {path for path, _ in before.items() ^ after.items()}
        moved = span.planned is None and any(
            before.get(path) == LEFT_OUT and node_at(after, path) == NOTHING for path in changed
        )
        for path in changed:
            old, new = node_at(before, path), node_at(after, path)
            if span.planned is not None:
                wanted = span.planned.get(plan_key(path))
                halfway = wanted is not None and (not new or (is_folder(new) and is_folder(wanted)))
                if new != wanted and not halfway:
                    continue
            if LEFT_OUT in (old, new):
                self._lost |= {path} if LEFT_OUT in (before.get(path), after.get(path)) else set()
                continue
            self._step(path, old, "user")
            author = "doubt" if moved and old == NOTHING else span.author
            self._step(path, new, "run" if path in span.claimed else author)
            if span.planned is None and path not in span.claimed:
                self._unclaimed.add(path)

    def _step(self, path: str, node: Node, author: Author) -> None:
        steps = self._steps.setdefault(path, [])
        known = next((at for at, (state, _) in enumerate(steps) if state == node), None)
        steps[:] = [*steps, (node, author)] if known is None else steps[: known + 1]

    def _since_touched(self, path: str, force: bool = True) -> Sequence[tuple[Node, Author]]:
        """The state before the run's first change, and each one since."""
        steps, spared = self._steps[path], ("user",) if force else ("user", "doubt")
        first = next((at for at, (_, author) in enumerate(steps) if author not in spared), None)
        return () if first is None else steps[first - 1 :]

    def changes(self) -> dict[str, Change]:
        """All that the run did, taken together."""
        trails = ((path, self._since_touched(path)) for path in self.paths)
        return {path: (steps[0][0], steps[-1][0]) for path, steps in trails if steps}

    def plan(self, now: Nodes, force: bool, cautious: bool) -> Plan:
        """With `cautious`, the unclaimed files stay as they are."""
        wanted: dict[str, Node] = {}
        conflicts, doubtful, unclaimed = set(), [], []
        left_out = self._lost | {path for path, node in now.items() if node == LEFT_OUT}
        for path in self.paths:
            self._step(path, node := node_at(now, path), "user")
            steps = self._since_touched(path, force)
            if len(steps) < len(self._since_touched(path)):
                doubtful.append(path)
            if not steps:
                continue
            if path in self._unclaimed and snapshots.is_file(node) and node != steps[0][0]:
                unclaimed.append(path)
                if cautious:
                    continue
            if node != LEFT_OUT:
                wanted[path] = steps[0][0]
            elif path in self._lost:
                continue
            if any(author != "run" for _, author in steps[1:]):
                conflicts.add(path)
        changes, in_the_way = changes_to(wanted, now)
        conflicts, left_out = conflicts | in_the_way, left_out - {".git", *changes}
        return Plan(changes, *map(sorted, (conflicts, left_out, doubtful, unclaimed)))


def changes_to(wanted: dict[str, Node], now: Nodes) -> tuple[dict[str, Change], set[str]]:
    """All that must change for these paths to be as wanted, and what is in the way of that."""
    conflicts = set()
    # Each restored path gets its folders. A file that stands there is in the way.
    for folder in {up for path, node in wanted.items() if node for up in _above(path)}:
        present = now.get(folder, NOTHING)
        if not is_folder(node := wanted.get(folder, present)):
            conflicts |= {folder} if node else set()
            wanted[folder] = present if is_folder(present) else "folder 755"
    # A folder that holds more than the run put there stays, unless a file must take its place.
    going = {p for p, node in wanted.items() if is_folder(now.get(p, "")) and not is_folder(node)}
    staying: dict[str, list[str]] = {}
    for path in (path for path in now if going and wanted.get(path) != NOTHING):
        for folder in going & _above(path):
            staying.setdefault(folder, []).append(path)
    replaced = {folder for folder in staying if wanted[folder]}
    for folder, held in staying.items():
        if folder not in replaced or LEFT_OUT in map(now.get, held):
            del wanted[folder]
    for folder in replaced & wanted.keys():
        wanted |= {path: NOTHING for path in now if path.startswith(f"{folder}/")}
    changes = ((path, now.get(path, NOTHING), node) for path, node in sorted(wanted.items()))
    return {path: (old, new) for path, old, new in changes if old != new}, conflicts | replaced
