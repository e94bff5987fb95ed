"""What a person sees and types, tested in this process."""

import io
import json
import os
import re
import stat
import sys

import pytest
from attrs import evolve
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document

from effectagent import Agent, allow, ask, run_sync
from effectagent.backends.local.config import config_folder
from effectagent.backends.local.text import Findings
from effectagent.coding.cli import asking, chat, run, screen
from effectagent.coding.cli.app import invoke
from effectagent.coding.cli.calls import describe, diff
from effectagent.coding.cli.display import Display
from effectagent.coding.cli.markdown import Blocks, render
from effectagent.coding.cli.options import Options
from effectagent.coding.cli.setup import build
from effectagent.coding.settings import trust as allowed
from effectagent.domain import (
    AssistantMessage,
    Question,
    ReasoningDelta,
    Refuse,
    Reply,
    Source,
    Supply,
    ToolCall,
)
from effectagent.kernel import provide, service
from effectagent.layers import on_event
from effectagent.services import Approval, Exit, Sessions
from effectagent.testing import MemoryFiles, ScriptedModel, ScriptedShell, call, doubles
from tests.standins import server as standin
from tests.standins.chat import ChatServer
from tests.system.harness import fill


@pytest.fixture
def typing(monkeypatch):
    """Answers for the questions to come, all of which must be used."""
    answers = []

    async def read(display, label):
        return answers.pop(0)

    monkeypatch.setattr(Display, "ask", read)
    yield answers.extend
    assert not answers


def watched(folder, *calls, rules=(), files=None, shell=lambda _: "ran"):
    display, shell = Display(), ScriptedShell(shell)
    world = doubles(ScriptedModel(*calls, "Done."), files=MemoryFiles(files or {}), shell=shell)
    asker = provide(Approval).using(lambda: asking.Asker(display, folder))
    work = Agent(tools=["*"], permissions=rules).ask("Go.")
    run_sync(work, world.add(asker, on_event(display))).unwrap()
    return shell.commands


@pytest.mark.parametrize(
    ("answers", "ran"),
    [
        (["yes, but not there", "", "n", None], []),
        (["a", "n", "n"], ["git log -1"]),
        (["s", "n"], ["git log -1", "git log -2"]),
        (["s ls *", "s git *"], ["git log -1", "git log -2", "git push"]),
        (["S Bash(git:*)"], ["git log -1", "git log -2", "git push"]),
    ],
)
def test_an_answer_covers_what_it_says(tmp_path, typing, answers, ran):
    typing(answers)
    calls = [call("bash", command=text) for text in ("git log -1", "git log -2", "git push")]
    assert watched(tmp_path, *calls) == ran


def test_a_pattern_for_the_project_lasts_and_is_for_that_project_alone(tmp_path, typing, capsys):
    typing(["p"])
    watched(tmp_path, call("bash", command="pytest -q | tail -5"))
    assert "`bash:pytest *` and `bash:tail *`" in capsys.readouterr().err
    kept = allowed.read_allowed(tmp_path, Findings())
    assert kept == [allow("bash:pytest *"), allow("bash:tail *")]
    assert allowed.read_allowed(tmp_path / "other", Findings()) == []


def test_in_a_later_session_a_projects_pattern_lifts_no_ask_rule(tmp_path, typing):
    typing(["p git *", "n"])
    status, log, tag = (call("bash", command=f"git {word}") for word in ("status", "log", "tag"))
    shell, asker = ScriptedShell(lambda _: "ran"), asking.Asker(Display(), tmp_path)
    world = doubles(ScriptedModel(status, "One.", log, tag, "Two."), shell=shell)
    agent = Agent(tools=["*"], permissions=[ask("bash:git tag *")])
    both = agent.ask("Go.", session="a").bind(lambda _: agent.ask("Go.", session="b"))
    run_sync(both, world.add(provide(Approval).value(asker))).unwrap()
    assert shell.commands == ["git status", "git log"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_projects_file_can_be_edited(tmp_path, encoding):
    path, findings = allowed.add_allowed(tmp_path, []), Findings()
    path.write_bytes("# Mine\r\n\r\n Bash(make:*) \r\nno rule\r\n".encode(encoding))
    allowed.add_allowed(tmp_path, ["edit:src/*"])
    assert allowed.read_allowed(tmp_path, findings) == [allow("bash:make *"), allow("edit:src/*")]
    assert ["'no rule' is not a rule" in text for text in findings.warnings] == [True]


def test_an_approval_shows_the_diff_and_all_of_it_on_request(tmp_path, typing, capsys):
    typing(["d", "o", "n"])
    new = "one\n" + "".join(f"line {n}\n" for n in range(40))
    calls = call("write", path="a", content=new), call("bash", command="rm x\x1b[2K\rls")
    watched(tmp_path, *calls, files={"a": "one\ntwo\n"})
    shown = capsys.readouterr().err
    assert (shown.count("   one\n  -two\n  +line 0\n"), shown.count("+line 39")) == (2, 1)
    assert "13 more lines" in shown and r"rm x\x1b[2K\rls" in shown


def test_a_huge_diff_is_still_true():
    old, new = ("\n".join(["same"] * 9 + [f"{c}{n}" for n in range(2001)]) for c in "ab")
    found = diff(old, new)
    assert found[0] == "@@ line 7" and {"-a0", "-a2000", "+b0", "+b2000"} <= set(found)


def test_output_diffs_and_the_to_do_list_are_shown(tmp_path, capsys):
    numbers = "\n".join(f"\x1b[1mline {n}" for n in range(100))
    shell = {"good": numbers, "bad": Exit(numbers.replace("line", "fault"), 2)}
    calls = [call("bash", command=name) for name in shell]
    calls += [call("edit", path="a", old="x", new="y")]
    calls += [call("todo", items=[{"text": "Bake", "status": "active"}])]
    watched(tmp_path, *calls, rules=[allow("*")], files={"a": "x"}, shell=shell)
    shown = capsys.readouterr().err
    assert (shown.count("│ line"), shown.count("│ fault"), "[1m" in shown) == (5, 19, False)
    assert all(text in shown for text in ("line 99", "Exit code 2", "  -x\n  +y\n", "[>] Bake"))


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (["", "x", "3", "spelt", "rye", "", ""], Supply({"n": 3, "kind": "rye", "warm": True})),
        (["3", "/no not today"], Refuse("not today")),
    ],
)
def test_a_form_is_filled_in_field_by_field(tmp_path, typing, answers, expected):
    typing(answers)
    fields = {"n": {"type": "integer"}, "kind": {"enum": ["rye"]}, "note": {"type": "string"}}
    fields["warm"] = {"type": "boolean", "default": True}
    schema = {"properties": fields, "required": ["n", "kind"]}
    question = Question("s", "1.1", "main", ToolCall("1", "order"), (), "Which?", schema)
    assert run_sync(asking.Asker(Display(), tmp_path).ask(question)).unwrap() == expected


def test_reasoning_is_dimmed_and_recalled_turns_are_drawn(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True), monkeypatch.delenv("NO_COLOR", False)
    display = Display()
    for text in ("Rye or", " spelt?\nRye."):
        display(ReasoningDelta(Source(), text))
    assert display.status.rows("Esc stops")[0] == "Rye."
    display.say("over")
    assert capsys.readouterr().err.startswith("\x1b[2mRye or spelt?\x1b[0m\n\x1b[2mRye.\x1b[0m\n")
    world = doubles(ScriptedModel("It is **rye**."))
    work = Agent().ask("Which?").bind(lambda it: service(Sessions).view(it.session))
    chat._recall(run_sync(work, world).unwrap(), display)
    assert "rye" in (shown := capsys.readouterr().err) and "**" not in shown


def test_markdown_is_drawn_but_text_stays_text():
    drawn = render(
        "**Bold** List<String> __init__.py &#27;[2J \x1b[2J\n[a](b) [red]", io.StringIO()
    )
    assert drawn == "Bold List<String> __init__.py &#27;[2J [2J\na (b) [red]"


@pytest.mark.parametrize("columns", [2, 4, 30])
def test_a_table_wraps_and_cuts_nothing(columns, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    cells = [["h"] * columns, ["-"] * columns, ["z" * 99] * columns, ["`a|b`"] * columns]
    drawn = render("\n".join(f"|{'|'.join(row)}|" for row in cells), io.StringIO())
    assert (drawn.count("z"), drawn.count("a|b")) == (99 * columns, columns)
    assert max(map(len, drawn.splitlines())) <= 80


@pytest.mark.parametrize("size", [1, 7, 999])
def test_a_streamed_reply_is_cut_only_between_blocks(size):
    parts = ["One\n", "````\n```\n\ncode\n````\n", "- a\n\n  more\n", "End"]
    text, blocks = "\n".join(parts), Blocks()
    found = [b for at in range(0, len(text), size) for b in blocks.feed(text[at : at + size])]
    assert [*found, blocks.rest] == parts


def test_completion_and_history(tmp_path):
    fill(tmp_path, {"notes.md": "", "src/my config.py": ""})
    completions = screen.Completions(tmp_path, {"/task": ["explore"]})
    completions.commands = {"cost": "", "clear": ""}
    for typed, wanted in (
        ("/co", "/cost"),
        ("/task e", "explore"),
        ("Read no", "tes.md"),
        ("See @con", '@"src/my config.py"'),
    ):
        found = completions.get_completions(
            Document(typed), CompleteEvent(completion_requested=True)
        )
        assert [each.text for each in found] == [wanted]
    screen.history(tmp_path).append_string("Bake")
    kept = screen.history(tmp_path)
    assert list(kept.load_history_strings()) == ["Bake"]
    assert stat.S_IMODE(os.stat(kept.filename).st_mode) == 0o600


@pytest.fixture
def command(cli, monkeypatch, capsys):
    """Runs a command with that much waiting in a pipe. Gives its code, stdout and stderr."""

    def command(server, *arguments, waiting=b""):
        ours, theirs = os.pipe()
        os.write(theirs, waiting), os.close(theirs)
        with open(ours) as pipe:
            monkeypatch.setattr(sys, "stdin", pipe)
            code = invoke(cli.line(*arguments, "--dir", cli.dir, server=server)[3:])
            command.unread = pipe.buffer.read()
        return code, *capsys.readouterr()

    monkeypatch.setattr("warnings.showwarning", None)  # `invoke` replaces it.
    return command


def test_piped_input_is_sent_after_the_prompt(command, monkeypatch):
    with ChatServer() as server:
        for flags in ([], ["--stdin"]):
            command(server, "run", "Review this", *flags, waiting="+ pâté\n".encode("utf-16"))
            assert server.requests[-1].messages[0].text == "Review this\n\n+ pâté\n"
        assert json.loads(command(server, "run", "Go.", "--json")[1])["warnings"] == []
        assert server.requests[-1].messages[0].text == "Go."
        assert "binary" in command(server, "run", "Go.", waiting=bytes(99))[2]
        monkeypatch.setattr(run, "_MAX_PIPED", 3)
        assert command(server, "run", "Go.", waiting=b"four")[0] == 2


def test_a_silent_pipe_is_given_up_and_a_loops_file_is_left(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run, "_SILENCE", 0.01)
    ours, theirs = os.pipe()
    with open(ours) as pipe, open(theirs, "w"):
        monkeypatch.setattr(sys, "stdin", pipe)
        assert run._offered() == "" and "--stdin" in capsys.readouterr().err
    (tmp_path / "tasks").write_text("one\ntwo\n")
    for start, sent in ((0, "one\ntwo\n"), (4, "")):
        with open(tmp_path / "tasks") as file:
            monkeypatch.setattr(sys, "stdin", file)
            file.seek(start)
            assert run._offered() == sent


def test_a_picture_over_the_limit_is_refused_unread(command, cli):
    with open(cli.dir / "huge.png", "wb") as file:
        file.truncate(20 << 30)
    with ChatServer() as server:
        code, _, said = command(server, "run", "Go.", "--image", cli.dir / "huge.png")
        assert code == 2 and "50 MB" in said and not cli.db.exists()
        (cli.dir / "huge.png").write_bytes(b"picture")
        assert command(server, "run", "Go.", "--image", cli.dir / "huge.png")[0] == 0
    assert len(server.requests[0].messages[0].images) == 1


def test_json_says_what_was_denied_and_a_cut_off_answer_fails(command):
    cut = Reply(AssistantMessage("It was"), finish="length")
    write = standin.call("write", path="a", content="x")
    with ChatServer(lambda seen: cut if len(seen.messages) > 1 else write) as server:
        code, out, _ = command(server, "run", "Go.", "--json", "--session", "s")
        assert command(server, "resume", "s")[:2] == (1, "It was\n")
    result = json.loads(out)
    [denied] = result["denied"]
    assert (denied["tool"], denied["arguments"]) == ("write", {"path": "a", "content": "x"})
    assert (code, result["status"], result["text"]) == (1, "failed", "It was")


def test_the_base_url_of_the_config_is_for_its_models_provider(command, cli, capsys):
    with ChatServer(lambda _: "Here.") as server:
        config_folder().mkdir(parents=True)
        text = f'model = "{server.model}"\nbase_url = "{server.url}"\n'
        (config_folder() / "config.toml").write_text(text)
        assert invoke(["doctor", "--strict", "--dir", str(cli.dir)]) == 0
        assert "the model" in capsys.readouterr().out
        assert command(None, "run", "Go.", "--session", "s")[:2] == (0, "Here.\n")
    assert build(Options("ollama/a", dir=cli.dir)).urls.get("ollama") is None
    (page := cli.dir / "page.html").touch(0o644)
    assert cli("sessions", "show", "s", "--html", page).returncode == 0
    assert stat.S_IMODE(page.stat().st_mode) == 0o600


def test_the_window_comes_back_with_the_model_that_it_was_given_for(tmp_path):
    options = Options("ollama/a", context_window=16_000, dir=tmp_path, db=str(tmp_path / "db"))
    away = build(options).with_model("ollama/b")
    assert away.agent.context_window is None
    assert away.with_model("ollama/a").agent.context_window == 16_000


def test_clear_model_cost_and_continue(command, cli):
    with ChatServer(lambda seen: f"{seen.model} saw {len(seen.messages)}") as server:
        assert command(server, "chat", "--continue")[0] == 2
        lines = b"One\n/model nope\n/model compatible/y\nTwo\n/cost\n/clear\nThree\n"
        _, out, err = command(server, "chat", waiting=lines)
        assert out.splitlines()[1:] == ["y saw 3", "y saw 1"]
        assert "PROVIDER/NAME" in err and "tokens in this session" in err
        _, out, err = command(None, "chat", "--continue", waiting=b"Four\n")
        assert out == "y saw 3\n" and "you: Three\ny saw 1\n" in err
        assert command(None, "run", "Five", "--continue")[1] == "y saw 5\n"


def test_a_mentioned_file_is_read_under_the_rules(command, cli):
    fill(cli.dir, {"a b.txt": "rye", "src/c.py": "spelt", "key.txt": "hush"})
    text = 'See @"a b.txt", (@src/c.py) and @key.txt. Not me@src, nor @dataclass'
    with ChatServer(lambda _: "Seen.") as server:
        assert command(server, "run", text, "--deny", "read:key.txt")[:2] == (0, "Seen.\n")
    ((asked, _, *results),) = (seen.messages for seen in server.requests)
    assert asked.text == text and [each.text for each in results[:2]] == ["1\trye", "1\tspelt"]
    assert len(results) == 3 and "denied" in results[2].text


def test_a_skill_is_a_command_unless_it_says_not(command, cli):
    skills = {"bake": "disable-model-invocation: true", "inner": "user-invocable: false"}
    for name, key in skills.items():
        fill(cli.dir, {f".claude/skills/{name}/SKILL.md": f"---\n{key}\n---\nBake $ARGUMENTS."})
    with ChatServer(lambda _: "Done.") as server:
        err = command(server, "chat", waiting=b"/bake rye\n/inner\n")[2]
    (seen,) = server.requests
    assert seen.messages[0].text.startswith("Bake rye.") and "no command is named /inner" in err


def test_only_so_many_mentioned_files_are_read(command, cli):
    fill(cli.dir, {f"f{n}": "rye" for n in range(51)})
    with ChatServer(lambda _: "Seen.") as server:
        command(server, "run", " ".join(f"@f{n}" for n in range(51)))
    assert len(server.requests[0].messages[1].calls) == 50


def test_a_user_with_no_home_needs_only_a_database(command, cli, monkeypatch, capsys):
    def nobody(_):
        raise KeyError

    for name in ("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "CLAUDE_CONFIG_DIR", "EFFECTAGENT_DB"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", nobody), monkeypatch.chdir(cli.dir)
    fill(cli.dir, {"~/.claude/CLAUDE.md": "Not the user's."})
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda *_: False)  # Root could make any folder.
        assert invoke(["sessions", "list"]) == 2 and "give --db" in capsys.readouterr().err
    with ChatServer(lambda _: "Here.") as server:
        assert command(server, "run", "Go.")[:2] == (0, "Here.\n")
    assert "Not the user's." not in server.requests[0].system


def test_plan_mode_changes_nothing_and_diff_shows_what_came_after(command, cli):
    def decide(seen):
        write = standin.call("write", path="a", content="rye\n").calls[0]
        touch = evolve(standin.call("bash", command="touch b").calls[0], id="2")
        return AssistantMessage("", (write, touch)) if seen.messages[-1].text == "Go" else "Done."

    with ChatServer(decide) as server:
        command(server, "chat", "/plan Go", "--allow", "*", "--session", "s")
        command(server, "chat", "Go", "--allow", "*", "--session", "s")
        command(server, "run", "Go", "--allow", "*", "--plan", "--on-ask=pause", "--session", "t")
        assert command(server, "resume", "t")[0] == 3
        assert list(cli.dir.iterdir()) == []
        assert all("plan mode" in seen.system for seen in server.requests)
        lines = b"/plan\nGo\n/diff\n/jobs\n"
        _, _, err = command(server, "chat", "--allow", "*", "--session", "s", waiting=lines)
    assert "plan mode" not in server.requests[-1].system and (cli.dir / "b").exists()
    assert "+++ b/a" in err and "+rye" in err and "No job is running" in err


def test_jobs_are_listed_and_stopped(command):
    start = standin.call("bash", command="sleep 600", background=True)
    with ChatServer(standin.in_turn(start, "Started.")) as server:
        lines = b"/jobs\n/jobs stop t1.1\n/jobs\n"
        err = command(server, "chat", "Go", "--allow", "bash", waiting=lines)[2]
    assert re.search(r"(?s)- t1.1 .*sleep 600\) is running.*was stopped.*No job is running", err)


def test_a_run_obeys_what_was_allowed_for_the_project(command, cli):
    allowed.add_allowed(cli.dir, ["edit:a"])
    with ChatServer(
        standin.in_turn(standin.call("write", path="a", content="x"), "Done.")
    ) as server:
        command(server, "run", "Go.")
    assert (cli.dir / "a").read_text() == "x"


def test_a_calls_line_names_what_is_not_text():
    grep = ToolCall("1", "grep", '{"pattern": "a", "ignore_case": true, "context": 2}')
    assert describe(grep) == "grep a ignore_case=true context=2"
