import os
import random
import shutil
import subprocess

import pytest

from effectagent.coding.tools import search
from effectagent.coding.tools.search import glob, grep
from tests.system.harness import call, fill
from tests.timing import limits

TREE = ["a.py", ".hidden", "src/b.py", "src/c.md", "src/deep/d.py", "app/[id]/e.ts", "x.py/f"]


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        ("*.py", ".", "a.py src/b.py src/deep/d.py"),
        ("**/*.py", ".", "a.py src/b.py src/deep/d.py"),
        ("./*.py", ".", "a.py"),
        ("src/*", ".", "src/b.py src/c.md"),
        ("src/**.py", ".", "src/b.py src/deep/d.py"),
        ("src/deep/", ".", "src/deep/d.py"),
        ("*.{md,t{s,sx}}", ".", "app/[id]/e.ts src/c.md"),
        ("app/[id]/*", ".", "app/[id]/e.ts"),
        ("[bc].??", "src", "src/b.py src/c.md"),
        ("../*.py", "src", "a.py"),
        (".h*", ".", ".hidden"),
        ("*.py", "a.py", "a.py"),
        ("*.rs", ".", "No files match."),
    ],
)
def test_glob(tmp_path, pattern, path, expected):
    fill(tmp_path, dict.fromkeys(TREE, ""))
    assert call(glob, tmp_path, pattern=pattern, path=path).text.split() == expected.split()


def test_an_absolute_glob(tmp_path):
    fill(tmp_path, dict.fromkeys(TREE, ""))
    assert call(glob, tmp_path, pattern=f"{tmp_path}/src/*.py").text == "src/b.py"


def test_ignore_files_hold_below_and_above_the_path(tmp_path):
    names = ["build/a", "src/a.log", "src/keep.log", "src/gen/a", "src/a", ".git/config"]
    fill(tmp_path, dict.fromkeys(names, "hit"))
    rules = {".gitignore": "build/\r\n*.log\r\n!\r\n".encode("utf-16")}
    fill(tmp_path, {**rules, "src/.gitignore": "\ufeff/gen\n./a\n!keep.log\n[z-a]\nbad\\"})
    for path in (".", "src"):
        assert call(grep, tmp_path, pattern="hit", path=path).text == (
            "src/a:1:hit\nsrc/keep.log:1:hit"
        )
    assert call(glob, tmp_path / "src", pattern="*.log").text == "keep.log"
    assert call(grep, tmp_path, pattern="hit", path="build").text == "build/a:1:hit"


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("seed", range(40))
def test_glob_sees_what_git_sees(tmp_path, seed):
    rng = random.Random(seed)
    folders = ["", "a/", "b/", "a/a/", "a/b/", "b/a/", "a/b/a/"]
    fill(tmp_path, {folder + name: "" for folder in folders for name in ("x.o", "y.c")})
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    lines = ["*", "*.o", "y.c  ", "/x.o", "a", "a/", "/b", "b/*", "a/**", "**/b", "a/**/y.c", "*/"]
    lines += ["*/x.o", "?.c", "a/*/", "b/**/", "[^x].*", "\\x.o", "\\*", "y.c\\ ", "#a", "**", "/"]
    lines += ["[[:lower:]].o", "[![:digit:]x].*", "y.[[:upper:][:xdigit:]]"]
    for name in [".git/info/exclude", *(folder + ".gitignore" for folder in folders[:3])]:
        chosen = [rng.choice(["", "!"]) + line for line in rng.sample(lines, rng.randrange(4))]
        fill(tmp_path, {name: "\n".join(chosen)})
    command = ["git", "-c", "core.excludesFile=", "ls-files", "-o", "--exclude-standard"]
    expected = subprocess.check_output(command, cwd=tmp_path, text=True).strip()
    assert call(glob, tmp_path, pattern="*").text == (expected or "No files match.")


def test_grep_skips_what_is_not_text(tmp_path):
    fill(tmp_path, {"a.py": "x\nhit", "b.bin": b"hit\0\0\0\1", "c.md": "hit"})
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "self").symlink_to(".")
    (tmp_path / "broken").symlink_to("nothing")
    (tmp_path / "loop").symlink_to("loop")
    assert call(grep, tmp_path, pattern="hit").text == "a.py:2:hit\nc.md:1:hit"
    assert call(grep, tmp_path, pattern="(?i)HIT", glob="*.md").text == "c.md:1:hit"


@pytest.mark.parametrize(
    ("pattern", "lines"),
    [("^$", [2]), (r"a\sb", []), (r"\Ab", [3]), (r"b(?!\s)", [3]), (r"[[:alpha:]]{1}$", [1, 3])],
)
def test_grep_matches_line_by_line(tmp_path, pattern, lines):
    fill(tmp_path, {"f": "a\n\nb\n"})
    found = call(grep, tmp_path, pattern=pattern).text.split("\n")
    assert [int(line.split(":")[1]) for line in found if ":" in line] == lines


def test_grep_finds_a_line_that_straddles_two_pieces(tmp_path):
    fill(tmp_path, {"a": "123456789\n" * 104_857 + "a needle here\n", "b": "needle"})
    assert call(grep, tmp_path, pattern="needle").text == "a:104858:a needle here\nb:1:needle"


def test_grep_shows_the_match_in_a_long_line(tmp_path):
    fill(tmp_path, {"a": "x" * 9000 + "needle" + "y" * 9000})
    text = call(grep, tmp_path, pattern="needle").text
    assert text.startswith("a:1:[from column 8901] x")
    assert "xneedley" in text
    assert len(text) < 600


def test_grep_says_when_it_stops(tmp_path):
    fill(tmp_path, {"a": "hit\n" * 10_001})
    assert "Stopped after 10,000 matches" in call(grep, tmp_path, pattern="hit").text


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(", "Invalid regex"),
        ("(" * 5000, "Invalid regex"),
        ("a{4000000000}", "too large"),
        ("((a{999}){999}){999}", "too large"),
        ("(a|aa)+$", "too slow"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_regex_is_an_error_and_no_hang(tmp_path, monkeypatch, pattern, cause):
    monkeypatch.setattr(search, "_SECONDS", 0.2)
    fill(tmp_path, {"a": "a" * 200 + "!"})
    output = call(grep, tmp_path, pattern=pattern)
    assert output.is_error
    assert cause in output.text


def test_a_regex_that_is_a_little_slow_on_every_line_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_SECONDS", 0.3)
    fill(tmp_path, {"a": ("a" * 20 + "!\n") * 40_000})
    assert "too slow" in call(grep, tmp_path, pattern="(a|aa)+$").text


def test_a_regex_with_several_counts_is_fine(tmp_path):
    fill(tmp_path, {"a": "123e4567-e89b-12d3-a456-426614174000 2026-01-02"})
    uuid = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12} \d{4}-\d{2}-\d{2}"
    assert call(grep, tmp_path, pattern=uuid).text.startswith("a:1:")


def test_a_glob_cannot_take_for_ever(tmp_path):
    fill(tmp_path, {"a" * 200: "", ".gitignore": "*a" * 30 + "*b"})
    assert call(glob, tmp_path, pattern="*a" * 30 + "*b").text == "No files match."
    assert "simpler" in call(glob, tmp_path, pattern="{a,b}" * 40).text


def test_grep_can_ignore_case_and_show_context(tmp_path):
    fill(tmp_path, {"a": "1\n2\nHit\n4\nhit\n6\n7\n8\nHIT", "b": "x\n"})
    assert call(grep, tmp_path, pattern="hit", context=1).text == "a-4-4\na:5:hit\na-6-6"
    found = call(grep, tmp_path, pattern="hit", ignore_case=True, context=1).text
    assert found.split() == ["a-2-2", "a:3:Hit", "a-4-4", "a:5:hit", "a-6-6", "a-8-8", "a:9:HIT"]
    assert not call(grep, tmp_path, pattern="hit", context=100).is_error
    assert call(grep, tmp_path, pattern="hit", context=101).is_error


def test_context_may_lie_in_the_piece_before_or_after(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "CHUNK", 4)
    fill(tmp_path, {"a": "one\ntwo\nhit\nend\nfar\n"})
    assert call(grep, tmp_path, pattern="hit", context=1).text == "a-2-two\na:3:hit\na-4-end"


def test_one_time_limit_covers_all_files_and_keeps_what_was_found(tmp_path, monkeypatch):
    fill(tmp_path, {"a": "aa", **{f"f{n}": ("a" * 22 + "!\n") * 4 for n in range(400)}})
    for seconds in limits(0.25):
        monkeypatch.setattr(search, "_SECONDS", seconds)
        if "a:1:" in (output := call(grep, tmp_path, pattern="(a|aa)+$")).text:
            break
    assert output.is_error
    assert output.text.startswith(f"a:1:aa\n[Stopped: the search is too slow for {seconds:g} s")


def test_a_glob_has_the_same_time_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_SECONDS", 0)
    fill(tmp_path, {f"{n}/a": "" for n in range(50)})
    assert "Stopped after 0 s" in call(glob, tmp_path, pattern="*").text


@pytest.mark.parametrize("pattern", ["(?R)", "(a(?1)?)", "(?P<n>(?&n))", "(?x)(? 0)"])
def test_a_regex_may_not_call_itself(tmp_path, pattern):
    fill(tmp_path, {"a": "f(R)"})
    assert "call itself" in call(grep, tmp_path, pattern=pattern).text
    assert call(grep, tmp_path, pattern=r"\(?R").text == "a:1:f(R)"


def test_a_huge_glob_is_quick_or_refused(tmp_path):
    fill(tmp_path, {"a/b/c/d/e.py": ""})
    assert call(glob, tmp_path, pattern="**/" * 3000 + "*.py").text == "a/b/c/d/e.py"
    assert call(glob, tmp_path, pattern="**/*/" * 999 + "x/x").text == "No files match."
    assert "simpler" in call(glob, tmp_path, pattern="**/*/" * 1000 + "x").text
    assert "simpler" in call(glob, tmp_path, pattern="x" * 20_001).text
