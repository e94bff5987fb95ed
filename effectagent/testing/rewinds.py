"""The part of a trial that rewinds a finished run and redoes it, with checkpoints in memory."""

from collections.abc import Mapping, Sequence

from attrs import Factory, define

from effectagent.backends.runtimes.simulation import run_pure
from effectagent.coding.undo.layer import checkpointing
from effectagent.coding.undo.snapshots import Change, Checkpoints, Node, Snapshot
from effectagent.core.session.fold import fold
from effectagent.domain import Record, Rewind, RunError, SessionInfo, View
from effectagent.domain.log import Rewound
from effectagent.facade.agent import Agent
from effectagent.kernel import Do, Effect, Interpreter, Layer, attempt, effect, provide, service
from effectagent.kernel.fiber import HANDLERS
from effectagent.services import Files
from effectagent.testing.system import MemoryFiles


@define
class MemoryCheckpoints:
    """`Checkpoints` for `MemoryFiles`. It restores through `Files`, so a crash can fall between."""

    files: MemoryFiles
    _taken: list[Mapping[str, Node]] = Factory(list)

    @effect
    def take(self, owner: SessionInfo, workspace: str, also: Sequence[str] = ()) -> Snapshot:
        nodes = {}
        for whole, data in self.files.contents.items():
            if (path := whole.removeprefix(f"{workspace}/")) != whole:
                nodes[path] = f"file 644 {data.hex()}"
                while path := path.rpartition("/")[0]:
                    nodes[path] = "folder 755"
        self._taken.append(nodes)
        return Snapshot(workspace, str(self._taken.index(nodes)), len(self._taken))

    @effect
    def nodes(self, snapshot: Snapshot) -> Mapping[str, Node]:
        return self._taken[int(snapshot.id)]

    @effect
    def restore(self, workspace: str, changes: Mapping[str, Change]) -> Do[None]:
        for path, (_, after) in changes.items():
            if not after.startswith("file"):
                self.files.contents.pop(f"{workspace}/{path}", None)
        for path, (_, after) in changes.items():
            if after.startswith("file"):
                data = bytes.fromhex(after.rpartition(" ")[2])
                yield from attempt(service(Files).write(f"{workspace}/{path}", data))

    @effect
    def diff(self, workspace: str, changes: Mapping[str, Change]) -> str:
        return "".join(f"{path}\n" for path in changes)

    @effect
    def share(self, owner: SessionInfo, other: SessionInfo) -> None:
        """Nothing is ever freed, so there is nothing to share."""

    @effect
    def release(self, owner: SessionInfo) -> None:
        """The snapshots go with this object."""


class RoundTrip:
    """Back to before the prompt, and forward again. The log says how far it has come."""

    def __init__(self, world: Interpreter) -> None:
        files = run_pure(HANDLERS, world).unwrap().provider(Files)
        self._files = files if isinstance(files, MemoryFiles) else MemoryFiles()
        kept = provide(Checkpoints).value(MemoryCheckpoints(self._files))
        self.layer: Layer = Interpreter(kept, checkpointing())
        self._start = self._workspace()
        self._undone = False
        self._end: tuple[dict[str, bytes], View] | None = None

    def _workspace(self) -> dict[str, bytes]:
        inside = f"{self._files.root}/"
        return {p: data for p, data in self._files.contents.items() if p.startswith(inside)}

    def next(
        self, agent: Agent, session: str, records: Sequence[Record]
    ) -> Effect[Rewind, RunError] | str | None:
        """What to do now, or what is wrong, or None at the end."""
        view = fold(View(SessionInfo(session, session)), records)
        files, finished = self._end = self._end or (self._workspace(), view)
        moves = sum(isinstance(record.entry, Rewound) for record in records)
        if moves == 0:  # What a killed call changed may be the user's work, so that takes force.
            return agent.rewind(session, 1, force=True)
        if view.spent != finished.spent:
            return "A rewind changed what was spent"
        if moves == 1:
            # Checked once, since a redo that was cut short has changed some files again.
            self._undone |= not view.history and self._workspace() == self._start
            return agent.redo(session) if self._undone else "A rewind left something behind"
        same = (view.history, view.status) == (finished.history, finished.status)
        return None if same and self._workspace() == files else "A redo did not bring all back"
