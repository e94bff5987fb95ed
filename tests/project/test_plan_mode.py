"""Plan mode and `--deny edit`, against a real MCP server of which only `echo` is read-only."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from effectagent import Agent, defaults
from effectagent.kernel import provide
from effectagent.layers import mcp_servers
from effectagent.services import Model
from effectagent.testing import ScriptedModel, call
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


def test_on_the_command_line_a_tool_asks_unless_it_is_read_only_or_allowed(run):
    echoed, refused = run(*CALLS).results
    assert echoed == "Hello" and "needs approval" in refused
    assert run(*CALLS, flags=["--allow", "mcp__oven__pid"]).results[1].isdigit()


def test_in_the_library_only_a_destructive_tool_asks(address):
    model = ScriptedModel([call("mcp__oven__pid"), call("mcp__oven__a_b_2")], "Done.")
    servers = mcp_servers({"oven": {"url": address, "headers": {"Key": "Bearer sk-right"}}})
    Agent().ask("Go.").run_sync(defaults().add(provide(Model).value(model), servers)).unwrap()
    ran, refused = model.requests[-1].messages[-2:]
    assert ran.text.isdigit() and "needs approval" in refused.text


def test_denying_edit_names_the_other_tools_once(run):
    ran = run(("task", {"prompt": "Go."}), *CALLS, flags=["--deny", "edit", "--allow", "mcp__oven"])
    (warning,) = ran.warnings
    assert "mcp__oven__pid" in warning and "mcp__oven__echo" not in warning
    assert ran.results[1].isdigit()
