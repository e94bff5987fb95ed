"""Rewinding with the real git, on real folders."""

import fcntl
import os
import subprocess

import pytest

from effectagent import Agent, allow, run_pure
from effectagent.coding.undo import rewinding, scanning, store
from effectagent.domain import Warned
from effectagent.kernel import Interpreter, effect, provide, race, service, sleep
from effectagent.layers import checkpoints
from effectagent.services import Model, Sessions, Store
from effectagent.testing import ScriptedModel, call
from tests.system.harness import fill
from tests.unattended.desk import Desk, tree


@pytest.fixture
def desk(tmp_path):
    desk = Desk(tmp_path)
    fill(desk.work, {"a.txt": "one\n", "src/b.txt": "two\n"})
    return desk


def git(folder, *words):
    who = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
    return subprocess.run(["git", *who, *words], cwd=folder, check=True, capture_output=True).stdout


def test_every_kind_of_change_is_undone_and_redone(desk):
    fill(desk.work, {".gitattributes": "* text=auto eol=lf ident", "dos": b"$Id$\r\n", "x/y": ""})
    start = tree(desk.work)
    desk.turn(
        call("edit", path="a.txt", old="one", new="uno"),
        "rm -r src dos x; touch src; chmod 600 a.txt; ln -s /etc x; mkdir -p empty/er",
        r"printf z > $'\xff\n:(odd)'; printf z > ':!*'",
    )
    end = tree(desk.work)
    done = desk.rewind(1).unwrap()
    assert tree(desk.work) == start and {"a.txt", "src/b.txt", "empty/er"} < set(done.restored)
    assert (done.turns, done.prompt, done.warnings) == (0, "Turn 1.", ())
    assert desk.redo().unwrap().turns == 1 and tree(desk.work) == end


def test_a_subagents_changes_and_a_python_tools_are_undone(desk):
    def scribble() -> None:
        """Write a file."""
        (desk.work / "scribbled").touch()

    start = tree(desk.work)
    desk.agent = Agent(tools=["*", scribble], permissions=[allow("bash")])
    task = call("task", description="d", agent="general-purpose", prompt="Go.")
    child = {"general-purpose": [call("bash", command="rm a.txt"), "Done."]}
    desk.turn(task, call("scribble"), agents=child)
    assert desk.rewind().unwrap().restored == ("a.txt", "scribbled") and tree(desk.work) == start


def test_the_users_own_repository_is_never_touched_and_its_rules_count(desk, monkeypatch):
    fill(desk.work, {".gitignore": "*.log\n", "kept.log": "1", "inner/c": "1"})
    git(desk.work, "init", "-q")
    git(desk.work / "inner", "init", "-q")
    git(desk.work, "add", "-f", "a.txt", "kept.log")
    fill(desk.work, {".git/info/exclude": "private\n"})
    monkeypatch.setenv("GIT_INDEX_FILE", str(desk.work / ".git/index"))  # As inside a git hook.
    start = tree(desk.work)
    desk.turn("echo 2 | tee a.txt kept.log inner/c new.log private")
    done = desk.rewind().unwrap()
    assert done.left_out == ("inner/.git", "new.log", "private")
    assert {p: n for p, n in tree(desk.work).items() if p not in done.left_out[1:]} == start


def test_a_workspace_below_a_repositorys_root_follows_its_ignore_rules(tmp_path):
    git(tmp_path, "init", "-q")
    fill(tmp_path, {".gitignore": "/work/out\n"})
    desk = Desk(tmp_path)
    desk.turn("touch out in")
    done = desk.rewind().unwrap()
    assert (done.restored, done.left_out) == (("in",), ("out",))


def test_what_the_run_did_not_touch_is_left_alone(desk):
    desk.turn("echo 2 > a.txt; mkdir new; touch new/ours")
    fill(desk.work, {"src/b.txt": "mine", "new/mine": "mine"})
    desk.turn("echo 3 > a.txt")
    fill(desk.work, {"later": "mine"})
    assert desk.rewind(1).unwrap().restored == ("a.txt", "new/ours")
    assert [(desk.work / n).read_text() for n in ("src/b.txt", "new/mine", "later")] == ["mine"] * 3


@pytest.mark.parametrize("between_turns", [False, True])
def test_a_file_that_the_user_changed_since_stops_it_unless_forced(desk, between_turns):
    start = tree(desk.work)
    desk.turn("echo 2 | tee a.txt src/b.txt")
    fill(desk.work, {"a.txt": "mine\n"})
    desk.turn("echo 3 >> a.txt" if between_turns else "true")
    mine, length = tree(desk.work), desk.view().length
    error = desk.rewind(1).failure()
    assert error.conflicts == ("a.txt",) and "a.txt" in str(error)
    assert tree(desk.work) == mine and desk.view().length == length
    assert desk.rewind(1, force=True).unwrap() and tree(desk.work) == start
    assert desk.redo().unwrap() and tree(desk.work) == mine


def test_nothing_is_written_through_a_symlink_that_took_a_folders_place(desk, tmp_path):
    desk.turn("echo 2 > src/b.txt")
    (desk.work / "src").rename(tmp_path / "elsewhere")
    (desk.work / "src").symlink_to(tmp_path / "elsewhere")
    assert desk.rewind().failure().conflicts == ("src", "src/b.txt")
    desk.rewind(force=True).unwrap()
    assert (tmp_path / "elsewhere/b.txt").read_text() == "2\n"
    assert (desk.work / "src/b.txt").read_text() == "two\n"


def test_a_restored_file_keeps_its_hard_links(desk, tmp_path):
    (other := tmp_path / "other").hardlink_to(desk.work / "a.txt")
    start = tree(desk.work)
    desk.turn(call("edit", path="a.txt", old="one", new="longer"), "chmod 400 a.txt")
    assert desk.rewind().unwrap() and tree(desk.work) == start and other.read_text() == "one\n"
    assert desk.redo().unwrap() and other.read_text() == "longer\n"
    assert other.samefile(desk.work / "a.txt")


def test_nothing_is_written_through_a_hard_link_that_took_a_files_place(desk, tmp_path):
    fill(tmp_path, {"cached": "theirs"})
    (tmp_path / "other").hardlink_to(desk.work / "a.txt")
    start = tree(desk.work)
    desk.turn("ln -f ../cached a.txt; ln -f ../cached src/b.txt")
    assert desk.rewind().unwrap() and tree(desk.work) == start
    assert (tmp_path / "cached").read_text() == "theirs" and desk.redo().unwrap()


def test_what_a_cautious_rewind_kept_goes_after_a_redo_and_force(desk):
    start = tree(desk.work)
    desk.turn("echo 2 | tee a.txt; rm src/b.txt")
    done = desk.run(rewinding.cautiously(desk.agent.rewind("s"))).unwrap()
    assert done.restored == ("src/b.txt",) and (desk.work / "a.txt").read_text() == "2\n"
    assert desk.redo().unwrap() and desk.rewind(force=True).unwrap() and tree(desk.work) == start


def test_a_change_of_the_ignore_rules_never_costs_a_file(desk):
    fill(desk.work, {".gitignore": "data\n", "data/precious": "1"})
    start = tree(desk.work)
    desk.turn("echo a.txt > .gitignore; echo 2 > a.txt", "touch c")
    desk.rewind().unwrap()
    assert tree(desk.work) == start


@pytest.mark.parametrize(("source", "kept"), [("data", "moved/only"), ("my.local", "moved")])
def test_an_ignored_file_that_the_run_moved_is_kept(desk, source, kept):
    fill(desk.work, {".gitignore": "data/\n*.local\n", "data/only": "1", "my.local": "1"})
    desk.turn(f"mv {source} moved; echo 2 > a.txt", "touch later")
    done = desk.rewind().unwrap()
    assert done.restored == ("a.txt", "later") and kept in done.warnings[0]
    assert (desk.work / kept).read_text() == "1"
    desk.redo().unwrap()
    desk.rewind(force=True).unwrap()
    assert not (desk.work / "moved").exists()


def test_what_a_rewind_overwrote_or_removed_comes_back_after_later_prompts(desk, tmp_path):
    fill(tmp_path, {"only": "the only copy"})
    desk.turn("mkdir in; mv ../only in; echo saved > a.txt")
    desk.turn("echo later >> a.txt")
    end = tree(desk.work)
    assert desk.rewind().unwrap() and desk.rewind().unwrap()
    desk.turn("echo new > a.txt")
    assert desk.run(rewinding.restore("s", ["in/"])).unwrap() == ("in", "in/only")
    assert desk.run(rewinding.restore("s")).unwrap() == ("a.txt",) and tree(desk.work) == end
    assert desk.run(rewinding.restore("s")).unwrap() == ()
    assert desk.rewind().failure().conflicts == ("a.txt",)
    desk.run(rewinding.restore("s", [str(desk.work / "a.txt")], older=1)).unwrap()
    assert (desk.work / "a.txt").read_text() == "new\n"
    assert "no rewind has" in str(desk.run(rewinding.restore("s", ["src"])).failure())


def test_only_what_no_file_tool_wrote_is_of_unknown_author(desk):
    desk.turn(call("write", path="a.txt", content="2"), "rm src/b.txt; touch c; echo > d")
    length = desk.view().length
    assert desk.run(rewinding.unclaimed("s")).unwrap() == ("c",) and desk.view().length == length


def test_an_ignored_file_that_a_file_tool_changed_is_restored(desk):
    fill(desk.work, {".gitignore": "out/\n*.local", "out/x/a": "1", "out/b": "1", "my.local": "1"})
    start = tree(desk.work)
    edits = (call("edit", path=path, old="1", new="2") for path in ("out/x/a", "my.local"))
    desk.turn(*edits, call("write", path="out/new/c", content="2"))
    end, desk.layer = tree(desk.work), checkpoints(desk.kept)
    assert desk.rewind().unwrap().left_out == ("out/b",) and tree(desk.work) == start
    desk.layer = checkpoints(desk.kept)
    assert desk.redo().unwrap() and tree(desk.work) == end


def test_very_large_files_are_left_out_and_named(desk, monkeypatch):
    monkeypatch.setattr(scanning, "MAX_FILE_BYTES", 10)
    fill(desk.work, {"shrinks": "x" * 11, "fits": "x" * 10})
    desk.turn("echo > shrinks; rm fits; seq 10 | tee a.txt made")
    done = desk.rewind().unwrap()
    assert (done.restored, done.left_out) == (("fits",), ("a.txt", "made", "shrinks"))
    assert {"a.txt", "made", "shrinks"} < set(os.listdir(desk.work))


def test_the_stores_are_left_out_even_inside_the_workspace(tmp_path):
    desk = Desk(tmp_path, db=tmp_path / "work/s.db", kept=tmp_path / "work/kept")
    desk.turn("touch new")
    assert desk.rewind().unwrap().restored == ("new",)


def test_keep_files_rewinds_the_conversation_alone(desk):
    desk.turn("rm a.txt")
    assert desk.rewind(keep_files=True).unwrap().restored == () and not desk.view().history
    assert desk.redo().unwrap().turns == 1 and not (desk.work / "a.txt").exists()


class Killed(BaseException):
    pass


@pytest.mark.parametrize("finish", [True, False])
def test_a_rewind_that_was_killed_half_way_can_be_finished_or_undone(desk, monkeypatch, finish):
    start = tree(desk.work)
    desk.turn("echo 2 | tee a.txt new; rm -r src; touch src")
    end, make = tree(desk.work), store._make

    def dying(whole, *rest):
        if whole.endswith("b.txt"):
            fill(desk.work, {f"src/{scanning.DRAFT}": "half"})
            raise Killed
        make(whole, *rest)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(store, "_make", dying)
        desk.rewind(1)
    assert tree(desk.work) not in (start, end)
    mine = {"mine": tree(fill(desk.work, {"mine": "mine"}))["mine"]}
    assert (desk.rewind(1) if finish else desk.redo()).unwrap().turns == (0 if finish else 1)
    assert tree(desk.work) == (start if finish else end) | mine


def test_read_only_steps_take_no_checkpoint(desk):
    desk.turn(call("read", path="a.txt"), call("grep", pattern="one"), call("glob", pattern="*"))
    assert not desk.kept.exists() and desk.rewind().unwrap().warnings == ()


@pytest.mark.parametrize("cause", ["git", "MAX_PATHS", "MAX_BYTES"])
def test_a_checkpoint_that_cannot_be_taken_warns_once_and_the_run_goes_on(desk, monkeypatch, cause):
    if cause == "git":
        monkeypatch.setattr("effectagent.coding.git.PROGRAM", None)
    else:
        monkeypatch.setattr(scanning, cause, {"MAX_PATHS": 3, "MAX_BYTES": 7}[cause])
    desk.turn("touch c", "touch d")
    [warning] = [event.message for event in desk.events if isinstance(event, Warned)]
    assert ("need git" if cause == "git" else "has over") in warning and (desk.work / "d").exists()
    assert "could not be taken" in desk.rewind().unwrap().warnings[0]


def test_a_git_that_hangs_is_given_up(desk, monkeypatch):
    os.mkfifo(desk.work / ".gitignore")
    monkeypatch.setattr("effectagent.coding.git.MAX_SECONDS", 0.3)
    desk.turn("touch c")
    assert "is stuck" in next(e.message for e in desk.events if isinstance(e, Warned))


def test_a_lock_that_is_never_let_go_is_given_up(desk, monkeypatch):
    desk.turn("touch c")
    monkeypatch.setattr("effectagent.coding.git.MAX_SECONDS", 0.05)
    with next(desk.kept.glob("*.lock")).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        desk.turn("touch d")
    assert "another process" in next(e.message for e in desk.events if isinstance(e, Warned))
    assert (desk.work / "d").exists()


def test_a_call_that_is_cancelled_is_undone_without_force(desk):
    @effect
    def interrupt():
        while (desk.work / "a.txt").exists():
            yield from sleep(0.01)

    model = provide(Model).value(ScriptedModel(call("bash", command="rm a.txt; sleep 100")))
    desk.run(race(desk.agent.ask("Go.", session="s"), interrupt()), model).unwrap()
    assert desk.rewind().unwrap().restored == ("a.txt",)


def test_it_says_when_files_are_not_covered(desk):
    desk.turn("touch c")
    assert "checkpoints()" in str(run_pure(desk.agent.rewind("s"), desk.world).failure())
    desk.layer = Interpreter()
    desk.turn("touch d")
    assert "no checkpoint was taken" in desk.rewind().unwrap().warnings[0]


def test_the_diff_shows_what_the_run_changed_from_a_turn_on(desk):
    desk.turn("echo uno > a.txt")
    fill(desk.work, {"mine": "mine"})
    desk.turn("rm src/b.txt")
    whole, last = (desk.run(rewinding.diff("s", turn)).unwrap()[0] for turn in (None, 2))
    assert "--- a/a.txt\n+++ b/a.txt\n@@ -1 +1 @@\n-one\n+uno\n" in whole and "mine" not in whole
    assert "-two" in last and "a.txt" not in last and whole.endswith(last)


def test_pruning_frees_checkpoints_but_not_those_of_a_fork(desk):
    def objects():
        return len(list(desk.kept.glob("*/objects/??/*")))

    desk.turn("echo 2 > a.txt")
    copy = desk.run(service(Sessions).fork("s")).unwrap()
    desk.turn("echo 3 > c", "rm c")
    before = objects()
    desk.run(service(Store).delete("s")).unwrap()
    assert 0 < objects() < before
    assert desk.run(desk.agent.rewind(copy)).unwrap().restored == ("a.txt",)
    desk.run(desk.agent.redo(copy)).unwrap()
    assert desk.run(service(Sessions).prune(-1e9)).unwrap() == [copy] and not objects()


def test_a_session_that_was_rewound_to_its_start_is_pruned_with_its_checkpoints(desk):
    desk.turn("echo 2 > a.txt")
    desk.rewind(1).unwrap()
    assert desk.run(service(Sessions).prune(-1e9)).unwrap() == ["s"]
    assert not list(desk.kept.glob("*/objects"))


def test_two_processes_may_share_a_workspace(desk):
    one, other = desk.layer, checkpoints(desk.kept)
    start = tree(desk.work)
    for desk.layer, line in ((one, "touch c"), (other, "rm c a.txt"), (one, "touch d")):
        desk.turn(line)
    assert desk.rewind(1).unwrap().restored == ("a.txt", "d") and tree(desk.work) == start
