"""What a checkpoint costs in a large tree, beside `git status` in the same tree.

python tests/benchmarks/checkpoints.py [FILES]
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anyio

from effectagent import open_runtime
from effectagent.coding.undo.store import GitCheckpoints
from effectagent.domain import SessionInfo

ROUNDS = 30


async def measure(work: Path, store: Path) -> None:
    take = GitCheckpoints(store).take(SessionInfo("s", "s"), str(work))

    def status() -> float:
        start = time.perf_counter()
        subprocess.run(["git", "status", "--porcelain"], cwd=work, capture_output=True, check=True)
        return time.perf_counter() - start

    async with open_runtime() as runtime:

        async def checkpoint(effect=take) -> float:
            start = time.perf_counter()
            (await runtime.run(effect)).unwrap()
            return time.perf_counter() - start

        first = await checkpoint()
        await anyio.sleep(2.5)  # Both look harder at files that have only just been written.
        pairs = [(status(), await checkpoint()) for _ in range(ROUNDS)]
        theirs, ours = (statistics.median(times) for times in zip(*pairs, strict=True))
        edits = []
        for n in range(ROUNDS):
            (work / "new").write_text(f"edit {n}")
            (work / "new").rename(work / "top.txt")  # As `edit` does, which changes the folder.
            edits.append(await checkpoint())
        again = await checkpoint(GitCheckpoints(store).take(SessionInfo("s", "s"), str(work)))
    print(f"git status              {theirs * 1000:7.1f} ms")
    print(f"nothing changed         {ours * 1000:7.1f} ms  {ours / theirs:.2f} times git status")
    print(f"one file changed        {statistics.median(edits) * 1000:7.1f} ms")
    print(f"the first of a process  {again * 1000:7.1f} ms")
    print(f"the first ever          {first * 1000:7.1f} ms")


def main(files: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder, "work").resolve()
        for n in range(files):  # Ten files to a folder, as in a typical repository.
            path = work / f"{n // 500}/{n // 10 % 50}/{n % 10}.txt"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"file {n}\n" * 50)
        settings = "-c user.name=bench -c user.email=bench@example.com -c gc.auto=0"
        for line in ("init -q", "add -A", f"{settings} commit -qm all"):
            subprocess.run(["git", *line.split()], cwd=work, check=True)
        anyio.run(measure, work, Path(folder, "store"))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20_000)
