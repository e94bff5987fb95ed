import pytest

from effectagent.coding.tools.files import edit, read, write
from effectagent.coding.tools.search import glob, grep
from effectagent.core.run.permissions import matches
from effectagent.domain.permissions import allow, ask, deny
from tests.system.harness import call, fill, judge


@pytest.fixture
def work(tmp_path, monkeypatch):
    """A workspace inside a home folder, with links that lead everywhere."""
    monkeypatch.setenv("HOME", str(tmp_path))
    inside = ["src/a.py", "secrets/key", ".env", "src/.ENV.local", ".env.example"]
    outside = ["out/note", "out/.env", "work-other/a", "far/b"]
    fill(tmp_path, dict.fromkeys([*(f"work/{name}" for name in inside), *outside], "hit"))
    links = {"to-out": "../out", "to-note": "../out/note", "to-env": ".env", "to-src": "src"}
    links |= {"to-key": "secrets/key", "dangling": "../out/new", "secrets/back": "../src/a.py"}
    for name, target in {**links, "../out/to-far": "../far/b", "../door": "work"}.items():
        (tmp_path / "work" / name).symlink_to(target)
    return tmp_path / "work"


def found(work, *rules, **arguments):
    lines = call(grep, work, *rules, pattern="hit", **arguments).text.split("\n")
    names = [line.removesuffix(":1:hit") for line in lines if line.endswith(":hit")]
    listed = call(glob, work, *rules, pattern="*", **arguments).text.split("\n")
    assert names == [line for line in listed if not line.startswith(("[", "No files"))]
    return [name.removeprefix(f"{work.parent}/") for name in names]


@pytest.mark.parametrize(
    "path", ["src/a.py", "to-src/a.py", "../work/src/a.py", "~/door/src/new", ".env.example"]
)
def test_inside_reads_are_free_and_edits_ask(work, path):
    assert judge(read, work, path=path) == "allow"
    assert judge(write, work, path=path, content="") == "ask"
    assert judge(write, work, allow("edit"), path=path, content="") == "allow"
    assert judge(edit, work, allow("write"), path=path, old="a", new="b") == "ask"


@pytest.mark.parametrize(
    "path",
    [
        *("../out/note", "src/../../out/note", "missing/../to-note", "../work-other/a", "~/out"),
        *("to-note", "to-out/note", "to-out/../far/b", "dangling", "/"),
        *(".env", "src/.ENV.local", "to-env", "src/../.env", ".env/", "prod.env", ".envrc"),
    ],
)
def test_a_blanket_allow_lifts_no_guard(work, path):
    rules = allow("read"), allow("edit"), allow("grep"), allow("glob")
    assert judge(read, work, *rules, path=path) == "ask"
    assert judge(write, work, *rules, path=path, content="") == "ask"
    assert judge(grep, work, *rules, path=path, pattern="x") == "ask"
    assert judge(glob, work, *rules, path=path, pattern="x") == "ask"


@pytest.mark.parametrize("pattern", ["../*", "src/../../*", "/*", "~/out/*"])
def test_a_glob_that_leaves_the_workspace_asks(work, pattern):
    assert judge(glob, work, pattern=pattern) == "ask"
    assert judge(grep, work, pattern="x", glob=pattern) == "ask"


@pytest.mark.parametrize("pattern", ["*/../../out/*", "{..,x}/out/*", "to-out/*", "{/,x}*/note"])
def test_a_glob_cannot_leave_it_unseen(work, pattern):
    assert call(glob, work, pattern=pattern).text == "No files match."


def test_a_loop_of_symlinks_hides_no_way_out(work):
    (work / "loop").symlink_to("loop")
    path = "loop/../to-out/note"
    assert call(read, work, path=path).is_error or judge(read, work, path=path) == "ask"


def test_a_rule_that_names_the_guarded_thing_lifts_it(work):
    for rule in (f"edit:{work.parent}/out/*", "edit:~/out"):
        assert judge(write, work, allow(rule), path="../out/new", content="") == "allow"
        assert judge(write, work, allow(rule), path="../out/.env", content="") == "ask"
    assert judge(read, work, allow("read:.env"), path=".env") == "allow"
    assert judge(read, work, allow("outside"), path="to-note") == "allow"


@pytest.mark.parametrize(
    "pattern",
    ["secrets/*", "secrets", "secrets/", "./secrets/**", "**/secrets/*", "*/secrets/*", "Secrets"],
)
def test_a_denial_holds_however_either_side_is_spelled(work, pattern):
    rule = deny(f"read:{pattern}")
    for path in ("secrets/key", "to-key", f"{work}/secrets//key", "~/door/secrets/key"):
        assert judge(read, work, rule, path=path) == "deny"
    assert judge(read, work, rule, path="secrets/back") == "deny"
    assert judge(grep, work, rule, allow("grep"), path="secrets", pattern="x") == "deny"
    assert found(work, rule, allow("grep")) == [".env.example", "src/a.py"]


def test_a_denial_may_be_absolute(work):
    for pattern in (f"{work}/secrets/*", "~/work/secrets/*"):
        assert judge(read, work, deny(f"read:{pattern}"), path="secrets/key") == "deny"


def test_a_relative_pattern_never_matches_the_folders_above_the_workspace(work):
    assert judge(read, work, deny("read:*work*"), path="src/a.py") == "allow"
    assert judge(write, work, allow("edit:*/work/*"), path="src/a.py", content="") == "ask"


def test_a_pattern_covers_no_more_than_it_says(work):
    assert judge(write, work, allow("edit:*.md"), path="a.md/run.sh", content="") == "ask"
    assert judge(write, work, allow("edit:src/**/*.py"), path="src/a.py", content="") == "allow"
    assert judge(grep, work, deny("read:.*"), pattern="x") == "allow"


def test_an_allowed_name_does_not_allow_where_it_leads(work):
    assert judge(write, work, allow("edit:secrets/*"), path="secrets/back", content="") == "ask"


def test_a_workspace_behind_a_symlink_is_still_inside(work):
    door = work.parent / "door"
    rules = deny("read"), allow("read:src/*")
    assert judge(read, door, *rules, path=f"{door}/src/a.py") == "allow"
    assert found(door, *rules, path="src") == ["src/a.py"]


def test_a_search_leaves_out_whatever_would_ask(work):
    assert found(work) == [".env.example", "secrets/back", "secrets/key", "src/a.py", "to-key"]
    assert found(work, ask("read:secrets/*")) == [".env.example", "src/a.py"]
    assert "to-note" not in found(work, allow("outside"))
    assert ".env" in found(work, allow("read:.env"))
    assert "needs permission: 1." in call(grep, work, pattern="hit", path="src").text


def test_an_approved_search_covers_what_was_asked_and_no_more(work):
    assert found(work, path="../out") == ["out/note"]
    assert found(work, path=".env") == [".env"]
    assert found(work, ask("read"), path="src") == ["src/a.py"]
    assert found(work, ask("read:*note"), path="../out") == []


def test_rules_with_braces_and_with_two_dots(work):
    assert judge(read, work, deny("read:*.{py,key}"), path="src/a.py") == "deny"
    assert judge(write, work, allow("edit:{src,lib}"), path="src/a.py", content="") == "allow"
    assert judge(read, work, deny("read:a{1,2}"), path="a{1,2}") == "deny"
    rules = allow("outside"), deny("read:../out"), deny("read:../src")
    verdicts = [judge(read, work, *rules, path=p) for p in ("../out/note", "../far/b", "src/a.py")]
    assert verdicts == ["deny", "allow", "allow"]


@pytest.mark.parametrize(
    ("pattern", "text", "matched"),
    [
        ("[ -f x ]", "f", False),
        ("[ -f * ]", "[ -f x ]", True),
        ("pages/[id]/*", "pages/[id]/a.tsx", True),
        ("pages/[id]/*", "pages/i/a.tsx", False),
        ("[!a]", "b", False),
        ("a?c", "a\nc", True),
        ("a?c", "ac", False),
    ],
)
def test_only_a_star_and_a_question_mark_are_wildcards(pattern, text, matched):
    assert matches(pattern, text) == matched
