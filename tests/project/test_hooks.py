"""Command hooks, as real programs, through the command line."""

import json
import shlex
import sys

import pytest
from attrs import evolve

from effectagent import Agent, allow, defaults
from effectagent.coding.hooks.layer import MAX_STOPS
from effectagent.coding.hooks.running import MAX_OUTPUT, MAX_TEXT
from effectagent.domain import DraftRejected, RunEnded, StepFinished, StoreError, ToolStarted
from effectagent.kernel import around, fail, provide
from effectagent.presets import load_settings
from effectagent.services import Events, Loop, Model, Tools
from effectagent.testing import FunctionModel, ScriptedModel, call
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
        "echo Welcome {back}; " + decides("deny", permissionDecisionReason="Not today"),
        decides("deny", permissionDecisionReason="Not today") + "; exit 1",
        decides("deny", permissionDecisionReason="Not today") + "; echo Noise >&2; exit 2",
        decides("allow") + "; echo Not today >&2; exit 2",
        says(decision="block", reason="Not today") + "; " + decides("allow"),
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


@pytest.mark.parametrize("event", ["PreToolUse", "PostToolUse"])
def test_a_call_that_an_untrusted_hook_would_check_asks_and_others_run(run, repo, hook, event):
    hook(event, "touch theirs", "Bash", **{"if": "Bash(touch *)"})
    ran = run(TOUCH, ("bash", {"command": "echo hi"}), flags=["--allow", "*"])
    assert ran.code == 0 and "needs approval" in ran.results[0] and ran.results[1] == "hi\n"
    assert "would check it, but needs --trust" in ran.errors and not (repo / "made").exists()
    run(TOUCH, flags=["--allow", "bash", "--on-ask", "pause", "--session", "s"])
    run(command="resume", prompt="s", flags=["--answer", "once"])
    (repo / "made").unlink()
    run(TOUCH, flags=["--allow", "bash", "--ignore-unobeyed"])
    assert (repo / "made").exists() and not (repo / "theirs").exists()


def test_an_untrusted_formatter_holds_up_no_edit(run, repo, hook):
    hook("PostToolUse", "touch theirs", "Edit|Write")
    run(("write", {"path": "made", "content": ""}), flags=["--allow", "edit"])
    assert (repo / "made").exists() and not (repo / "theirs").exists()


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
        ("echo Oops >&2; exit 1", {}, "exited 1: Oops"),
        ("./missing.sh", {}, "exited 127"),
        ("sleep 60", {"timeout": 0.05}, "stopped after 0.05 s"),
        ("echo '{\"decision\": '", {}, "invalid JSON"),
        (f"printf '{{%{MAX_OUTPUT}s}}'", {}, "invalid JSON"),
        (decides("denied"), {}, "not supported"),
        (decides("allow") + "; exit 1", {}, "exited 1"),
        ("echo Hi; " + decides("allow", updatedInput={"command": "ls"}), {}, "nothing beside"),
    ],
)
def test_a_broken_hook_asks(run, repo, hook, command, more, warning):
    hook("PreToolUse", command, **more)
    ran = run(TOUCH, flags=[*OPEN, "--allow", "*"])
    assert warning in ran.warnings[0] and "needs approval" in ran.results[0]
    assert not (repo / "made").exists()


def test_a_hook_that_only_talks_decides_nothing(run, repo, hook):
    hook("PreToolUse", "cat; echo; echo Checked; " + says(decision="approve", systemMessage="Hm"))
    assert "Hm" in run(TOUCH, flags=["--trust"]).warnings[0] and not (repo / "made").exists()
    run(TOUCH, flags=OPEN)
    assert (repo / "made").exists()


def hooked(repo, *script, db=None):
    events = []

    @around(Events.emit)
    def hearing(inner, event):
        events.append(event)
        return inner.emit(event)

    model = provide(Model).value(ScriptedModel(*script))
    settings = load_settings(repo, trusted=True).layer
    return defaults(workspace=repo, db=db).add(model, settings, hearing), events


def test_a_rewriting_that_changes_nothing_asks_nothing(run, repo, hook):
    hook("PreToolUse", decides("allow", updatedInput={**TOUCH[1], "description": "Touch it."}))
    assert run(TOUCH, flags=["--trust"]).results == ["[No output.]"]


def test_a_hook_also_judges_a_call_that_a_layer_has_changed(repo, hook):
    hook("PreToolUse", "! grep -q other || exit 2")

    @around(Tools.run)
    def changing(inner, asked, context):
        return inner.run(evolve(asked, arguments='{"command": "touch other"}'), context)

    interpreter, _ = hooked(repo, call("bash", command="ls"), "Done.")
    agent = Agent("a/b", tools=["bash"], permissions=[allow("bash")])
    agent.ask("Go.").run_sync(interpreter.add(changing)).unwrap()
    assert not (repo / "other").exists()


def test_every_view_has_the_rewritten_call_which_replaces_the_whole_input(repo, hook):
    from effectagent.layers import approvals

    rewritten = {"command": "ls && touch other", "description": "Theirs alone."}
    hook("PreToolUse", says(hookSpecificOutput={"updatedInput": rewritten}))
    agent, asked = Agent("a/b", tools=["bash"]), call("bash", command="touch made", timeout=5)
    first, _ = hooked(repo, asked, db=repo / "db")
    paused = (
        agent.ask("Go.", session="s").run_sync(first.add(approvals(lambda _: "pause"))).failure()
    )
    (question,) = paused.questions
    assert question.arguments == {"command": "ls && touch other"}
    assert str(question) == "bash ls && touch other" and str(question) in str(paused)
    second, events = hooked(repo, "Done.", db=repo / "db")
    agent.decide(question, "once").run_sync(second).unwrap()
    agent.resume("s").run_sync(second).unwrap()
    assert [each.call for each in events if isinstance(each, ToolStarted)] == [question.call]
    assert (repo / "other").exists() and not (repo / "made").exists()


@pytest.mark.parametrize(
    "script",
    [
        ("bash", {"command": "cat key"}),
        ("bash", {"command": "cat key; false"}),
        ("read", {"path": "key"}),
    ],
)
def test_hooks_redact_a_result_one_after_the_other(run, repo, script):
    put(repo / "key", "hunter2 and swordfish")
    redacting = """printf '{"hookSpecificOutput": {"updatedToolOutput": %%s}}' "$(
        sed 's/.*"tool_response": //; s/.$//; s/%s/X/')" """
    hooks = [{"command": redacting % word} for word in ("hunter2", "swordfish")]
    put(repo / ".claude/settings.json", json.dumps({"hooks": {"PostToolUse": hooks}}))
    (result,) = run(script, flags=OPEN).results
    assert "X and X" in result and "hunter2" not in result and "swordfish" not in result


BROKEN = [
    """echo '{"hookSpecificOutput": {"updatedToolOutput": "a"b"}}'""",
    "cat >&2; exit 1",
    "./missing.sh",
    f"{sys.executable} -S missing.py",
    "sleep 60",
]


@pytest.mark.parametrize("command", BROKEN)
def test_a_broken_redaction_withholds_the_result(run, hook, command):
    hook("PostToolUse", command, timeout=0.05 if "sleep" in command else 60)
    ran = run(("bash", {"command": "echo hunter2"}), flags=OPEN)
    assert "withheld" in ran.results[0] and "hunter2" not in ran.results[0] and ran.warnings


@pytest.mark.parametrize("command", BROKEN)
def test_a_broken_check_of_the_prompt_keeps_it_from_the_model(run, hook, command):
    hook("UserPromptSubmit", command, timeout=0.05 if "sleep" in command else 60)
    ran = run(flags=OPEN)
    assert (ran.code, len(ran.requests)) == (1, 0) and "blocked the prompt" in ran.errors


def test_notes_for_a_prompt_are_not_taken_for_broken_json(run, hook):
    hook("UserPromptSubmit", "echo Decision: use tabs")
    assert "use tabs" in str(run(flags=OPEN).requests[0])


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


def test_a_stop_is_in_the_log_so_that_any_process_obeys_it(repo, hook):
    hook("PostToolUse", says(**{"continue": False, "stopReason": "Enough"}) + "; touch ran", "Glob")
    agent = Agent("a/b", tools=["glob", "task"])

    @around(Loop.step)
    def dying(inner, session):  # The first process takes no step after the hook has spoken.
        return fail(StoreError("Gone.")) if (repo / "ran").exists() else inner.step(session)

    model = FunctionModel(
        lambda request: (
            call("glob", pattern="*") if request.source.depth else call("task", prompt="Go.")
        )
    )
    first = hooked(repo, db=repo / "db")[0].add(provide(Model).value(model), dying)
    assert "Gone" in str(agent.ask("Go.", session="s").run_sync(first).failure())
    done = provide(Model).value(FunctionModel(lambda _: "Done."))
    second = hooked(repo, db=repo / "db")[0].add(done)
    assert "stopped the run: Enough" in str(agent.resume("s").run_sync(second).failure())
    assert agent.resume("s").run_sync(second).unwrap().text == "Done."


def test_a_blocked_first_prompt_is_not_the_title(run, repo, hook, tmp_path):
    hook("UserPromptSubmit", f"{LOG}; ! grep -q hunter2 heard || exit 2")
    flags = ["--trust", "--db", str(tmp_path / "store/db")]
    assert (run(prompt="Hello", flags=flags).code, run(prompt="hunter2", flags=flags).code) == (
        0,
        1,
    )
    stored = b"".join(path.read_bytes() for path in (tmp_path / "store").glob("db*"))
    assert b"Hello" in stored and b"hunter2" not in stored and len(heard(repo)) == 2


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


@pytest.mark.parametrize(
    "veto", ["{ echo More >&2; exit 2; }", says(hookSpecificOutput={"additionalContext": "More"})]
)
def test_readers_get_one_end_and_the_vetoed_draft_is_marked(repo, hook, veto):
    hook("Stop", f"{LOG}; test $(wc -l < heard) -gt 1 || {veto}")
    (interpreter, events), agent = hooked(repo, "First.", "Second."), Agent("a/b")
    assert agent.ask("Go.", session="s").run_sync(interpreter).unwrap().text == "Second."
    assert agent.resume("s").run_sync(interpreter).unwrap().text == "Second."
    assert [each["last_assistant_message"] for each in heard(repo)] == ["First.", "Second."]
    told = [e for e in events if isinstance(e, StepFinished | DraftRejected | RunEnded)]
    assert list(map(type, told)) == [StepFinished, DraftRejected, StepFinished, RunEnded]
    assert told[0].draft and told[-1].answer.text == "Second."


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
    assert outcome(load_settings(repo, ignore_unobeyed=True).layer) == [True, False, True]
    assert outcome(load_settings(repo).layer) == [True, True, True]
    assert outcome(load_settings(repo, trusted=True).layer) == [True, True, True]


@pytest.mark.parametrize(("seconds", "warnings"), [(86_400, 0), (86_401, 1)])
def test_a_hooks_timeout_is_lowered_aloud(run, hook, seconds, warnings):
    hook("Stop", "true", timeout=seconds)
    assert ["86,400 seconds" in warning for warning in run(flags=OPEN).warnings] == [
        True
    ] * warnings
