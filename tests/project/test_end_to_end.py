"""The loop, with a project's files and npm's reference MCP server."""

import json
import os
import shutil

import pytest

from effectagent import Agent, defaults, deny
from effectagent.backends.agent_files import discover_agents
from effectagent.backends.mcp import load_mcp_config, mcp_servers
from effectagent.domain import ToolResult
from effectagent.services import Model
from effectagent.testing.models import ScriptedModel, call
from tests.project.support import put


@pytest.fixture
def everything(repo):
    if not shutil.which("mcp-server-everything"):
        reason = (
            "needs mcp-server-everything: npm install -g @modelcontextprotocol/server-everything"
        )
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    put(
        repo / ".mcp.json",
        json.dumps({"mcpServers": {"all": {"command": "mcp-server-everything"}}}),
    )
    servers, _ = load_mcp_config(repo, trusted=True)
    return mcp_servers(servers)


def run(agent, model, repo, *layers):
    interpreter = defaults(workspace=repo).provide(Model, model).add(*layers)
    assert agent.run_sync("Go.", interpreter=interpreter).unwrap().text == "Done."
    return [message for message in model.requests[-1].messages if isinstance(message, ToolResult)]


def test_its_tools_are_called_and_its_instructions_are_in_the_prompt(repo, everything, capfd):
    put(repo / "AGENTS.md", "Knead well.")
    put(repo / "skills" / "rye" / "SKILL.md", "---\ndescription: Sours dough.\n---\nWait.")
    calls = [
        call("mcp__all__get-sum", a=2, b=40),
        call("mcp__all__get-tiny-image"),
        call("mcp__all__get-resource-links", count=1),
        call("mcp__all__get-sum", a="two"),
        call("mcp__all__echo", message="hello"),
    ]
    model = ScriptedModel(calls, "Done.")
    agent = Agent("compatible/x", tools=["skill", "mcp__*"], permissions=[deny("mcp__all__echo")])
    total, picture, links, invalid, denied = run(agent, model, repo, everything)
    assert "42" in total.text
    assert [image.media_type for image in picture.images] == ["image/png"]
    assert "://" in links.text
    assert (total.is_error, invalid.is_error, denied.is_error) == (False, True, True)
    system = model.requests[0].system
    places = [system.index(part) for part in ("Knead well.", "Everything Server", "Sours dough.")]
    assert places == sorted(places)
    assert capfd.readouterr() == ("", "")


def test_with_all_its_tools_denied_its_instructions_are_left_out(repo, everything):
    model = ScriptedModel("Done.")
    agent = Agent("compatible/x", tools=["read", "mcp__*"], permissions=[deny("mcp__all__*")])
    run(agent, model, repo, everything)
    assert "Everything Server" not in model.requests[0].system
    assert not [tool for tool in model.requests[0].tools if tool.name.startswith("mcp__")]


def test_skills_and_deeper_instructions_arrive_on_demand(repo):
    put(repo / "skills" / "rye" / "SKILL.md", "---\ndescription: Sours dough.\n---\nWait a day.")
    put(repo / "oven" / "AGENTS.md", "Wear gloves.")
    put(repo / "oven" / "a.txt", "hot")
    read = call("read", path="oven/a.txt")
    model = ScriptedModel(call("skill", name="rye"), read, read, "Done.")
    body, first, second = run(Agent("compatible/x", tools=["read", "skill"]), model, repo)
    assert "Wait a day." in body.text
    assert ("Wear gloves." in first.text, "Wear gloves." in second.text) == (True, False)
    assert "Wait a day." not in model.requests[0].system
    assert "Wear gloves." not in model.requests[0].system


def test_an_agent_file_runs_as_it_is_declared(repo):
    header = "description: Cues: rye\ntools: Read, WebFetch\nmodel: small\ntemperature: 0.5"
    put(repo / ".claude" / "agents" / "baker.md", f"---\n{header}\n---\nYou bake {{bread}}.")
    task = call("task", description="bake", agent="baker", prompt="Bake.")
    model = ScriptedModel(task, "Done.", agents={"baker": ["Baked."]})
    agent = Agent(
        "compatible/x",
        tools=["read", "bash"],
        subagents=discover_agents(repo).agents,
        aliases={"small": "compatible/y"},
    )
    (result,) = run(agent, model, repo)
    assert "Baked." in result.text
    child = model.requests[1]
    assert child.system.startswith("You bake {bread}.")
    assert (child.model, child.temperature) == ("compatible/y", 0.5)
    assert {tool.name for tool in child.tools} - {"recall"} == {"read"}
