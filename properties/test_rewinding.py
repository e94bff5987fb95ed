"""Any sequence of changes to files, rewound, gives the same tree byte for byte."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from effectagent import Agent
from effectagent.testing import call
from tests.unattended.desk import Desk, tree

names = st.sampled_from(["a", "b", "A", "-x y\n", "\udcff", ".gitattributes"])
paths = st.lists(names, min_size=1, max_size=2).map("/".join)
contents = st.sampled_from([b"", b"1\r\n", b"2\r\n", b"\0\xff", b"* text eol=lf ident\n$Id$"])
changes = st.lists(
    st.tuples(st.just("write"), paths, contents)
    | st.tuples(st.just("disguise"), paths, contents)
    | st.tuples(st.just("chmod"), paths, st.sampled_from([0o700, 0o755, 0o600, 0o444, 0o2775]))
    | st.tuples(st.sampled_from(["link", "move"]), paths, paths)
    | st.tuples(st.sampled_from(["remove", "folder"]), paths, st.none()),
    min_size=1,
    max_size=6,
)


def make(work, changes):
    for kind, name, detail in changes:
        path = work / name
        with suppress(OSError):  # Some changes make no sense for the tree as it is.
            path.parent.mkdir(exist_ok=True)
            if path.parent.is_symlink():
                continue
            if kind in ("remove", "link", "folder") or path.is_symlink():
                shutil.rmtree(path, ignore_errors=True)
                path.unlink(missing_ok=True)
            if kind in ("write", "disguise"):
                path.write_bytes(detail)
            if kind == "disguise":  # Neither the size nor the time need show the change.
                os.utime(path, (1e9, 1e9))
            elif kind == "chmod":
                path.chmod(detail | (0o700 if path.is_dir() else 0))
            elif kind == "link":
                path.symlink_to(detail)
            elif kind == "move":
                path.rename(work / detail)
            elif kind == "folder":
                path.mkdir()


@settings(max_examples=settings().max_examples // 10)
@given(changes, st.lists(changes, min_size=1, max_size=3), st.data())
def test_any_changes_are_rewound_and_redone_byte_for_byte(start, turns, data):
    def change(turn: int) -> None:
        """Change the files."""
        make(desk.work, turns[turn])

    with tempfile.TemporaryDirectory() as folder:
        desk = Desk(Path(folder).resolve())
        desk.agent = Agent(tools=[change])
        make(desk.work, start)
        trees = [tree(desk.work)]
        for turn in range(len(turns)):
            desk.turn(call("change", turn=turn))
            trees.append(tree(desk.work))
        targets = sorted(data.draw(st.sets(st.integers(1, len(turns)), min_size=1)), reverse=True)
        for turn in targets:
            desk.rewind(turn).unwrap()
            assert tree(desk.work) == trees[turn - 1]
        for turn in reversed([len(trees), *targets[:-1]]):
            desk.redo().unwrap()
            assert tree(desk.work) == trees[turn - 1]
