"""The built-in tools, at each limit and just past it."""

import pytest

from effectagent import allow, run_pure
from effectagent.coding.tools import files, search, walk
from effectagent.coding.tools.bash import bash
from effectagent.coding.tools.files import edit, read
from effectagent.coding.tools.search import glob, grep
from effectagent.services.system import Exit
from effectagent.testing import ScriptedModel, ScriptedShell, doubles
from tests.system.harness import call, calling, fill, judge


def test_an_image_has_a_largest_size(tmp_path):
    image = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR".ljust(3_750_000, b"\0")
    fill(tmp_path, {"a.png": image, "b.png": image + b"\0"})
    assert call(read, tmp_path, path="a.png").images
    assert call(read, tmp_path, path="b.png").is_error


def test_a_file_to_edit_has_a_largest_size(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MAX_EDIT", 3)
    fill(tmp_path, {"a": "rye", "b": "rye!"})
    assert not call(edit, tmp_path, path="a", old="rye", new="oat").is_error
    assert call(edit, tmp_path, path="b", old="rye", new="oat").is_error
    assert [(tmp_path / name).read_text() for name in "ab"] == ["oat", "rye!"]


@pytest.mark.parametrize("tool", [glob, grep])
@pytest.mark.parametrize("limit", ["MAX_FILES", "_MAX_RESULTS"])
def test_a_search_stops_at_its_counts_and_says_so(tmp_path, monkeypatch, tool, limit):
    monkeypatch.setattr(search, limit, 3)
    monkeypatch.setattr(walk, "MAX_FILES", search.MAX_FILES)
    assert (
        "Narrow"
        not in call(tool, fill(tmp_path, {f"x{n}": "x" for n in range(3)}), pattern="x*").text
    )
    assert "Narrow" in call(tool, fill(tmp_path, {"x3": "x"}), pattern="x*").text


def test_a_matching_line_is_cut_only_when_it_is_long(tmp_path):
    fill(tmp_path, {"a": "x" * 500, "b": "x" * 501})
    assert call(grep, tmp_path, pattern="x").text == f"a:1:{'x' * 500}\nb:1:{'x' * 500} [...]"


@pytest.mark.parametrize(
    ("tool", "arguments", "most"),
    [
        (grep, lambda n: {"pattern": "x", "context": n}, 100),
        (grep, lambda n: {"pattern": f"x{{{n - len('x{999999}')}}}"}, 1_000_000),
        (glob, lambda n: {"pattern": "x" * n}, 20_000),
        (glob, lambda n: {"pattern": f"{{{','.join(map(str, range(n - 1)))}}}"}, 1000),
    ],
    ids=["context", "repeats", "length", "braces"],
)
def test_a_search_refuses_arguments_just_past_their_limits(tmp_path, tool, arguments, most):
    refused = [call(tool, tmp_path, **arguments(n)).is_error for n in (most, most + 1)]
    assert refused == [False, True]


def test_a_command_has_a_longest_length(tmp_path):
    command = "echo hi #".ljust(130_000, "x")
    assert judge(bash, tmp_path, command=command) == "ask"
    assert call(bash, tmp_path, command=command).text == "hi\n"
    with pytest.raises(Exception) as refused:
        judge(bash, tmp_path, command=f"{command}x")
    assert "over 130,000 bytes" in str(refused.value.__cause__)


def test_a_command_has_a_longest_time():
    world = doubles(ScriptedModel(), shell=ScriptedShell({"make": Exit("", None)}))
    output = run_pure(calling(bash, command="make", timeout=3601), world).unwrap()
    assert "timed out after 3600 s" in output.text


def test_a_commands_output_is_whole_up_to_both_its_ends(tmp_path):
    assert "dropped" not in call(bash, tmp_path, command="yes | head -c 1000000").text
    assert (
        "1 bytes of output were dropped"
        in call(bash, tmp_path, command="yes | head -c 1000001").text
    )


@pytest.mark.parametrize(
    ("nested", "most"),
    [(lambda n: "echo $(" * n + "echo" + ")" * n, 19), (lambda n: "env " * n + "echo", 12)],
)
def test_a_command_that_is_nested_too_deep_is_not_judged(tmp_path, nested, most):
    rules = allow("bash:echo*"), allow("bash:env *")
    verdicts = [judge(bash, tmp_path, *rules, command=nested(n)) for n in (most, most + 1)]
    assert verdicts == ["allow", "ask"]
