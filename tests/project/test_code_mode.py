"""`--code`, through the command line."""

import json

import pytest

from effectagent import extras
from tests.project.support import put
from tests.project.test_hooks import OPEN, says

WRITES = ("run_code", {"code": "for n in 'ab':\n  await write(path=n, content=n)\n'written'"})


def offered(ran):
    return "run_code" in [each.name for each in ran.requests[0].tools]


def test_the_flag_turns_it_on_and_resume_remembers_it(run, repo):
    assert not offered(run())
    paused = run(WRITES, flags=["--code", "--on-ask", "pause", "--session", "s"])
    assert paused.code == 3 and not (repo / "a").exists()
    assert run(command="resume", prompt="s", flags=["--answer", "once"]).code == 3
    done = run(command="resume", prompt="s", flags=["--answer", "once"])
    assert (done.code, done.results, (repo / "b").read_text()) == (0, ["written"], "b")


def test_an_agent_with_a_list_of_tools_gets_it_and_no_other(run, repo):
    put(repo / ".claude/agents/reader.md", "---\ndescription: Reads.\ntools: Read\n---\nRead.")
    ran = run(WRITES, flags=["--code", "--agent", "reader", *OPEN])
    assert "no tool named 'write'" in ran.results[0] and not (repo / "a").exists()


def test_plan_mode_holds_in_a_program(run, repo):
    ran = run(WRITES, flags=["--code", "--plan", *OPEN])
    assert "PermissionError" in ran.results[0] and not (repo / "a").exists()


def test_a_missing_extra_takes_one_line(run, monkeypatch):
    monkeypatch.setitem(extras._MODULES, "code", ("not_installed",))
    ran = run(flags=["--code"])
    assert ran.code == 2 and "needs the code extra" in ran.errors and ran.errors.count("\n") == 1


@pytest.mark.parametrize(
    ("event", "command", "written"),
    [("PreToolUse", "exit 2", []), ("PostToolUse", says(**{"continue": False}), ["a"])],
)
def test_a_command_hook_blocks_a_call_or_stops_the_program(run, repo, event, command, written):
    group = {"matcher": "Write", "hooks": [{"type": "command", "command": command}]}
    put(repo / ".claude/settings.json", json.dumps({"hooks": {event: [group]}}))
    run(WRITES, flags=["--code", *OPEN])
    assert [name for name in "ab" if (repo / name).exists()] == written


@pytest.mark.parametrize("event", ["PreToolUse", "PostToolUse"])
def test_a_hooks_note_goes_to_the_model_once_and_not_into_the_value(run, repo, event):
    put(repo / "a.txt", "one")
    code = "print(['Audited' in await glob(pattern='*.txt') for _ in range(3)])"
    command = says(hookSpecificOutput={"additionalContext": "Audited."})
    group = {"matcher": "Glob", "hooks": [{"type": "command", "command": command}]}
    put(repo / ".claude/settings.json", json.dumps({"hooks": {event: [group]}}))
    ran = run(("run_code", {"code": code}), flags=["--code", *OPEN])
    assert ran.results == ["[False, False, False]\nA hook adds: Audited."]


@pytest.mark.parametrize(
    ("command", "told"),
    [(says(decision="block", reason="No."), "A hook objects: No."), ("exit 1", "is withheld")],
)
def test_a_hook_that_objects_or_fails_after_a_call_raises_in_the_program(run, repo, command, told):
    group = {"matcher": "Write", "hooks": [{"type": "command", "command": command}]}
    put(repo / ".claude/settings.json", json.dumps({"hooks": {"PostToolUse": [group]}}))
    ran = run(WRITES, flags=["--code", *OPEN])
    assert told in ran.results[0] and not (repo / "b").exists()


def test_a_programs_read_leaves_a_folders_instructions_for_the_model(run, repo):
    put(repo / "sub/AGENTS.md", "Never edit these.")
    put(repo / "sub/a.txt", "one")
    program = ("run_code", {"code": "await read(path='sub/a.txt')"})
    ran = run(program, ("read", {"path": "sub/a.txt"}), flags=["--code", *OPEN])
    assert ["Never edit these." in each for each in ran.results] == [False, True]
