import json
import shlex
import shutil
import signal
import socket
import sqlite3
import subprocess
import threading
from contextlib import closing

import pytest

from effectagent import Agent, ask, defaults, run_sync, testing
from effectagent.backends.local.config import config_folder
from effectagent.coding.cli.options import Options, _rules
from effectagent.domain import Access, AssistantMessage, ModelError, Reply, Usage
from effectagent.kernel import service
from effectagent.layers import approvals, store
from effectagent.rules import verdict
from effectagent.services import Sessions
from effectagent.testing import ScriptedModel, doubles
from tests.standins.chat import ChatServer
from tests.standins.server import SILENCE, call, in_turn
from tests.support import echo
from tests.system.harness import fill


def test_the_answer_goes_to_stdout_and_progress_to_stderr_as_text(cli):
    (cli.dir / "a.txt").write_text("rye")
    answer = "It is \x1b[31m[bold]rye[/bold] 黑麦."
    with ChatServer(in_turn(call("read", path="a.txt"), answer)) as server:
        done = cli("run", "-", server=server, input="What is in a.txt?")
    assert (done.returncode, done.stdout) == (0, "It is [31m[bold]rye[/bold] 黑麦.\n")
    assert "> read a.txt" in done.stderr and "\x1b" not in done.stderr
    assert [m.text for m in server.requests[-1].messages][::2] == ["What is in a.txt?", "1\trye"]


@pytest.mark.slow
def test_200_steps_of_ten_windows_with_no_refused_request(cli):
    for n in range(200):
        (cli.dir / f"{n}.txt").write_text(f"File {n}: " + "words of no importance\n" * 80)
    steps = iter(range(200))

    def decide(seen):
        if "Write the summary now" in seen.messages[-1].text:
            return "Reading files in order."
        assert "Read them all." in [m.text for m in seen.messages]
        n = next(steps, None)
        return "All read." if n is None else call("read", path=f"{n}.txt")

    with ChatServer(decide, window=8192) as server:
        result = cli.json("run", "Read them all.", server=server)
    assert server.refusals == [] and 200 * 80 * 23 / 4 > 10 * 8192
    assert " ".join(result) == "session status text error steps compactions usage warnings denied"
    assert (result["status"], result["text"], result["steps"]) == ("done", "All read.", 201)
    assert 0 < result["compactions"] < 50 and result["usage"]["input"] > 10 * 8192


def test_the_step_limit_fails_and_resume_needs_no_options(cli):
    with ChatServer(in_turn(call("glob", pattern="*"), "So far.", "Finished.")) as server:
        failed = cli.json("run", "Go.", "--max-steps", 1, "--session", "s", server=server, code=1)
        assert (failed["status"], failed["text"]) == ("failed", "So far.") and "limit" in failed[
            "error"
        ]
        assert cli("resume", "s").stdout == "Finished.\n"
        assert cli.json("resume", "s")["text"] == "Finished." and len(server.requests) == 3


@pytest.mark.parametrize(("answer", "written"), [("once", True), ("no", False)])
def test_a_pause_is_answered_from_another_process(cli, answer, written):
    with ChatServer(in_turn(call("write", path="a", content="x"), "Over.")) as server:
        paused = cli.json("run", "Go.", "--on-ask", "pause", server=server, code=3)
        assert paused["status"] == "paused" and paused["questions"][0]["tool"] == "write"
        assert cli.json("sessions", "list")[0]["status"] == "paused"
        assert cli("resume", paused["session"]).returncode == 3
        assert cli.json("resume", paused["session"], "--answer", answer)["text"] == "Over."
    assert (cli.dir / "a").exists() == written


def test_with_no_terminal_the_answer_is_no_and_rules_act(cli):
    commands = ["touch a", "touch a; touch b", "mkdir c"]
    calls = tuple(call("bash", command=command).calls[0] for command in commands)
    with ChatServer(in_turn(AssistantMessage("", calls), "Over.")) as server:
        done = cli("run", "Go.", "--allow", "bash:touch *", "--deny", "bash:touch b", server=server)
    assert done.returncode == 0 and "not approved: bash mkdir c" in done.stderr
    assert [path.name for path in cli.dir.iterdir()] == ["a"]


@pytest.mark.parametrize(
    ("line", "git", "push", "rm"),
    [
        ("--allow bash --deny bash:rm_*", "allow", "allow", "deny"),
        ("--deny bash:rm_* --allow bash", "allow", "allow", "deny"),
        ("--deny bash --allow bash:git_*", "allow", "allow", "deny"),
        ("--allow bash:git_* --deny bash", "deny", "deny", "deny"),
        ("--deny Bash --allow bash:git_*", "allow", "allow", "deny"),
        ("--deny bash --allow bash", "deny", "deny", "deny"),
        ("--deny bash --allow bash:git_* --ask bash:git_push_*", "allow", "ask", "deny"),
    ],
)
def test_the_order_of_rule_flags(line, git, push, rm):
    words = [word.replace("_", " ") for word in line.split()]
    given = {
        k: [t for f, t in zip(words[::2], words[1::2], strict=True) if f[2:] == k]
        for k in ("allow", "ask", "deny")
    }
    rules = [_rules(Options(**given), words)]
    commands = ("git log", "git push", "rm x")
    assert [verdict(rules, Access("bash", c, "ask")) for c in commands] == [git, push, rm]


@pytest.mark.parametrize("rules", [("edit:src", "edit:src/b.py"), ("edit", "write:src/b*")])
def test_a_later_flag_carves_a_path_out_of_a_denial(rules):
    words = ["--deny", rules[0], "--allow", rules[1]]
    given = [_rules(Options(deny=rules[:1], allow=rules[1:]), words)]
    accesses = [Access("write", path, "ask", "edit") for path in ("src/b.py", "src/c.py")]
    assert [verdict(given, access) for access in accesses] == ["allow", "deny"]


def test_a_denial_holds_through_a_symlinked_workspace(cli):
    (link := cli.dir.with_name("link")).symlink_to(cli.dir)
    (cli.dir / "key").write_text("hush")
    (cli.dir / "kept").write_text("open")
    with ChatServer(
        in_turn(call("read", path="key"), call("read", path="kept"), "Over.")
    ) as server:
        rules = "--deny", f"*:{link}/k*", "--allow", f"read:{link}/kept"
        cli("run", "Go.", "--dir", link, *rules, server=server)
    denied, allowed = (seen.messages[-1].text for seen in server.requests[1:])
    assert "Permission denied" in denied and "open" in allowed


def test_usage_counts_a_subagent_that_is_paused(cli):
    replies = call("task", prompt="Write."), call("write", path="a", content="x")
    with ChatServer(in_turn(*(Reply(each, Usage(100, 1)) for each in replies))) as server:
        paused = cli.json("run", "Go.", "--on-ask", "pause", server=server, code=3)
    assert (paused["usage"]["input"], paused["usage"]["output"]) == (200, 2)


def test_ctrl_c_exits_130_and_the_session_resumes(cli):
    asked = threading.Event()

    def decide(seen):
        first = not asked.is_set()
        asked.set()
        return SILENCE if first else "Back."

    with ChatServer(decide) as server:
        process = cli.start("run", "Go.", "--session", "s", server=server)
        assert asked.wait(60)
        cli.refuses("resume", "s", code=1, says="in use by another run")
        cli.refuses("run", "Me too.", "--session", "s", code=1, says="in use by another run")
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate()
        assert process.returncode == 130 and f"effectagent resume s --db {cli.db}" in errors
        assert cli("resume", "s").stdout == "Back.\n"
    assert [m.text for m in server.requests[-1].messages] == ["Go."]


MODEL = ["--model", "compatible/x", "--base-url", "http://127.0.0.1:{port}/v1"]


@pytest.mark.parametrize(
    ("arguments", "code", "says"),
    [
        (["run", "Go."], 2, "no model is named"),
        (["run", "Go.", "--model", "antropic/x"], 2, "did you mean 'anthropic'"),
        (["run", "Go.", "--model", "openai/x", *MODEL[2:]], 1, "OPENAI_API_KEY"),
        (["run", "Go.", *MODEL], 1, "127.0.0.1"),
        (["run", "Go.", "--modle", "x"], 2, "--model"),
        (["run", "Go.", *MODEL, "--max-steps", "-1"], 2, "--max-steps"),
        (["run", "Go.", *MODEL, "--dir", "nowhere"], 2, "not a folder"),
        (["run", "Go.", *MODEL, "--dir", "~nobody-here/x"], 2, "not a folder"),
        (
            ["run", "Go.", "--model", "ollama/x", *MODEL[2:], "--fallback", "compatible/y"],
            2,
            "--fallback: compatible/ needs",
        ),
        (["run", "Go.", *MODEL, "--agent", "nobody"], 2, "no agent is named"),
        (["run", "Go.", *MODEL, "--allow", "Bash(git *"], 2, "TOOL:PATTERN"),
        (["run", "Go.", *MODEL, "--db", "mysql://x"], 2, "postgresql://"),
        (["run", "Go.", *MODEL, "--db", "."], 1, "cannot be opened"),
        (["run", "Go.", "--replay", "none.jsonl"], 2, "No such file"),
        (["run", "Go.", "--temporal", "127.0.0.1:{port}"], 2, "no model is named"),
        (
            ["run", "Go.", *MODEL, "--temporal", "127.0.0.1:{port}", "--budget-usd", "1"],
            2,
            "worker",
        ),
        (["run", " ", *MODEL], 2, "prompt is empty"),
        (["resume", "nope", *MODEL], 1, "no session 'nope'"),
        (["sessions", "show", "nope"], 1, "no session 'nope'"),
    ],
)
def test_bad_input_gets_one_line(cli, monkeypatch, arguments, code, says):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with socket.socket() as dead:  # Bound, but not listening.
        dead.bind(("127.0.0.1", 0))
        port = dead.getsockname()[1]
        cli.refuses(*(word.format(port=port) for word in arguments), code=code, says=says)


@pytest.mark.parametrize("trouble", ["locked", "damaged", "newer"])
def test_a_database_in_trouble_is_named_and_left_alone(cli, trouble):
    with ChatServer() as server:
        cli("run", "Go.", server=server)
        with closing(sqlite3.connect(cli.db, isolation_level=None)) as other:
            if trouble == "damaged":
                cli.db.write_bytes(b"junk" + cli.db.read_bytes()[4:])
            elif trouble == "newer":
                other.executescript("PRAGMA user_version = 99; PRAGMA wal_checkpoint")
            before = cli.db.read_bytes()
            if trouble == "locked":
                other.execute("BEGIN EXCLUSIVE")
            cli.refuses("run", "Again.", server=server, code=1, says=trouble)
    assert cli.db.read_bytes() == before


def test_tools_keep_off_a_database_in_the_workspace(cli):
    with ChatServer(in_turn(call("read", path="s.db-shm"), "Over.")) as server:
        cli("run", "Go.", "--db", "s.db", server=server)
    assert "session database" in server.requests[-1].messages[-1].text


def test_a_run_replays_offline_and_a_changed_prompt_shows_a_diff(cli):
    (cli.dir / "a.txt").write_text("rye")
    with ChatServer(in_turn(call("read", path="a.txt"), "Rye.")) as server:
        cli("run", "Which flour?", "--record", "../run.jsonl", server=server)
    (cli.dir / "a.txt").unlink()
    assert cli("run", "Which flour?", "--replay", "../run.jsonl").stdout == "Rye.\n"
    changed = cli("run", "Which yeast?", "--replay", "../run.jsonl", "--json")
    assert "differs from the recording" in json.loads(changed.stdout)["error"]
    assert changed.returncode == 1 and "-Which flour?\n+Which yeast?" in changed.stderr


def test_a_declared_agent_leads_or_takes_a_subtask(cli):
    (cli.dir / "subagents").mkdir()
    (cli.dir / "subagents/baker.md").write_text(
        "---\ntools: Read\ntemperature: 0.2\n---\nYou bake."
    )
    with ChatServer() as server:
        cli("run", "Go.", "--agent", "baker", server=server)
        cli("run", "Go.", "--subtask", "baker", server=server)
    assert [seen.system.startswith("You bake.") for seen in server.requests] == [True, True, False]
    assert [tool.name for tool in server.requests[0].tools] == ["read", "recall"]
    assert json.loads(server.requests[0].raw)["temperature"] == 0.2


def test_resume_keeps_the_options_of_the_last_run_and_its_denials(cli, tmp_path):
    (other := tmp_path / "other").mkdir()
    (other / "keep").touch()
    replies = (
        "One.",
        ModelError("no"),
        call("bash", command="rm keep"),
        call("glob", pattern="*"),
        "Two.",
    )
    with ChatServer(in_turn(*replies)) as server:
        cli("run", "One.", "--session", "s", server=server)
        (other / "subagents").mkdir()
        (other / "subagents/few.md").write_text("---\ntools: bash, glob\n---\n")
        options = "--session", "s", "--dir", other, "--agent", "few", "--deny", "bash:rm *"
        assert cli("run", "Two.", *options).returncode == 1
        assert cli("resume", "s", "--allow", "bash").stdout == "Two.\n"
    assert [tool.name for tool in server.requests[-1].tools] == ["glob", "bash", "recall"]
    assert "keep" in server.requests[-1].messages[-1].text


def test_a_session_stays_on_its_server(cli, monkeypatch):
    with ChatServer() as own, ChatServer() as other:
        config_folder().mkdir(parents=True)
        (config_folder() / "config.toml").write_text(f'[aliases]\nsmall = "{own.model}"\n')
        monkeypatch.setenv("OPENAI_BASE_URL", other.url)
        monkeypatch.setenv("EFFECTAGENT_MODEL", "openai/gpt-5")
        cli("run", "One.", "--session", "s", server=own)
        assert cli("run", "Two.", "--session", "s").returncode == 0
        assert cli("run", "Three.", "--session", "s", "--model", "small").returncode == 0
        cli("run", "Four.", "--session", "s", "--base-url", f"{own.url}?version=1")
        cli.refuses("run", "Five.", "--session", "s", code=2, says="give --base-url again")
    assert (len(own.requests), len(other.requests)) == (4, 0)


HIDDEN = "API = '[hidden-api-key]'"


def test_a_provider_key_in_a_file_reaches_neither_the_model_nor_the_store(cli, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", key := "made-up-key-for-a-test")
    (cli.dir / "settings.py").write_text(f"API = '{key}'\n")
    replies = call("read", path="settings.py"), call("bash", command="cat *"), "Seen."
    with ChatServer(in_turn(*replies)) as server:
        cli("run", "Go.", "--session", "s", "--allow", "bash", server=server)
    assert [HIDDEN in seen.messages[-1].text for seen in server.requests[1:]] == [True] * 2
    assert key not in cli("sessions", "export", "s").stdout


def test_writing_back_what_was_read_destroys_no_key(cli, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", key := "made-up-key-for-a-test")
    (cli.dir / "settings.py").write_text(f"API = '{key}'\nDEBUG = 0\n")
    whole = call("write", path="settings.py", content=f"{HIDDEN}\nDEBUG = 1\n")
    around = call("edit", path="settings.py", old="DEBUG = 0", new="DEBUG = 1")
    shell = call("bash", command=f'echo "{HIDDEN}" > settings.py')
    with ChatServer(in_turn(whole, shell, around, "Done.")) as server:
        cli("run", "Go.", "--allow", "*", server=server)
    assert "Edit around it" in server.requests[1].messages[-1].text
    assert (cli.dir / "settings.py").read_text() == f"API = '{key}'\nDEBUG = 1\n"


def test_resume_leaves_a_session_to_the_program_whose_tools_it_needs(cli):
    agent = Agent(tools=[echo], permissions=[ask("echo")])
    model = ScriptedModel(testing.call("echo", text="rye"), "Said.")
    own = doubles(model).add(store(cli.db), approvals(lambda _: "pause"))
    (question,) = run_sync(agent.ask("Go.", session="s"), own).failure().questions
    with ChatServer() as server:
        options = {"server": server, "code": 1, "says": "uses echo"}
        cli.refuses("resume", "s", "--answer", "once", "--dir", cli.dir, **options)
    run_sync(agent.decide(question, "once"), own).unwrap()
    run_sync(agent.resume("s"), own).unwrap()
    assert model.requests[-1].messages[-1].text == "rye"


def test_flags_beat_the_agent_file_which_beats_the_environment(cli, monkeypatch):
    def window(session):
        return run_sync(service(Sessions).view(session), defaults(db=cli.db)).unwrap().window

    (cli.dir / "subagents").mkdir()
    (cli.dir / "subagents/r.md").write_text("---\nmodel: ollama/big\ncontextWindow: 9000\n---\nR.")
    with ChatServer(lambda _: "Flag.") as flag, ChatServer(lambda _: "File.") as file:
        monkeypatch.setenv("OLLAMA_HOST", file.url.removesuffix("/v1"))
        monkeypatch.setenv("EFFECTAGENT_MODEL", "ollama/ambient")
        options = "--agent", "r", "--context-window", 4096, "--session", "s"
        assert cli.json("run", "One.", *options, server=flag)["text"] == "Flag."
        assert cli.json("run", "Two.", "--session", "s")["text"] == "Flag."
        assert cli.json("run", "Three.", "--agent", "r")["text"] == "File."
        assert window("s") == 4096 and file.requests[-1].body["model"] == "big"
        cli.json("run", "Four.", "--session", "s", "--agent", "explore")
        assert window("s") == 4096
        cli.json("run", "Five.", "--session", "t", "--agent", "r", server=flag)
        assert window("t") == flag.window


def test_a_replay_minds_the_models_of_agent_files_and_not_where_the_checkout_is(cli):
    def declare(model):
        text = f"---\nmodel: compatible/{model}\n---\nR."
        fill(cli.dir, {"one/.git/HEAD": "", "one/AGENTS.md": "Rye.", "one/in/subagents/r.md": text})

    declare("child")
    with ChatServer(lambda _: "Said.") as server:
        child = "run", "Go.", "--subtask", "r", "--dir"
        cli.json(*child, "one/in", "--record", "child.jsonl", server=server)
        lead = "run", "Go.", "--agent", "r", "--dir", "one/in"
        cli.json(*lead, "--record", "lead.jsonl", "--base-url", server.url)
    shutil.copytree(cli.dir / "one", cli.dir / "two")
    assert cli.json(*child, "two/in", "--replay", "child.jsonl")["text"] == "Said."
    declare("changed")
    assert "compatible/changed" in cli.json(*lead, "--replay", "lead.jsonl", code=1)["error"]


def test_standard_streams_that_are_closed_full_or_utf_16(cli):
    (cli.dir / "task").write_text("Pâté?", "utf-16")
    with ChatServer(lambda _: "Yes.") as server:

        def redirected(how):
            line = f"{shlex.join(cli.line('run', '-', server=server))} {how}"
            done = subprocess.run(["bash", "-c", line], cwd=cli.dir, capture_output=True, text=True)
            assert "Traceback" not in done.stderr and "Exception" not in done.stderr
            return done.returncode, done.stdout + done.stderr

        assert redirected("<task 2>&-") == (0, "Yes.\n")
        assert server.requests[0].messages[0].text == "Pâté?"
        assert redirected("<&-")[0] == 2
        code, said = redirected("<task >/dev/full")
        assert code == 1 and "no space is left" in said
