"""Settings files, through the command line, with a scripted model."""

import json

import pytest

from effectagent.backends.local.text import Findings
from effectagent.coding.settings.layer import read_guards
from tests.project.support import SAVED, put


def claude(**permissions):
    return json.dumps({"permissions": permissions}, indent=1)


SECRET, TOUCH = ("read", {"path": "secrets/key.txt"}), ("bash", {"command": "touch made"})


@pytest.fixture(autouse=True)
def _secret(repo):
    put(repo / "secrets/key.txt", "SECRET")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".claude/settings.json", claude(deny=["Read(./secrets/**)"])),
        (".claude/settings.local.json", claude(ask=["Read(/secrets/**)"])),
        ("~/.claude/settings.json", claude(deny=["Read(secrets/**)"])),
        (".claude/settings.json", claude(allow=["Read(secrets/key.txt)"], deny=["Read(secrets/)"])),
        (".claude/settings.json", '{"Permission": {"Deny": "Raed(secrets/**)"}}'),
        ("opencode.json", '{"permission": {"read": {"*": "allow", "secrets/*": "deny"}}}'),
        ("opencode.jsonc", '{"permission": {"bash": "ask", /* so */ "read": "deny",},}'),
        ("opencode.json", '{"tools": {"read": false}}'),
        ("opencode.json", '{"permission": "ask"}'),
        (".opencode/opencode.json", '{"permissions": [{"action": "read", "effect": "deny"}]}'),
        ("../config/opencode/opencode.json", '{"permission": {"read": "deny"}}'),
        ("../config/effectagent/config.toml", 'deny = ["read:secrets/*"]'),
    ],
)
def test_a_limit_applies_at_once_and_no_flag_lifts_it(run, repo, home, name, text):
    put(home / name[2:] if name[0] == "~" else repo / name, text)
    (result,) = run(SECRET, flags=["--allow", "read"]).results
    assert result.startswith("Permission denied")


@pytest.mark.parametrize("way", SAVED)
def test_settings_are_read_however_they_were_saved(repo, way):
    put(repo / ".claude/settings.json", SAVED[way](claude(deny=["Read(é/**)"])))
    put(repo / "opencode.json", SAVED[way]('{"permission":\n{"read": {"é/**": "deny"}}}\n'))
    first, second = read_guards(repo, lambda _: False, findings := Findings()).limits
    assert first[0].pattern == second[0].pattern == "é/**" and findings.warnings == []


def test_a_no_break_space_in_a_rule_lifts_nothing(run, repo):
    put(repo / ".claude/settings.json", claude(deny=["Bash(touch\xa0made:*)"]))
    run(TOUCH, flags=["--allow", "bash"])
    assert not (repo / "made").exists()


def test_a_limit_holds_for_subagents_and_from_a_folder_below(run, repo):
    put(repo / ".claude/settings.json", claude(deny=["Read(./secrets/key.txt)"]))
    ran = run(("task", {"prompt": "Look."}), ("read", {"path": "key.txt"}), "No.", at="secrets")
    assert ran.results[0].startswith("Permission denied")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".claude/settings.local.json", claude(allow=["Bash(touch:*)"])),
        ("opencode.json", '{"permission": {"bash": {"*": "deny", "touch *": "allow"}}}'),
    ],
)
def test_an_allow_needs_trust_and_says_so(run, repo, name, text):
    put(repo / name, text)
    ran = run(TOUCH)
    assert "touch" in ran.warnings[0] and "--trust" in ran.warnings[0]
    assert not (repo / "made").exists()
    assert run(TOUCH, flags=["--trust", "--deny", "bash:touch m*"]).warnings == []
    assert not (repo / "made").exists()
    run(TOUCH)
    assert (repo / "made").exists()


def test_a_new_allow_needs_trust_anew_but_costs_no_old_one(run, repo):
    put(repo / ".claude/settings.json", claude(allow=["Bash(touch:*)"]))
    run(flags=["--trust"])
    put(repo / ".claude/settings.json", claude(allow=["Bash(touch:*)", "Bash(rm:*)"]))
    (warning,) = run(TOUCH, ("bash", {"command": "rm made"})).warnings
    assert (repo / "made").exists() and "Bash(rm:*)" in warning and "touch" not in warning


def test_trust_in_a_rule_is_stored_under_a_spelling_that_lasts(repo):
    put(repo / ".claude/settings.json", claude(allow=["Edit(/src/**/*.py)", "Read(//tmp/**)"]))
    asked = []
    read_guards(repo, lambda power: asked.append(power[1]), Findings())
    edits = ["src/**/*.py", "src/*.py", "/src/**/*.py", "/src/*.py"]
    assert asked == [[("edit", each) for each in edits], [("read", "/tmp/**")]]


def test_a_rule_that_leaves_the_file_leaves_the_session(run, repo):
    path = put(repo / ".claude/settings.json", claude(deny=["Read"]))
    run(flags=["--session", "s"])
    path.unlink()
    assert "SECRET" in run(SECRET, flags=["--session", "s"]).results[-1]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (claude(deny=["Frobnicate"]), "names no built-in"),
        (claude(defaultMode="dontAsk"), "--on-ask deny"),
        ('{"hooks": {"SessionStart": [{"hooks": []}]}}', "SessionStart hooks are not run"),
        ('{"hooks": {"Stop": [{"hooks": [{"type": "prompt"}]}]}}', "only command"),
        ('{"hooks": {"PreToolUse": [{"matcher": "Bsh", "command": "x"}]}}', "matches no"),
        ('{"hooks": {"Stop": [{"command": "x", "timeout": "long"}]}}', "600 seconds is used"),
    ],
)
def test_what_is_not_obeyed_but_guards_nothing_warns(run, repo, text, says):
    put(repo / ".claude/settings.json", text)
    warning = run().warnings[0]
    assert "settings.json" in warning and says in warning


def test_config_gives_defaults_that_flags_add_to(run, repo, user):
    rules = 'deny = "bash"\nallow = ["bash:touch *"]\n'
    put(user / "config.toml", f'model = "fast"\n{rules}[aliases]\nfast = "ollama/fast"')
    calls = TOUCH, ("bash", {"command": "echo hi"}), ("bash", {"command": "ls"})
    for _ in range(2):  # The second time, the session remembers what was denied.
        ran = run(*calls, model=None, flags=["--allow", "bash:echo *", "--session", "s"])
        assert ["denied" in each for each in ran.results[-3:]] == [False, False, True]
    assert ran.requests[0].model == "ollama/fast"
    assert run().requests[0].model == "ollama/test"


def test_a_command_and_the_wider_instructions_reach_the_model(run, repo):
    put(repo / ".claude/commands/fix.md", "Fix issue $ARGUMENTS.")
    put(repo / "CLAUDE.local.md", "Use tabs.")
    (request,) = run(prompt="/fix 12").requests
    assert request.messages[-1].text == "Fix issue 12." and "Use tabs." in request.system
    ran = run(prompt="/fxi 12")
    assert ran.requests[0].messages[-1].text == "/fxi 12" and "mean /fix" in ran.warnings[0]


@pytest.mark.parametrize("flag", ["--deny", "--ask"])
def test_a_rule_on_reading_binds_imports(run, repo, flag):
    put(repo / "CLAUDE.md", "See @secrets/key.txt, @link and @style.md")
    put(repo / "secrets/other.txt", "SECRET")
    (repo / "link").symlink_to("secrets/other.txt")
    put(repo / "style.md", "Use tabs.")
    ran = run(flags=[flag, "read:secrets"])
    assert "SECRET" not in ran.requests[0].system and "Use tabs." in ran.requests[0].system
    assert "key.txt" in ran.warnings[0]


def test_doctor_lists_what_applies_and_what_does_not(repo, user, capsys):
    from effectagent.coding.cli.app import invoke

    put(repo / ".claude/settings.json", claude(deny=["Read(a)", "WebFetch"], allow=["Bash(ls)"]))
    put(repo / ".mcp.json", '{"mcpServers": {"db": {"command": "x"}}}')
    for name in ("AGENTS.md", "CLAUDE.md", ".claude/commands/fix.md", ".claude/agents/baker.md"):
        put(repo / name, name)
    put(user / "config.toml", "modle = 1")

    def listed(*flags):
        code = invoke(["doctor", "--dir", str(repo), "--json", *flags])
        found = json.loads(capsys.readouterr().out)
        return code, "\n".join(f"{each['status']}: {each['text']}" for each in found)

    code, text = listed("--strict")
    assert code == 1
    for expected in (
        "applies: deny Read(a)",
        "applies: the command /fix",
        "applies: the agent baker",
        "applies: instructions",
        "left out: AGENTS.md is read in its place",
        "left out: deny WebFetch names no built-in",
        "left out: allow Bash(ls), which needs --trust",
        "warning: its MCP servers were not started",
        "warning: no run can start: 'modle' is not a setting",
    ):
        assert expected in text
    (user / "config.toml").unlink()
    code, text = listed("--strict", "--trust")
    assert code == 0 and "applies: allow Bash(ls)" in text and "applies: the server db" in text
