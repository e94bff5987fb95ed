import io
import json
import subprocess
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import pytest

from effectagent.coding.cli.app import invoke
from tests.project.support import put

SAMPLES = Path(__file__).parent / "agent_samples"
EXPECTED = json.loads((SAMPLES / "expected.json").read_bytes())


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), warnings.catch_warnings():
        code = invoke(["agents", *map(str, arguments)])
    return SimpleNamespace(exit_code=code, stdout=out.getvalue(), stderr=err.getvalue())


def listed(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


@pytest.mark.parametrize("name", EXPECTED)
def test_the_samples(name):
    expected = dict(EXPECTED[name])
    (found,) = listed(SAMPLES / name)
    about = expected.pop("warns_about", None)
    assert [about in w.removeprefix(found["path"]) for w in found["warnings"]] == [True] * bool(
        about
    )
    assert run(SAMPLES / name, "--strict").exit_code == bool(about)
    for tool in expected.pop("has_not", ()):
        assert tool not in found["tools"]
    if isinstance(expected.get("compaction"), dict):
        assert len(found["compaction"]) == 15
        assert expected.pop("compaction").items() <= found["compaction"].items()
    assert expected.items() <= found.items()


def test_a_project_lists_the_agents_in_use_with_every_warning(repo, user):
    put(repo / "subagents" / "baker.md", "---\nmodel: sonnet\ntools: Read, WebFetch, db/get\n---")
    put(repo / "subagents" / "general.md", "Mine.")
    put(repo / "subagents" / "torn.md", "---\nname: x")
    put(user / "agents" / "baker.md", "User.")
    found = {agent["name"]: agent for agent in listed("--dir", repo)}
    assert list(found) == ["general-purpose", "baker", "explore", "torn"]
    general, baker, explore, torn = found.values()
    assert (general["path"], general["tools"], general["compaction"]) == (None, None, "inherit")
    assert (baker["model"], baker["tools"]) == ("sonnet", ["read", "mcp__db__get"])
    assert "built in" in general["warnings"][0]
    assert "clashes" in baker["warnings"][0]
    assert explore["warnings"] == []
    assert (torn["loaded"], torn["tools"], len(torn["warnings"])) == (False, [], 1)


def test_paths_list_only_what_is_there_and_all_of_it(tmp_path):
    paths = [put(tmp_path / folder / "baker.md", "Bake.") for folder in "ab"]
    first, second = listed(*paths)
    assert [first["path"], second["path"]] == list(map(str, paths))
    assert (len(first["warnings"]), len(second["warnings"])) == (0, 1)
    (tmp_path / "empty").mkdir()
    assert listed(tmp_path / "empty") == []


def test_the_table_shows_compaction_its_source_and_the_warnings():
    result = run(SAMPLES)
    rows = {row.split()[0]: row.split()[1:4] for row in result.stdout.splitlines()}
    assert rows["absent"][:2] == ["defaults", "inherited"]
    assert rows["defaults"][:2] == ["defaults", "declared"]
    assert rows["disabled"][:2] == ["disabled", "declared"]
    assert rows["snake-case"] == ["triggerMessages:", "40", "declared"]
    assert "misspelt.md:3: compation: is not a key; did you mean compaction?" in result.stdout
    assert result.exit_code == 0


def test_file_text_reaches_the_terminal_as_text(tmp_path):
    put(tmp_path / "[b]\x1b[2J.md", '---\nname: "[/x] :smile: \\e[31m"\nmode: "[/y]"\n---')
    shown = run(tmp_path).stdout
    assert "[/x] :smile: [31m" in shown
    assert "[/y]" in shown
    assert "\x1b" not in shown + run(tmp_path, "--json").stdout


@pytest.mark.parametrize("flags", [(), ("--dir",)])
def test_a_path_that_does_not_exist_is_bad_usage(tmp_path, flags):
    result = run(*flags, tmp_path / "gone")
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.count("\n") == 1
    assert "gone" in result.stderr


def test_a_project_with_no_such_files_imports_no_parser_and_no_sdk(repo):
    script = """
import sys
from effectagent.backends import agent_files, mcp
from effectagent.backends.local import config
from effectagent.coding.settings import trust
agent_files.discover_agents("."), config.load_config(), trust.is_trusted(".")
mcp.mcp_servers(mcp.load_mcp_config(".", trusted=True)[0])
print(sorted({"ruamel.yaml", "mcp"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=repo, text=True) == "[]\n"
