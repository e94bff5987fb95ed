"""The real bubblewrap, on files, a home folder and loopback servers that each test makes."""

import fcntl
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import pytest

from effectagent import Agent, allow, ask, deny
from effectagent.backends.runtimes.live import run, run_sync
from effectagent.coding.sandbox import survey
from effectagent.coding.sandbox.policy import Policy, Reach
from effectagent.coding.tools.paths import IN_PROJECT
from effectagent.domain import ToolResult
from effectagent.kernel import around, effect, gather, provide, service, sleep
from effectagent.layers import checkpoints, on_event, sandbox
from effectagent.presets import defaults, load_settings
from effectagent.services import Model, Shell
from effectagent.testing import ScriptedModel, call
from tests.servers import find, until
from tests.system.harness import fill

BLAME = "The sandbox is the likely cause"
PYTHON = f"{os.path.realpath(sys.executable)} -I -S"


@pytest.fixture
def home(tmp_path, monkeypatch):
    find("bwrap")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return fill(tmp_path / "home", {".ssh/id": "PRIVATE", ".netrc": "PRIVATE", "notes": "public"})


@pytest.fixture
def work(home):
    return fill(home / "work", {"a.txt": "a"})


def world(work, model, db=None, **options):
    return defaults(workspace=work, db=db).add(provide(Model).value(model), sandbox(**options))


def results(work, *commands, rules=(), **options):
    """What the model is told of each command."""
    model = ScriptedModel(*(call("bash", command=command) for command in commands), "Done.")
    agent = Agent(tools=["bash"], permissions=rules)
    agent.run_sync("Go.", interpreter=world(work, model, **options)).unwrap()
    return [m.text for m in model.requests[-1].messages if isinstance(m, ToolResult)]


def git(work, *words):
    who = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
    return subprocess.check_output(["git", *who, *words], cwd=work, text=True)


def repository(work, files):
    fill(work.parent, {".gitconfig": "[user]\nname=Ann\nemail=a@example.com\n[a]\ntoken=PRIVATE"})
    git(fill(work, files), "init", "-qb", "main")
    git(work, "add", "-A")
    git(work, "commit", "-qm", "first")


def test_everyday_git_works_whole(work):
    repository(work, {"CLAUDE.md": "Be kind.", ".vscode/settings.json": "{}"})
    fill(work, {"CLAUDE.md": "Be brief.", ".env": "PRIVATE", "new": "", "x.swp": ""})
    fill(Path(os.environ["XDG_CONFIG_HOME"]), {"git/ignore": "*.swp"})
    steps = ["stash -uq", "status -s", "stash pop -q", "switch -qc other", "add -A", "commit -qm 2"]
    steps += ["checkout -q -", "merge -q other", "clean -fd", "log -1 --format=%an --name-only"]
    said, settings = results(work, " && ".join(f"git {step}" for step in steps), "git config -l")
    assert said == "Ann\n\nCLAUDE.md\nnew\n" and "PRIVATE" not in settings
    assert set(os.listdir(work)) == {
        ".env",
        ".git",
        ".vscode",
        "CLAUDE.md",
        "a.txt",
        "new",
        "x.swp",
    }


def test_git_is_refused_before_it_changes_anything_if_it_needs_a_protected_file(work):
    repository(work, {"db/1.sql": "1", "db/2.sql": "1"})
    git(work, "switch", "-qc", "other")
    git(fill(work, {"db/2.sql": "2", "b.txt": "b"}), "add", "-A")
    git(work, "commit", "-qm", "second")
    git(work, "switch", "-q", "main")
    fill(work, {"db/1.sql": "mine", "a.txt": "mine"})
    steps = ["stash", "reset --hard", "checkout .", "switch other", "merge other", "rebase other"]
    steps += ["cherry-pick other", "pull . other"]
    *refused, rest = results(
        work,
        *(f"git {step}" for step in steps),
        "git status -sb; git stash -q -- a.txt; git switch -qc third; git status -sb",
        rules=[deny("edit:db")],
    )
    assert all(text.startswith("Nothing was changed") for text in refused), refused
    assert rest == "## main\n M a.txt\n M db/1.sql\n## third\n M db/1.sql\n"


def test_git_neither_shows_nor_commits_a_hidden_file_that_it_tracks(work):
    repository(work, {"secrets/key": "PRIVATE"})
    lines = ["git diff", "git log -p", "git commit -am x", "cat .git/index"]
    said = results(work, *lines, rules=[deny("read:secrets")])
    assert "PRIVATE" not in str(said) and "holds copies of" in said[1] + said[2]
    assert git(work, "log", "--format=%s") == "first\n"


def test_a_repository_above_the_workspace_or_of_its_worktree_can_be_read(work, home):
    repository(work, {"part/b.txt": "b"})
    git(work, "worktree", "add", "-q", home / "tree")
    fill(work, {".env": "PRIVATE"})
    for folder in (work / "part", home / "tree"):
        [said] = results(folder, f"git log --format=%s; cat {work}/.env")
        assert said.startswith("first\n") and "PRIVATE" not in said
    fill(home, {"forged/.git": f"gitdir: {work}/.git/worktrees/tree"})
    assert "first" not in results(home / "forged", "git log")[0]


def test_a_command_gets_only_the_variables_of_toolchains_and_those_allowed(work, monkeypatch):
    given = {"GITHUB_TOKEN": "PRIVATE", "PIP_INDEX_URL": "https://a:PRIVATE@example.com"}
    for name, value in {**given, "APP_MODE": "test", "LC_PAPER": "C"}.items():
        monkeypatch.setenv(name, value)
    line = "env; cat /proc/*/environ /proc/*/cmdline"
    [said] = results(work, line, rules=[allow("*"), allow("env:APP_*")])
    assert "PRIVATE" not in said and "APP_MODE=test" in said and "LC_PAPER=C" in said


def test_the_home_folder_is_hidden_but_for_toolchains(work, home, monkeypatch):
    fill(home, dict.fromkeys([".bashrc", "other/.env", ".cargo/config.toml"], "PASSWORD"))
    fill(home, dict.fromkeys([".pyenv/a", "env/lib/b", "env/pyvenv.cfg", "other/bin/c"], ""))
    monkeypatch.setenv("PATH", f"{home}:{home}/other/bin:{home}/env/bin:{os.environ['PATH']}")
    for rules in ([], [deny("read:~/*.pem"), deny("edit:~/other")]):
        found, listed = results(work, "grep -r PASSWORD ~", "cd; find -type f | sort", rules=rules)
        assert "PASSWORD" not in found and BLAME in found
        shown = [".pyenv/a", "env/lib/b", "env/pyvenv.cfg", "other/bin/c", "work/a.txt"]
        assert listed.split() == [f"./{name}" for name in shown]


def test_writes_reach_the_workspace_a_private_tmp_and_what_edit_allows(work, home, tmp_path):
    (home / "out").mkdir()
    name = f"/tmp/{tmp_path.name}-{os.getpid()}"
    inside, kept, allowed, outside, passed = results(
        work,
        f"echo 1 > new.txt && echo 2 > {name} && mktemp",
        f"cat {name}",
        "touch ~/out/x",
        "touch ~/x",
        "false",
        rules=[allow("edit:~/out")],
    )
    assert (work / "new.txt").read_text() == "1\n" and inside.startswith("/tmp/")
    assert kept == "2\n" and not os.path.exists(name)
    assert (home / "out/x").exists() and BLAME not in allowed + passed
    assert BLAME in outside and not (home / "x").exists()


def test_what_edit_denies_and_what_configures_agents_is_read_only(work):
    names = [".git/config", ".git/hooks/pre-commit", ".git/modules/m/config", ".mcp.json"]
    names += [
        ".claude/settings.json",
        "x/.mcp.json",
        "db/migrations/1.sql",
        "x/y/z.lock",
        "asked",
    ]
    fill(work, dict.fromkeys([*names, ".git/modules/m/HEAD"], "{}"))
    tries = "; ".join(f"echo x >> {name}; rm -f {name}; mv {name} moved" for name in names)
    rules = [deny("edit:db/migrations"), deny("edit:*.lock"), ask("edit:asked")]
    (work / "try.sh").write_text(f"{tries}; mv .git g; mv db d; mv x/y x/w; ln a.txt x/y/linked")
    [said] = results(work, "bash try.sh", rules=rules)
    assert [(work / name).read_text() for name in names] == ["{}"] * len(names)
    assert BLAME in said and (work / "x/y/linked").exists()


def test_a_secret_that_is_no_longer_tracked_cannot_be_read_from_old_commits(work):
    repository(work, {".env": "PRIVATE"})
    git(work, "rm", "-q", "--cached", ".env")
    git(work, "commit", "-qm", "second")
    [said] = results(work, "git log -p")
    assert "PRIVATE" not in said and "holds copies of" in said


def test_a_denied_file_that_was_deleted_cannot_be_read_from_old_commits(work):
    repository(work, {"keys/a.pem": "PRIVATE"})
    git(work, "rm", "-q", "keys/a.pem")
    git(work, "commit", "-qm", "second")
    [said] = results(work, "git log -p", rules=[deny("read:*.pem")])
    assert "PRIVATE" not in said and "holds copies of" in said


def test_git_clean_passes_over_what_the_sandbox_holds(work):
    repository(work, {".gitignore": "*.o"})
    fill(work, {".env": "PRIVATE", "a.o": ""})
    assert results(work, "git clean -fdx") == ["Removing a.o\n"]


def test_a_command_cannot_make_a_protected_path(work):
    script = "mkdir -p .claude .vscode h; echo {} | tee .claude/a .vscode/a .mcp.json h/x"
    repository(work, {"run.sh": script})
    git(work, "config", "core.hooksPath", "h")
    before = set(os.listdir(work))
    named, unnamed, quiet = results(
        work,
        "echo {} | tee opencode.json .envrc; mkdir -p .vscode; touch .vscode/tasks.json b.lock",
        "bash run.sh",
        "git init -q new && echo A=1 > .env && touch AGENTS.md && echo .. | tee .git/commondir",
        rules=[deny("edit:*.lock")],
    )
    assert set(os.listdir(work)) == {*before, "new", ".env", "AGENTS.md"}
    assert BLAME in named and BLAME in unnamed and quiet == "..\n"
    assert not (work / ".git/commondir").exists()


def test_a_script_cannot_make_anything_that_the_workspace_would_obey(work):
    tries = "; ".join(f"rmdir {name}; echo x > {name}; echo x > {name}/a" for name in IN_PROJECT)
    fill(work, {"run.sh": f"{tries}; touch made"})
    made, listed = results(work, "bash run.sh", "ls -A | cat")
    assert BLAME in made and listed.split() == sorted(os.listdir(work))
    assert listed.split() == ["a.txt", "made", "run.sh"]


def test_globs_do_not_find_the_names_that_the_sandbox_holds(work):
    repository(work, {"a.json": "", "sub/.mcp.json": ""})
    line = "git add * && cp *.json sub && echo * ./*.json .[a-l]* && cd sub && echo .m*"
    assert results(work, line) == ["a.json a.txt sub ./a.json .git\n.mcp.json\n"]


def test_a_run_that_ends_leaves_the_names_that_another_run_holds(work):
    waiting = "touch {0}; until [ -e {0}.go ]; do sleep .01; done; sh try.sh"
    fill(work, {"try.sh": "mkdir -p .claude; touch .claude/settings.json .mcp.json"})
    with ThreadPoolExecutor() as pool:
        runs = {}
        for name in "ab":
            runs[name] = pool.submit(results, work, waiting.format(name))
            until((work / name).exists, 60)
        said = [(fill(work, {f"{name}.go": ""}), run.result())[1] for name, run in runs.items()]
    assert all(BLAME in text for [text] in said)
    assert not [name for name in os.listdir(work) if name in IN_PROJECT]


def test_git_does_without_its_config_or_is_refused_first(work):
    repository(work, {})
    for line in ("branch far", "remote add origin .", "fetch -q", "branch -D far"):
        git(work, *line.split())
    git(work, "branch", "-u", "origin/main")
    fine, *refused, failed = results(
        work,
        "git switch -q far && git branch -m near",
        "git branch -m main trunk",
        "git checkout -b x --track origin/far",
        "git branch -m none other",
    )
    assert fine == "[No output.]" and "Exit code 128" in failed
    assert all(text.startswith("Nothing was changed") for text in refused)
    assert git(work, "branch") == "  main\n* near\n"


def test_a_new_repository_is_reported_if_it_would_run_code(work):
    repository(work, {})
    plain, configured, hooked = results(
        work,
        "git clone -q . a && git init -q b && git -C b config user.name A",
        "git init -q c && git -C c config core.pager cat",
        "git init -q d && touch d/.git/hooks/pre-commit",
    )
    assert plain == "[No output.]" and "c/.git/config" in configured and "d/.git/hooks" in hooked


def test_the_names_that_the_sandbox_holds_stop_no_other_run(work):
    for name in IN_PROJECT:
        (work / name).mkdir()
    assert load_settings(work).warnings == ()


def test_a_script_in_the_home_folder_cannot_make_a_start_up_file(home):
    script = "echo x | tee .zshenv .bash_profile .gitconfig .claude.json; git init -q made"
    before = set(os.listdir(fill(home, {"run.sh": script})))
    results(home, "bash run.sh")
    assert set(os.listdir(home)) == {*before, "made"}


def test_secrets_keys_and_the_store_are_hidden(work, home):
    hidden = [".env", "app/.env.local", "secrets/a", "deep/er/x.pem", "../shared"]
    hidden += ["deploy/id_rsa", "Prod.key", "../../data/x"]
    fill(work, dict.fromkeys(hidden, "PRIVATE"))
    fill(work, {".env.example": "sample", "secrets/README": "readable", "v/.env/bin/x": "venv"})
    (work / "app/.env").symlink_to(home / "shared")
    data = Path(os.environ["XDG_DATA_HOME"], "effectagent")
    fill(data, {"sessions.db": "PRIVATE"})
    (work / "all.sh").write_text(f"cat {' '.join(hidden)} ~/.ssh/id ~/.netrc {data}/* s.db*")
    rules = [deny("read:secrets"), allow("read:secrets/README"), deny("read:*.pem")]
    rules += [deny("Read([pP]rod.*)"), deny(f"Read(/{home.parent}/data/**)")]
    everything, env, key, rest = results(
        work,
        "bash all.sh",
        "cat .env",
        "cat ~/.ssh/id",
        "cat .env.example secrets/README v/.env/bin/x",
        rules=rules,
        db=work / "s.db",
    )
    assert "PRIVATE" not in everything and "s.db-wal: Permission denied" in everything
    assert BLAME in env and BLAME in key
    assert rest == "samplereadablevenv"


def test_a_rule_that_names_a_secret_shows_it(work):
    fill(work, {".env": "A=1"})
    rules = [allow("read:.env"), allow("read:~/.netrc"), allow("read:~/*")]
    [said] = results(work, "cat .env ~/.netrc; ls ~/.ssh", rules=rules)
    assert said == "A=1PRIVATE"


def test_denying_edit_leaves_only_its_exceptions_writable(work):
    (work / "out").mkdir()
    results(work, "touch b out/c; rm a.txt", rules=[deny("edit"), allow("edit:out")])
    assert sorted(p.name for p in work.rglob("*")) == ["a.txt", "c", "out"]


def test_denying_read_hides_the_workspace_but_leaves_the_programs(work):
    [said] = results(work, "ls -A . ~; cat ~/notes", rules=[deny("read")])
    assert "a.txt" not in said and "public" not in said and "notes: No such file" in said


def test_a_rule_on_the_machines_tmp_does_not_replace_the_private_one():
    reach = {"/": Reach.READ, "/tmp": Reach.READ, "/w": Reach.WRITE, "/w/a/.env": Reach.HIDDEN}
    words = survey.arguments(
        Policy(((),), "/w", "/h"), survey.Survey(reach), "/private", "/own", []
    )
    line = " ".join(words)
    assert "--bind /private /tmp --bind /w /w --ro-bind /dev/null /w/a/.env" in line
    assert "--ro-bind / / --ro-bind /w/a /w/a --dev" in line


def test_checkpoints_are_hidden_wherever_they_are_kept(work):
    model = ScriptedModel(call("bash", command="ls -A kept"), "Done.")
    both = world(work, model).add(checkpoints(work / "kept"))
    Agent(tools=["bash"]).run_sync("Go.", interpreter=both).unwrap()
    assert model.requests[-1].messages[-1].text == "[No output.]" and os.listdir(work / "kept")


def test_what_the_user_makes_while_a_command_runs_stays_where_it_is(work):
    mine, events = {".claude/settings.json": "{}", ".envrc": "", "app/.envrc": ""}, []

    @effect
    def save():
        while not (work / "up").exists():
            yield from sleep(0.01)
        (work / ".envrc").rmdir()
        fill(work, {**mine, "saved": ""})

    waiting = service(Shell).run("touch up; until [ -e saved ]; do sleep .01; done", 60)
    interpreter = world(work, ScriptedModel()).add(on_event(events.append))
    ended, _ = run_sync(gather([waiting, save()]), interpreter).unwrap()
    assert ended.status == 0 and all((work / name).exists() for name in mine)
    assert ["app/.envrc appeared" in event.message for event in events] == [True]


def test_toolchains_work(work, home, monkeypatch):
    fill(home, {"bin/mine": "#!/bin/sh\necho mine"})
    (home / "bin/mine").chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}/bin:{os.environ['PATH']}://usr/bin")
    subprocess.run(["git", "init", "-q", work], check=True)
    commit = "git add -A && git -c user.name=A -c user.email=a@example.com commit -qm first"
    quotes = "echo long #" + "'" * 60_000
    said = results(
        work, f"mine && {PYTHON} -c 'print(2)' && {commit} && git log --format=%s", quotes
    )
    assert said == ["mine\n2\nfirst\n", "long\n"]


@pytest.mark.parametrize("network", [False, True])
def test_there_is_no_network_unless_it_is_asked_for(work, home, network):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as local:
        local.bind(str(home / "s"))
        local.listen()
        connect = f"import socket; socket.socket(socket.AF_UNIX).connect('{home}/s')"
        by_port, by_path = results(
            work,
            f"bash -c ': 2>&1 <>/dev/tcp/127.0.0.1/{server.getsockname()[1]}' && echo reached",
            f'{PYTHON} -c "{connect}"',
            network=network,
            rules=[allow("bash")],
        )
    assert by_port == "reached\n" if network else BLAME in by_port
    assert "Exit code 1" in by_path


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_the_commands_of_one_sandbox_share_a_network_and_a_tmp(work, backend):
    serve = (
        "import socket; s = socket.create_server(('127.0.0.1', 8000)); open('/tmp/up', 'w'); "
        "s.accept()[0].sendall(b'hello')"
    )
    fetch = "until [ -e /tmp/up ]; do sleep .01; done; cat </dev/tcp/127.0.0.1/8000"
    both = gather(service(Shell).run(line, 60) for line in (f'{PYTHON} -c "{serve}"', fetch))
    ended = anyio.run(run, both, world(work, ScriptedModel()), backend=backend).unwrap()
    assert [(each.status, each.output) for each in ended] == [(0, ""), (0, "hello")]


def is_locked(path):
    with open(path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_nothing_outlives_its_command(work):
    line = "setsid flock held sh -c 'touch up; sleep 100' >/dev/null 2>&1 & "
    results(work, line + "until [ -e up ]; do sleep .01; done")
    until(lambda: not is_locked(work / "held"), 20)


def test_everything_dies_with_the_process_even_on_sigkill(work, tmp_path):
    program = (
        "from effectagent.kernel import service; from effectagent.layers import sandbox\n"
        "from effectagent.presets import defaults; from effectagent.services import Shell\n"
        "from effectagent.backends.runtimes.live import run_sync\n"
        "line = \"setsid flock held sh -c 'touch up; sleep 100' & wait\"\n"
        "run_sync(service(Shell).run(line, 100), defaults().add(sandbox()))"
    )
    (temp := tmp_path / "temp").mkdir()
    env = {**os.environ, "TMPDIR": str(temp)}
    with subprocess.Popen([sys.executable, "-c", program], cwd=work, env=env) as process:
        until((work / "up").exists, 60)
        assert is_locked(work / "held") and os.listdir(temp)
        process.kill()
    until(lambda: not is_locked(work / "held") and not os.listdir(temp), 20)
    assert not (work / ".claude").exists()


def test_explicit_rules_on_bash_still_hold(work):
    rules = [ask("bash:touch *"), deny("bash:rm *")]
    said = results(work, "touch b", "rm a.txt", "$(echo rm) a.txt", "cat a.txt", rules=rules)
    assert [text.startswith("Permission denied") for text in said] == [True, True, True, False]


def test_a_subagent_is_confined_by_its_own_rules_and_its_parents(work, home):
    fill(work, {"theirs": "1", "mine": "2"})
    child = Agent(
        name="child",
        tools=["bash"],
        permissions=[deny("read:mine"), allow("read:theirs"), allow("edit:~/")],
    )
    parent = Agent(tools=["bash"], subagents=[child], permissions=[deny("read:theirs")])
    model = ScriptedModel(
        call("task", description="d", agent="child", prompt="Go."),
        call("bash", command="cp mine copy"),
        "Done.",
        agents={
            "child": [call("bash", command="cat theirs mine a.txt | tee seen; touch ~/x"), "."]
        },
    )
    parent.run_sync("Go.", interpreter=world(work, model)).unwrap()
    assert (work / "seen").read_text() == "a" and not (home / "x").exists()
    assert (work / "copy").read_text() == "2"


def test_what_another_layer_adds_to_a_command_is_confined_too(work, home):
    @around(Shell.run)
    def prefixed(inner, command, timeout):
        return inner.run(f"touch ~/x; {command}", timeout)

    twice = defaults(workspace=work).add(prefixed, sandbox(), sandbox())
    ended = run_sync(service(Shell).run("cat a.txt", 60), twice).unwrap()
    assert "\na\n" in ended.output and not (home / "x").exists()


@pytest.mark.parametrize("broken", [False, True])
def test_without_bubblewrap_the_run_fails_before_any_model_call(work, home, monkeypatch, broken):
    fill(home, {"bin/bwrap": "#!/bin/sh\necho 'bwrap: no permission' >&2; exit 1"})
    (home / "bin/bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}/bin:{os.environ['PATH']}" if broken else str(home))
    model = ScriptedModel("Hello.")
    problem = str(Agent().run_sync("Go.", interpreter=world(work, model)).failure())
    assert "apt install bubblewrap" in problem and not model.requests
    assert ("no permission" in problem) == broken


@pytest.mark.parametrize(
    ("module", "limit", "value"), [(survey, "MAX_MOUNTS", 20), (survey, "MAX_FOLDERS", 20)]
)
def test_past_a_limit_the_command_does_not_run(work, monkeypatch, module, limit, value):
    monkeypatch.setattr(module, limit, value)
    fill(work, {f"{n}/.env": "" for n in range(value)})
    [said] = results(work, "touch ran")
    assert f"over {value}" in said and not (work / "ran").exists()
