"""The tools behind the real loop, with its permission checks, on real folders."""

import pytest

from effectagent import Agent, allow, defaults, deny, run_pure
from effectagent.domain import ToolResult
from effectagent.layers import approvals
from effectagent.services import Approval, Model
from effectagent.testing import MemoryFiles, ScriptedApproval, ScriptedModel, call, doubles
from tests.system.harness import fill

TOOLS = ["read", "write", "edit", "glob", "grep", "bash"]


@pytest.fixture
def work(tmp_path):
    fill(tmp_path, {"work/a.txt": "word one", "work/.env": "word HIDDEN", "out/b": "word HIDDEN"})
    (tmp_path / "work/link").symlink_to("../out")
    return tmp_path / "work"


def results(model):
    return [m for m in model.requests[-1].messages if isinstance(m, ToolResult)]


def run(work, *script, rules=(), decisions=()):
    model = ScriptedModel(*script, "Done.")
    interpreter = defaults(workspace=work).provide(Model, model)
    interpreter = interpreter.provide(Approval, ScriptedApproval(*decisions))
    agent = Agent("test/model", tools=TOOLS, permissions=rules)
    assert agent.run_sync("Go.", interpreter=interpreter).unwrap().text == "Done."
    return results(model)


def test_the_tools_work_together(work):
    found = run(
        work,
        call("write", path="src/hi.sh", content="echo hello\n"),
        call("edit", path="src/hi.sh", old="hello", new="bye"),
        call("bash", command="sh src/hi.sh | tee out.txt"),
        [call("glob", pattern="*.sh"), call("grep", pattern="^bye"), call("read", path="out.txt")],
        rules=[allow("edit"), allow("bash")],
    )
    assert [result.text for result in found[2:4]] == ["bye\n", "src/hi.sh"]
    assert found[4].text.startswith("out.txt:1:bye")
    assert found[5].text == "1\tbye"


@pytest.mark.parametrize(
    "attempt",
    [
        call("read", path="../out/b"),
        call("read", path="link/b"),
        call("read", path=".env"),
        call("grep", pattern="word"),
        call("grep", pattern="word", glob=".env"),
        call("grep", pattern="word", path=".env"),
        call("grep", pattern="word", path="link"),
        call("write", path="link/made", content=""),
        call("write", path="../out/made", content=""),
        call("edit", path=".env", old="word", new="gone"),
        call("bash", command="echo a; cat .env"),
        call("bash", command="echo $(cat .env)"),
        call("bash", command="echo a > ../out/made"),
    ],
    ids=lambda attempt: attempt.name + attempt.arguments,
)
def test_with_nobody_to_approve_nothing_guarded_is_seen_or_changed(work, attempt):
    [result] = run(work, attempt, rules=[allow("edit"), allow("bash:echo *")])
    assert "permission" in result.text.lower()
    assert "HIDDEN" not in result.text
    assert not (work / "../out/made").exists()
    assert (work / ".env").read_text() == "word HIDDEN"


def test_an_approval_holds_for_its_call_alone(work):
    search = call("grep", pattern="word", path="link")
    first, second = run(work, search, search, decisions=["once"])
    assert (first.text, second.is_error) == ("link/b:1:word HIDDEN", True)


def test_a_link_made_earlier_in_the_same_reply_is_judged(work):
    calls = [call("bash", command="ln -s ../out/b late"), call("read", path="late")]
    made, read = run(work, calls, rules=[allow("bash:ln *")])
    assert (made.is_error, read.is_error) == (False, True)


def test_a_subagent_cannot_search_what_its_parent_may_not_read(work):
    model = ScriptedModel(
        call("task", agent="explore", prompt="Look."),
        "Done.",
        agents={"explore": [call("grep", pattern="word"), "Nothing."]},
    )
    agent = Agent("test/model", tools=[*TOOLS, "task"], permissions=[deny("read:*.txt")])
    agent.run_sync("Go.", interpreter=defaults(workspace=work).provide(Model, model)).unwrap()
    assert model.requests[-2].messages[-1].text.startswith("No matches.")


def test_deeper_instructions_arrive_with_the_first_read_there(work):
    fill(work, {"lib/AGENTS.md": "Use tabs.", "lib/a": "1", "lib/b": "2"})
    reads = [call("read", path=path) for path in ("a.txt", "lib/a", "lib/b")]
    assert ["Use tabs." in result.text for result in run(work, *reads)] == [False, True, False]
    assert run(work, reads[1], rules=[deny("read:*.md")])[0].text == "1\t1"


@pytest.mark.parametrize(("window", "count"), [(16_000, 100), (32_000, 300), (200_000, 600)])
def test_a_long_file_gives_way_to_the_instructions_that_come_with_it(work, window, count):
    rules = "".join(f"Rule {n}: always do the thing properly.\n" for n in range(count))
    fill(work, {"lib/AGENTS.md": rules, "lib/a": "value = compute(thing)\n" * 5000})
    model = ScriptedModel(call("read", path="lib/a"), "Done.")
    agent = Agent("test/model", tools=["read"], context_window=window)
    agent.run_sync("Go.", interpreter=defaults(workspace=work).provide(Model, model)).unwrap()
    text = results(model)[0].text
    assert f"Instructions from lib/AGENTS.md:\n{rules.strip()}" in text
    assert text.startswith("1\tvalue") and "Continue with offset=" in text


def test_a_line_too_long_for_the_window_is_still_reachable(work):
    fill(work, {"min.js": "x" * 3_000_000 + "needle"})
    whole, end = run(work, call("read", path="min.js"), call("read", path="min.js", column=3000001))
    assert len(whole.text) < 52_000
    assert "column=999999" in whole.text
    assert end.text == "1\tneedle"


def test_the_same_agent_runs_with_no_io():
    files = MemoryFiles({"a.txt": "old"})
    model = ScriptedModel(call("edit", path="a.txt", old="old", new="new"), "Done.")
    agent = Agent("test/model", tools=TOOLS, permissions=[allow("edit")])
    run_pure(agent.ask("Go."), doubles(model, files=files)).unwrap()
    assert files["a.txt"] == "new"


def test_write_refuses_a_file_that_changed_since_it_was_read(work):
    read, write = call("read", path="a.txt"), call("write", path="./a.txt", content="new")
    save, edit = call("bash", command="echo saved >> a.txt"), {"path": "a.txt", "old": "one"}
    script = [read, save, call("edit", **edit, new="two"), write, read]
    script += [call("edit", path="a.txt", old="two", new="three"), write, write]
    found = run(work, *script, rules=[allow("edit"), allow("bash")])
    assert [each.is_error for each in found] == [False] * 3 + [True] + [False] * 4
    assert "Read it again" in found[3].text and "twosaved" in found[4].text


def test_what_was_read_is_remembered_past_a_summary(work):
    script = call("read", path="a.txt"), "Read.", call("write", path="a.txt", content=""), "Done."
    model = ScriptedModel(*script, summaries=["It was read."])
    world, agent = (
        defaults(workspace=work).provide(Model, model),
        Agent(tools=TOOLS, permissions=[allow("edit")]),
    )
    agent.ask("Read.", session="s").run_sync(world).unwrap()
    assert agent.compact("s").run_sync(world).unwrap().summary
    fill(work, {"a.txt": "saved"})
    agent.ask("Write.", session="s").run_sync(world).unwrap()
    assert (work / "a.txt").read_text() == "saved"


@pytest.mark.parametrize("path", ["a.txt", "new.txt"])
def test_write_refuses_a_file_that_was_saved_while_it_waited_for_approval(work, path):
    model = ScriptedModel(call("write", path=path, content="new"), "Done.")
    world = defaults(workspace=work, db=work.parent / "s.db").provide(Model, model)
    world, agent = world.add(approvals(lambda _: "pause")), Agent(tools=TOOLS)
    [question] = agent.ask("Go.", session="s").run_sync(world).failure().questions
    fill(work, {path: "saved"})
    agent.decide(question, "once").run_sync(world).unwrap()
    agent.resume("s").run_sync(world).unwrap()
    assert (work / path).read_text() == "saved" and "Read it again" in results(model)[0].text
