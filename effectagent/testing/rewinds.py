"""A trial that ends with a rewind of its run and a redo, with checkpoints in memory."""

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import Factory, define
from returns.result import Failure, Result

from effectagent import Agent, Reader, run_pure
from effectagent.coding.undo.layer import checkpointing
from effectagent.coding.undo.snapshots import Change, Checkpoints, Node, Snapshot
from effectagent.domain import SessionInfo, StoreError, View
from effectagent.domain.log import Rewound
from effectagent.kernel import Do, Effect, attempt, effect, provided, service
from effectagent.services import Files, Store
from effectagent.testing.standins import MemoryFiles
from effectagent.testing.story import check
from effectagent.testing.trials import FAULTY_LIVES, Trial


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
    def share(self, *_: object) -> None:
        """The snapshots go with this object, so there is nothing to share or to free."""

    release = share


def with_round_trip(trial: Trial, work: Effect[Any, Any]) -> Result[Any, Any]:
    """Finish `work`, take its first session back to before the prompt, and forward again."""
    files = run_pure(provided(Files), trial.world).unwrap()
    files = files if isinstance(files, MemoryFiles) else MemoryFiles()
    trial.world = trial.world.provide(Checkpoints, MemoryCheckpoints(files)).add(checkpointing())

    def workspace() -> dict[str, bytes]:
        return {p: data for p, data in files.contents.items() if p.startswith(f"{files.root}/")}

    def after(moves: int, move: Effect[Any, Any]) -> View:
        """A crash may strike at any point of a move, so only the log says if it was made."""
        while True:
            stored = trial.world.provide(Store, trial.store)
            records = run_pure(trial.store.read(info.id)).unwrap()
            if sum(isinstance(record.entry, Rewound) for record in records) >= moves:
                return run_pure(Reader(info).skip(), stored).unwrap()
            if isinstance(moved := trial.live(move), Failure):
                injected = trial.life <= FAULTY_LIVES and isinstance(moved.failure(), StoreError)
                check(injected, f"A rewind or a redo failed: {moved.failure()}")

    start, outcome = workspace(), trial.finish(work)
    info = run_pure(trial.store.sessions()).unwrap()[0]
    # What a killed call changed may be the user's work, so that takes force.
    rewind = Agent().rewind(info.id, 1, force=True)
    end, finished, back = workspace(), after(0, rewind), after(1, rewind)
    check(not back.history and workspace() == start, "A rewind left something behind")
    again = after(2, Agent().redo(info.id))
    same = (again.history, again.status, workspace()) == (finished.history, finished.status, end)
    check(same, "A redo did not bring all back")
    check(back.spent == again.spent == finished.spent, "A rewind changed what was spent")
    trial.audit()
    return outcome
