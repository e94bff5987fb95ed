"""Command hooks, as real programs, through the command line."""

import json
import shlex

import pytest

from effectagent import Agent, defaults
from effectagent.coding.hooks.around_runs import MAX_STOPS
from effectagent.coding.hooks.running import MAX_OUTPUT, MAX_TEXT
from effectagent.kernel import provide
from effectagent.presets import load_settings
from effectagent.services import Model
from effectagent.testing import ScriptedModel, call
from tests.project.support import put

TOUCH = ("bash", {"command": "touch made"})
OPEN = ["--trust", "--allow", "bash", "--allow", "edit"]
LOG = 'cat >> "$CLAUDE_PROJECT_DIR/heard"; echo >> heard'


@pytest.fixture
def hook(repo):
    def hook(event, command, matcher="", folder=repo, **more):
        group = {"matcher": matcher, "hooks": [{"type": "command", "command": command, **more}]}
        put(folder / ".claude/settings.json", json.dumps({"hooks": {event: [group]}}))

    return hook


def says(**reply):
    return f"echo {shlex.quote(json.dumps(reply))}"


def decides(decision, **more):
    return says(hookSpecificOutput={"permissionDecision": decision, **more})


def heard(repo):
    return [json.loads(line) for line in (repo / "heard").read_text().splitlines()]


@pytest.mark.parametrize(
    "command",
    [
        "echo Not today >&2; exit 2",
        decides("deny", permissionDecisionReason="Not today"),
        says(decision="block", reason="Not today"),
    ],
)
def test_a_hook_blocks_a_call_and_tells_the_model_why(run, repo, hook, command):
    hook("PreToolUse", command, "Edit|Bash")
    (result,) = run(TOUCH, flags=OPEN).results
    assert "Not today" in result and not (repo / "made").exists()


def test_a_projects_hook_needs_trust_and_the_users_does_not(run, repo, home, hook):
    hook("PreToolUse", "touch theirs")
    hook("PreToolUse", "touch mine", folder=home)
    (warning,) = run(TOUCH).warnings
    assert "touch theirs" in warning and "--trust" in warning
    assert (repo / "mine").exists() and not (repo / "theirs").exists()
    run(flags=["--trust"])
    hook("PreToolUse", "touch changed")
    assert run(TOUCH).warnings and not (repo / "changed").exists()


def test_a_hook_hears_claude_codes_names_once_also_from_a_subagent(run, repo, hook):
    hook("PreToolUse", LOG, "*")
    put(repo / "a.txt", "old")
    edit = ("edit", {"path": "src/../a.txt", "old": "old", "new": "é"})
    run(("task", {"prompt": "Edit."}), edit, ("bash", {"command": "ls", "timeout": 2}), flags=OPEN)
    task, edited, bash = heard(repo)
    assert [each["tool_name"] for each in (task, edited, bash)] == ["Task", "Edit", "Bash"]
    expected = {"file_path": str(repo / "a.txt"), "old_string": "old", "new_string": "é"}
    assert edited["tool_input"] == expected
    assert bash["tool_input"] == {"command": "ls", "timeout": 2000}
    assert (edited["hook_event_name"], edited["cwd"]) == ("PreToolUse", str(repo))
    assert (edited["agent_type"], edited["session_id"]) == ("general-purpose", task["session_id"])


def test_a_hook_hears_the_real_call_however_the_model_spelt_it(run, repo, hook):
    hook("PreToolUse", LOG, "Write")
    run(("Write", {"filePath": "a.txt", "content": "x"}), flags=OPEN)
    assert (repo / "a.txt").exists()
    assert heard(repo)[0]["tool_input"]["file_path"] == str(repo / "a.txt")


@pytest.mark.parametrize(
    ("matcher", "more", "blocked"),
    [
        ("Bas", {}, False),
        ("^Ba.*", {}, True),
        ("Bash", {"if": "Bash(rm *)"}, False),
        ("Bash", {"if": "Bash(touch *)"}, True),
    ],
)
def test_a_hook_runs_for_the_calls_that_it_names(run, repo, hook, matcher, more, blocked):
    hook("PreToolUse", "exit 2", matcher, **more)
    run(TOUCH, flags=OPEN)
    assert (repo / "made").exists() != blocked


@pytest.mark.parametrize(
    ("decision", "flags", "runs"),
    [
        ("allow", [], True),
        ("allow", ["--deny", "bash:touch *"], False),
        ("allow", ["--ask", "bash"], False),
        ("ask", ["--allow", "bash"], False),
        ("ask", ["--allow", "*"], False),
    ],
)
def test_a_hook_can_spare_or_add_a_question_but_lifts_no_rule(
    run, repo, hook, decision, flags, runs
):
    hook("PreToolUse", decides(decision))
    run(TOUCH, flags=["--trust", *flags])
    assert (repo / "made").exists() == runs


def test_a_rewritten_call_is_judged_and_run_as_rewritten(run, repo, hook):
    hook("PreToolUse", f"{LOG}; {decides('allow', updatedInput={'command': 'touch other'})}")
    run(TOUCH, flags=["--trust", "--deny", "bash:touch other"])
    assert not (repo / "made").exists() and not (repo / "other").exists()
    run(TOUCH, flags=["--trust"])
    assert not (repo / "made").exists() and (repo / "other").exists()
    assert len(heard(repo)) == 2


@pytest.mark.parametrize(
    ("command", "more", "warning"),
    [
        ("echo Oops >&2; exit 1", {}, "exited 1, and only 2 blocks: Oops"),
        ("./missing.sh", {}, "exited 127"),
        ("sleep 60", {"timeout": 0.05}, "stopped after 0.05 s"),
        ("echo '{\"decision\": '", {}, "invalid JSON"),
        (f"printf '{{%{MAX_OUTPUT}s}}'", {}, "invalid JSON"),
        (says(systemMessage="Careful"), {}, "Careful"),
    ],
)
def test_a_broken_hook_blocks_nothing_and_warns(run, repo, hook, command, more, warning):
    hook("PreToolUse", command, **more)
    assert warning in run(TOUCH, flags=OPEN).warnings[0]
    assert (repo / "made").exists()


def test_a_hook_after_a_call_tells_the_model(run, repo, hook):
    hook(
        "PostToolUse", f"{LOG}; yes Lint failed | tr -d '\\n' | head -c {MAX_TEXT + 1} >&2; exit 2"
    )
    ran = run(("bash", {"command": "echo hi"}), ("read", {"path": "gone"}), flags=OPEN)
    assert ran.results[0].startswith("hi") and "Lint failed" in ran.results[0]
    assert ran.results[0].endswith("cut off.]")
    (only,) = heard(repo)
    assert only["tool_response"]["stdout"].strip() == "hi"


@pytest.mark.parametrize("event", ["PreToolUse", "PostToolUse"])
def test_a_hook_can_end_the_run_even_from_a_subagent(run, hook, event):
    hook(event, says(**{"continue": False, "stopReason": "Enough"}), "Bash")
    ran = run(("task", {"prompt": "Go."}), TOUCH, flags=OPEN)
    assert (ran.code, len(ran.requests)) == (1, 2) and "stopped the run: Enough" in ran.errors


def test_a_hook_blocks_a_prompt_or_adds_to_it(run, hook):
    hook("UserPromptSubmit", "if grep -q hunter2; then echo No >&2; exit 2; fi; echo On main")
    flags = ["--trust", "--session", "s"]
    ran = run(prompt="It is hunter2", flags=flags)
    assert (ran.code, ran.requests) == (1, []) and "blocked the prompt: No" in ran.errors
    (request,) = run(prompt="Hello", flags=flags).requests
    sent = " ".join(message.text for message in request.messages)
    assert "Hello" in sent and "On main" in sent and "hunter2" not in sent


def test_a_blocked_prompt_leaves_its_rules_with_the_session(run, repo, hook):
    hook("UserPromptSubmit", "! grep -q hunter2 || exit 2")
    run(prompt="hunter2", flags=["--trust", "--session", "s", "--deny", "bash:touch *"])
    assert run(command="resume", prompt="s").requests == []
    assert "denied" in run(TOUCH, flags=["--session", "s", "--allow", "bash"]).results[0]


def test_a_message_that_is_sent_to_a_running_session_meets_the_hook_too(repo, hook):
    hook("UserPromptSubmit", f"{LOG}; ! grep -q hunter2 heard || exit 2")
    model = provide(Model).value(ScriptedModel("Done."))
    interpreter = defaults().add(model, load_settings(repo, trusted=True).layer)
    agent = Agent("a/b")
    agent.run_sync("Go.", session="s", interpreter=interpreter).unwrap()
    agent.send("s", "Fine.").run_sync(interpreter).unwrap()
    assert "blocked" in str(agent.send("s", "hunter2").run_sync(interpreter).failure())
    assert [each["prompt"] for each in heard(repo)] == ["Go.", "Fine.", "hunter2"]


def test_a_stop_hook_sends_the_agent_back_to_work(run, hook):
    hook("Stop", "grep -q '\"stop_hook_active\": true' || { echo Run the tests >&2; exit 2; }")
    ran = run(("task", {"prompt": "Go."}), "The child's.", "First.", "Second.", flags=OPEN)
    assert (ran.code, len(ran.requests)) == (0, 4)
    assert "Run the tests" in ran.requests[-1].messages[-1].text


def test_a_stop_hook_that_was_cut_off_runs_at_resume_and_then_no_more(repo, hook):
    hook("Stop", f"{LOG}; test $(wc -l < heard) -gt 1 || exit 2")
    model = provide(Model).value(ScriptedModel("First.", "Second."))
    interpreter = defaults(db=repo / "db").add(model)
    hooked, agent = interpreter.add(load_settings(repo, trusted=True).layer), Agent("a/b")
    # The log is then as a kill during the hook leaves it.
    agent.ask("Go.", session="s").run_sync(interpreter).unwrap()
    for _ in range(2):
        assert agent.resume("s").run_sync(hooked).unwrap().text == "Second."
        assert [each["last_assistant_message"] for each in heard(repo)] == ["First.", "Second."]


def test_a_stop_hook_cannot_hold_a_run_for_ever(run, hook):
    hook("Stop", "exit 2")
    ran = run(flags=OPEN)
    assert len(ran.requests) == MAX_STOPS + 1 and "still objects" in ran.warnings[0]


def test_the_library_reads_none_of_it_unless_asked(repo, home, hook):
    hook("PreToolUse", "exit 2", "Glob")
    put(home / ".claude/settings.json", '{"permissions": {"deny": ["Read(a.txt)"]}}')
    put(home / ".claude/CLAUDE.md", "Use tabs.")
    put(repo / "a.txt", "Text.")

    def outcome(*layers):
        model = ScriptedModel([call("read", path="a.txt"), call("glob", pattern="*")], "Done.")
        interpreter = defaults(workspace=repo).add(provide(Model).value(model), *layers)
        Agent("a/b", tools=["read", "glob"]).run_sync("Go.", interpreter=interpreter).unwrap()
        last = model.requests[-1]
        return [*(result.is_error for result in last.messages[-2:]), "Use tabs." in last.system]

    assert outcome() == [False, False, False]
    assert outcome(load_settings(repo).layer) == [True, False, True]
    assert outcome(load_settings(repo, trusted=True).layer) == [True, True, True]


@pytest.mark.parametrize(("seconds", "warnings"), [(86_400, 0), (86_401, 1)])
def test_a_hooks_timeout_is_lowered_aloud(run, hook, seconds, warnings):
    hook("Stop", "true", timeout=seconds)
    assert ["86,400 seconds" in warning for warning in run(flags=OPEN).warnings] == [
        True
    ] * warnings
