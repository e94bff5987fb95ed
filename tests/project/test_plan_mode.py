"""Plan mode and `--deny edit`, against a real MCP server of which only `echo` is read-only."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.project.support import put

CALLS = ("mcp__oven__echo", {"text": "Hello"}), ("mcp__oven__pid", {})


@pytest.fixture(scope="module")
def address():
    line = [sys.executable, Path(__file__).with_name("mcp_server.py"), "http"]
    with subprocess.Popen(line, stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/mcp"
        finally:
            process.kill()


@pytest.fixture(autouse=True)
def _served(user, address):
    server = {"url": address, "headers": {"Key": "Bearer sk-right"}}
    put(user / "mcp.json", json.dumps({"mcpServers": {"oven": server}}))


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (CALLS, ["--agent", "planner", "--allow", "mcp__oven__*"]),
        ((("task", {"agent": "planner", "prompt": "Plan."}), *CALLS), []),
        (CALLS, ["--deny", "edit", "--deny", "mcp_mutating"]),
    ],
)
def test_plan_mode_allows_only_what_is_marked_read_only(run, repo, script, flags):
    put(repo / ".claude/agents/planner.md", "---\npermissionMode: Plan\n---\nPlan.")
    ran = run(*script, flags=flags)
    assert ran.results[0] == "Hello" and ran.results[1].startswith("Permission denied")
    assert ran.warnings == []


def test_denying_edit_names_the_other_tools_once(run):
    ran = run(("task", {"prompt": "Go."}), *CALLS, flags=["--deny", "edit"])
    (warning,) = ran.warnings
    assert "mcp__oven__pid" in warning and "mcp__oven__echo" not in warning
    assert ran.results[1].isdigit()
