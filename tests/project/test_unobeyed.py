"""A guard is obeyed, or it stops the run before any model call."""

import json

import pytest

from effectagent import Agent, run_pure
from effectagent.presets import load_agents, load_settings
from effectagent.testing import ScriptedModel, call, doubles
from tests.project.support import put

SETTINGS = ".claude/settings.json"
READ, TOUCH = ("read", {"path": "a.txt"}), ("bash", {"command": "touch made"})
WRITE = ("write", {"path": "made", "content": ""})
OPEN = ["--allow", "bash", "--allow", "edit"]
BLOCK = {"PreToolUse": [{"hooks": [{"type": "command", "command": "echo No >&2; exit 2"}]}]}


def claude(**permissions):
    return json.dumps({"permissions": permissions})


@pytest.mark.parametrize(
    ("name", "text", "says"),
    [
        (SETTINGS, '{"permissions": {"deny": ["Read(a)" "Read(b)"]}}', "not valid JSON"),
        (SETTINGS, '{"permissions": {“deny”: []}}', "straight quotes"),
        (SETTINGS, b"\0\1\2\3", "binary"),
        (SETTINGS, "[]", "JSON object"),
        (SETTINGS, '{"permissions": ["Read"]}', "not obeyed"),
        (SETTINGS, '{"deny": ["Read"]}', 'under "permissions"'),
        (SETTINGS, '{"permissions": {"deny": ["Read"], "deny": []}}', "given twice"),
        (SETTINGS, claude(deny=["Read(./secrets/**"]), "not a rule"),
        (SETTINGS, claude(ask=[7]), "must be text"),
        (SETTINGS, claude(denied=["Read"]), "'denied' is not obeyed"),
        (SETTINGS, claude(deny=["Bash(^rm.*)"]), "can never match"),
        (SETTINGS, claude(defaultMode="plann"), "not a mode"),
        (SETTINGS, '{"hooks": {"PreToolUse": [{"matcher": "(", "command": "x"}]}}', "not run"),
        (SETTINGS, '{"hooks": {"PreToolUse": [{"hooks": [{"type": "http"}]}]}}', "only command"),
        (SETTINGS, '{"env": {"DISABLE_EMAILS": "1"}}', "--trust"),
        (SETTINGS, '{"enabledPlugins": {"guard@shop": true}}', "not installed"),
        (SETTINGS, '{"deniedMcpServers": [{"serverName": "db"}]}', "not supported"),
        ("opencode.json", '{"permission": {"read": "denied"}}', "did you mean deny"),
        ("opencode.json", '{"permission": {"read": "deny" "bash": "deny"}}', "not valid JSON"),
        ("opencode.json", '{"agent": {"build": {"tools": {"bash": "never"}}}}', "not obeyed"),
        ("opencode.json", '{"plugin": ["opencode-guard"]}', "JavaScript"),
        (".opencode/plugins/guard.js", "export default {}", "JavaScript"),
    ],
)
def test_it_names_the_file_and_one_flag_goes_on(run, repo, name, text, says):
    put(repo / name, text)
    ran = run()
    assert (ran.code, ran.requests) == (2, [])
    assert name in ran.errors and says in ran.errors and "--ignore-unobeyed" in ran.errors
    ran = run(flags=["--ignore-unobeyed"])
    assert ran.code == 0 and says in ran.warnings[0]
    with pytest.raises(ValueError, match=name):
        load_settings(repo)
    assert says in load_settings(repo, ignore_unobeyed=True).warnings[0]


@pytest.mark.parametrize(
    "text",
    [
        '{"//": "One.", "//": "Two.", "theme": 1, "env": {"CLAUDE_CODE_USE_X": 1}}',
        claude(allow=["Bash(ls", 7], deny=["WebFetch", "PowerShell(rm *)"], _note="Ours."),
        claude(deny=["Bash(curl * | sh)", "Bash(:(){ :|:& };:)"], disableAutoMode="disable"),
        '{"sandbox": {"enabled": false}, "enabledPlugins": {"a@b": false}, "hooks": {}}',
    ],
)
def test_what_loses_no_guard_stops_nothing(run, repo, text):
    put(repo / SETTINGS, text)
    assert run().code == 0


def test_managed_settings_hold_and_nobody_switches_their_hooks_off(run, repo, home, monkeypatch):
    monkeypatch.setattr("effectagent.coding.settings.layer.MANAGED_CLAUDE", (home / "etc",))
    put(home / "etc/managed-settings.json", claude(deny=["Read(a.txt)"]))
    put(home / "etc/managed-settings.d/10.json", json.dumps({"hooks": BLOCK}))
    put(home / SETTINGS, '{"disableAllHooks": true}')
    assert "a hook blocked it" in run(TOUCH, flags=OPEN).results[0]
    (home / "etc/managed-settings.d/10.json").unlink()
    assert "a rule forbids" in run(READ, flags=["--allow", "*"]).results[0]


@pytest.mark.parametrize("file", ["hooks/hooks.json", ".claude-plugin/plugin.json"])
def test_an_enabled_plugins_hook_runs(run, repo, home, file):
    root = home / ".claude/plugins/cache/shop/guard/1.0"
    installed = {"version": 2, "plugins": {"guard@shop": [{"installPath": str(root)}]}}
    put(home / ".claude/plugins/installed_plugins.json", json.dumps(installed))
    put(root / "no.sh", "echo Not today >&2; exit 2")
    hook = {"command": "sh", "args": ["${CLAUDE_PLUGIN_ROOT}/no.sh"]}
    put(root / file, json.dumps({"hooks": {"PreToolUse": [{"hooks": [hook]}]}}))
    put(home / SETTINGS, '{"enabledPlugins": {"guard@shop": true}}')
    put(repo / SETTINGS, '{"enabledPlugins": {"guard@shop": false}}')
    assert "Not today" in run(TOUCH, flags=OPEN).results[0]
    run(TOUCH, flags=[*OPEN, "--trust"])
    assert (repo / "made").exists()


def test_the_settings_env_reaches_commands_and_hooks(run, repo):
    hooks = {"PreToolUse": [{"command": 'echo "$DB" > heard'}]}
    put(repo / SETTINGS, json.dumps({"env": {"DB": "it's $(a) test"}, "hooks": hooks}))
    (result,) = run(("bash", {"command": "printenv DB"}), flags=[*OPEN, "--trust"]).results
    assert result == (repo / "heard").read_text() == "it's $(a) test\n"


def test_the_settings_sandbox_confines_and_only_trust_spares_the_questions(run, repo, tmp_path):
    from effectagent.coding.sandbox.box import missing

    put(repo / SETTINGS, '{"sandbox": {"enabled": true}}')
    escape = ("bash", {"command": f"touch made {tmp_path}/escaped"})
    if missing():
        assert run(escape).code == 2
        return
    assert "Permission denied" in run(escape).results[0]
    run(escape, flags=["--trust"])
    assert (repo / "made").exists() and not (tmp_path / "escaped").exists()
    assert "--no-sandbox" in run(escape, flags=["--no-sandbox", *OPEN]).warnings[0]
    assert (tmp_path / "escaped").exists()


@pytest.mark.parametrize(
    ("name", "script", "flags"),
    [
        ("build", [TOUCH], []),
        ("general", [("task", {"prompt": "Go."}), TOUCH], []),
        ("baker", [TOUCH], ["--agent", "baker"]),
    ],
)
def test_opencodes_permission_for_one_agent_holds(run, repo, name, script, flags):
    put(repo / ".opencode/agent/baker.md", "Bake.")
    put(repo / "opencode.json", json.dumps({"agent": {name: {"permission": {"bash": "deny"}}}}))
    run(*script, flags=[*OPEN, *flags])
    assert not (repo / "made").exists()
    run(TOUCH, flags=OPEN)
    assert (repo / "made").exists() == (name != "build")


def test_a_readonly_agent_changes_nothing(run, repo):
    put(repo / ".claude/agents/baker.md", "---\nreadonly: true\n---\nLook.")
    ran = run(TOUCH, WRITE, flags=[*OPEN, "--agent", "baker"])
    assert (ran.code, ran.warnings) == (0, []) and not (repo / "made").exists()


@pytest.mark.parametrize(
    "keys",
    ["permissionMode: plann", "isolation: worktree", "tools: 5", f"hooks: {json.dumps(BLOCK)}"],
)
def test_a_bad_agent_is_refused_only_when_it_is_used(run, repo, keys):
    path = put(repo / ".claude/agents/baker.md", f"---\n{keys}\n---\nBake.")
    put(repo / ".claude/commands/bake.md", "---\nagent: baker\n---\nBake.")
    ran = run(("task", {"agent": "baker", "prompt": "Go."}))
    assert (ran.code, len(ran.requests)) == (0, 2) and "baker.md:2" in ran.results[0]
    for more in ({"flags": ["--agent", "baker"]}, {"flags": ["--subtask", "baker"]}):
        ran = run(**more)
        assert (ran.code, ran.requests) == (2, []) and "--ignore-unobeyed" in ran.errors
    assert run(prompt="/bake").requests == []
    assert run(flags=["--agent", "baker", "--ignore-unobeyed"]).code == 0
    with pytest.raises(ValueError, match=r"baker\.md"):
        run_pure(Agent(role=load_agents(path).agents[0]).ask("Go."), doubles(ScriptedModel(call)))


def test_a_bad_compaction_block_only_warns(run, repo):
    put(repo / ".claude/agents/baker.md", "---\ncompaction: {keep: lots}\n---\nBake.")
    ran = run(flags=["--agent", "baker"])
    assert ran.code == 0 and "inherits" in ran.warnings[0]


def test_a_commands_disallowed_tools_hold_for_its_run_alone(run, repo):
    put(repo / ".claude/commands/look.md", "---\ndisallowed-tools: Write, Bash(touch:*)\n---\nSee.")
    flags = [*OPEN, "--ask", "read", "--on-ask", "pause", "--session", "s"]
    assert run(WRITE, READ, prompt="/look", flags=flags).code == 3
    run(TOUCH, command="resume", prompt="s", flags=["--answer", "once"])
    assert not (repo / "made").exists()
    run(TOUCH, flags=flags)
    assert (repo / "made").exists()


@pytest.mark.parametrize("keys", ["disallowed-tools: Bash(rm", f"hooks: {json.dumps(BLOCK)}"])
def test_a_bad_command_is_refused_only_when_it_is_used(run, repo, keys):
    put(repo / ".claude/commands/look.md", f"---\n{keys}\n---\nSee.")
    assert run().code == 0
    ran = run(prompt="/look")
    assert (ran.code, ran.requests) == (2, []) and "look.md" in ran.errors
    assert run(prompt="/look", flags=["--ignore-unobeyed"]).code == 0
