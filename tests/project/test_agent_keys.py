"""The keys of other products that limit an agent are honoured, or warned about."""

import pytest

from effectagent.backends.agent_files import discover_agents, every_agent, load_agents
from effectagent.backends.local.text import Findings
from effectagent.coding.cli.app import invoke
from effectagent.domain import Access
from effectagent.rules import verdict
from tests.project.support import put


def declare(folder, keys, body="Bake."):
    return put(folder / "baker.md", f"---\ndescription: Bakes.\n{keys}\n---\n{body}")


@pytest.mark.parametrize(
    "keys",
    [
        "hooks:\n  PreToolUse:\n    - hooks: [{type: command, command: ./check.sh}]",
        "prompt: '{file:./prompts/baker.txt}'",
        "disable: perhaps",
        "isolation: worktree",
        "permissionMode: dontAsk",
        "deny: [Bash]",
    ],
)
def test_a_key_that_is_not_honoured_fails_strict(tmp_path, keys, capsys):
    assert invoke(["agents", "--strict", str(declare(tmp_path, keys))]) == 1
    assert f"baker.md:3: {keys.split(':')[0]}: " in capsys.readouterr().out


@pytest.mark.parametrize("keys", ["disable: true", "Disabled: yes", "disabel: true"])
def test_a_disabled_agent_is_not_loaded_and_hides_the_users(repo, user, keys):
    declare(repo / ".opencode/agent", keys)
    declare(user / "agents", "disable: false")
    assert discover_agents(repo).agents == ()
    assert len(discover_agents(repo.parent).agents) == 1


@pytest.mark.parametrize(("body", "prompt"), [("", "Knead."), ("Bake.", "Knead.\n\nBake.")])
def test_prompt_is_honoured(tmp_path, body, prompt):
    loaded = load_agents(declare(tmp_path, "prompt: Knead.", body))
    assert ([spec.prompt for spec in loaded.agents], loaded.warnings) == ([prompt], ())


def test_copilots_limits_on_delegation_are_honoured(tmp_path):
    loaded = load_agents(declare(tmp_path, "agents: [oven]\ndisable-model-invocation: true"))
    (spec,), tasks = loaded.agents, (Access("task", name) for name in ("oven", "other"))
    assert [verdict([spec.permissions], each) for each in tasks] == ["allow", "deny"]
    assert (spec.mode, loaded.warnings) == ("primary", ())


def test_labels_are_noted_but_fail_nothing(repo, capsys):
    declare(repo / ".claude/agents", "color: red\ntop_k: 4")
    assert invoke(["agents", "--strict", "--dir", str(repo)]) == 0
    assert "keys that do nothing here: color, top_k" in capsys.readouterr().out


def test_the_users_agents_of_other_products_are_read_only_on_request(repo, home, user):
    put(home / ".claude/agents/a.md", "A.")
    put(user.parent / "opencode/agent/b.md", "B.")
    assert [spec.name for spec in every_agent(repo, False, Findings()).agents] == ["a", "b"]
    assert discover_agents(repo).agents == ()
