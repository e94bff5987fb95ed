"""These lines are judged, and never run."""

import json
import subprocess

import pytest

from effectagent import Agent, run_pure
from effectagent.backends.runtimes.live import run_sync
from effectagent.coding.tools.bash import bash
from effectagent.domain.permissions import allow, ask, deny
from effectagent.layers import approvals
from effectagent.testing import ScriptedModel, ScriptedShell, call, doubles
from tests.system.harness import context, fill, judge, local

ONLY_GIT = [
    "git",
    "git  status",
    "git status && git diff | git apply; git log &",
    "git commit -m 'a; rm x' -m \"b && \\$(rm x)\" # rm x",
    "git log $(git merge-base a b)..HEAD \\\n  --oneline",
    "git status 2>&1 >/dev/null </dev/null 3>&-",
    "git commit -F - <<'END'\n$(rm x)\nEND",
    "if git diff; then (git stash); else ! git pull; fi",
    'for f in *.py; do git add "${f%.py}" ${HOME:-x} $((1 + 2)); done',
    "git apply < <(git diff)",
]
WITH_RM = [
    *(f"git status {joint} rm x" for joint in (";", "&&", "||", "|", "|&", "&", "\n")),
    "git log $(rm x)",
    'git log "a $(echo "$(rm x)")"',
    "git log `rm x`",
    "git log `git log \\`rm x\\``",
    "git log `git log` `rm x`",
    "git log `git log \\\\\n;rm x`",
    "git diff <(rm x)",
    "git log > >(rm x)",
    "git log ${a:-`rm x`}",
    "git log ${a#$(rm x)}",
    "git log $((1 + $(rm x)))",
    "git log <<< $(rm x)",
    "git log <<E\n  $(rm x)\nE",
    "git log <<E\n`rm x`\nE",
    "git log <<E; rm x\ntext\nE",
    "git log <<E\nE\\\n\nrm x\nE",
    "git log\n\\rm x",
    "git log $'\\\\'; rm x #'",
    "git log a#b; rm x",
    "git log # \\\nrm x",
    "git log \r# ; rm x",
    "A=$(rm x) git log",
    "A=(1 $(rm x))",
    "(rm x)",
    "{ rm x; }",
    "git() { rm x; }; git",
    "function f { rm x; }",
    "while git log; do rm x; done",
    "case a in (a|b) git log;; *) rm x;; esac",
    "[[ -n $(rm x) ]]",
    "time -p rm x",
    ">/dev/null rm x",
    *("/bin/rm x", "'rm' x", 'r""m x', "r\\\nm x", "rm\tx", "A=1 rm x", "$'rm' x", "rm"),
    *("env -i -u B A=1 rm x", "sudo -u root -- rm x", "command rm x", "exec rm x", "nohup rm x"),
    *("timeout -s KILL 5 nice -n5 rm x", "xargs -0 -I {} rm {}", "find . -exec rm {} \\;"),
    *("sh -c 'git log; rm x'", 'bash -euo pipefail -lc "rm $x"', "eval rm x", "trap 'rm x' EXIT"),
]
MORE_THAN_GIT = [
    "gitk",
    "./git log",
    "GIT_PAGER=less git log",
    "PATH=.; git log",
    "for PATH in .; do git log; done",
    "git log ${PATH:=.}",
    "git log {PATH}>/dev/null",
    "git log $((_))",
    "git log ${_@P}",
    "git log ${!_}",
    "git log ${a[_]}",
    "git log ${a:_}",
    "git() { git; }",
    "sudo git log",
    *("time GIT_PAGER=less git log", "nice time -o f git log", "timeout 5 env A=1 git log"),
    *(f"git log {to} f" for to in (">", ">>", ">|", "&>", "&>>", ">&", "2>", "<", "<>")),
]
OUT_OF_SIGHT = ["$cmd x", "{rm,x}", "/bin/r? x", "echo rm x | sh", 'eval "$cmd"', "env -S'rm x'"]
ORDINARY = [
    "python3 - <<'EOF' 2>&1 | tail -5\nprint('it(s')\nEOF",
    'cat > a.txt <<EOF && cat <<-END\n"$HOME" it\'s\nEOF\n\tb\n\tEND',
    "git commit -m \"$(cat <<'EOF'\nFix it's (really)\nEOF\n)\"",
    "cd /tmp && echo $? a=b == ~ $ > ../out 2> .env < /etc/hosts",
    'export A=1; "$PYTHON" -m pytest; eval "$(ssh-agent)"; source venv/bin/activate',
    "for ((i = 0; i < 3; i++)); do echo $((i * (i + 1))) ${a[i]} ${#a[@]}; done",
    "for i in {1..3}\ndo\n  echo $i # don't\ndone | sort",
    "while IFS= read -r l; do echo \"${l//$'\\t'/ }\"; done < <(ls)",
    '[[ $a =~ ^(x|y)+$ && ! -f "$b" ]] || [ \\( a = b \\) ]',
    "declare -A m=([a]=1 [b]=2); m[c]+=3",
    "awk '{print $1}' f | sed -e 's/a$/\\//' | grep \"a$\"",
    'case "$1" in\n  -h) echo "$(case a in a) ls;; esac)";;\n  *) ;;\nesac',
    'echo "${name:-it is}" ${x//\'"\'/} "${y:-(none)}"',
    "sleep 1 &\\\n  wait",
    "# nothing",
    'eval "$(' * 10 + "a" + ')"' * 10,
    *ONLY_GIT,
    *WITH_RM,
    *MORE_THAN_GIT,
    *OUT_OF_SIGHT,
]
UNPARSED = ["git log 'a", 'git log "a', "git log $(a", "git log )", "git log >", "git $(" * 9999]
UNPARSED += ["git log >& '$(rm x)'", "A=1 b[ #]=1; rm x", "git log $\\\n(rm x)"]


@pytest.mark.parametrize("command", ONLY_GIT)
def test_a_pattern_allows_lines_made_of_its_command(tmp_path, command):
    assert judge(bash, tmp_path, command=command) == "ask"
    assert judge(bash, tmp_path, allow("bash:git *"), command=command) == "allow"
    assert judge(bash, tmp_path, allow("bash"), deny("bash:rm *"), command=command) == "allow"


@pytest.mark.parametrize("command", WITH_RM + MORE_THAN_GIT + OUT_OF_SIGHT)
def test_nothing_rides_behind_an_allowed_command(tmp_path, command):
    assert judge(bash, tmp_path, allow("bash:git *"), command=command) == "ask"


@pytest.mark.parametrize("command", WITH_RM)
def test_a_denied_command_is_found_anywhere(tmp_path, command):
    assert judge(bash, tmp_path, allow("bash"), deny("bash:rm *"), command=command) == "deny"


@pytest.mark.parametrize("command", OUT_OF_SIGHT)
def test_a_command_out_of_sight_asks_if_it_could_be_a_denied_one(tmp_path, command):
    assert judge(bash, tmp_path, allow("bash"), deny("bash:rm *"), command=command) == "ask"


@pytest.mark.parametrize("command", ORDINARY)
def test_a_bare_allow_runs_whatever_can_be_parsed(tmp_path, command):
    assert judge(bash, tmp_path, allow("bash"), command=command) == "allow"
    assert judge(bash, tmp_path, deny("bash"), command=command) == "deny"


@pytest.mark.parametrize("command", UNPARSED, ids=lambda command: command[:20])
def test_what_cannot_be_parsed_asks(tmp_path, command):
    assert judge(bash, tmp_path, allow("bash"), command=command) == "ask"
    assert judge(bash, tmp_path, allow("bash"), allow("unparsed"), command=command) == "allow"


def test_a_denied_command_before_a_fault_is_still_denied(tmp_path):
    assert judge(bash, tmp_path, deny("bash:rm *"), command="rm x\ngit log 'a") == "deny"


@pytest.mark.parametrize("command", ["command -v rm", "sudo git rm x", "echo rm x", "rmdir x"])
def test_a_denial_catches_no_bystander(tmp_path, command):
    assert judge(bash, tmp_path, allow("bash"), deny("bash:rm *"), command=command) == "allow"


@pytest.mark.parametrize(
    ("command", "rule", "expected"),
    [
        ("echo > a", deny("edit"), "deny"),
        ("echo > a", ask("write"), "ask"),
        ("echo > /dev/null 2>&1", deny("edit"), "allow"),
        ("echo >> src/../'secrets'/a", deny("edit:secrets/*"), "deny"),
        ("echo > link/a", deny("edit:secrets/*"), "deny"),
        ("cd secrets && echo > a", deny("edit:secrets/*"), "deny"),
        ("cd src && echo > a", deny("edit:secrets/*"), "allow"),
        ("cd $d && echo > a", deny("edit:secrets/*"), "ask"),
        ("echo > $f", deny("edit:secrets/*"), "ask"),
        ("sh -c 'cat < secrets/a'", deny("read:secrets/*"), "deny"),
        ("echo $(< .env)", deny("secret"), "deny"),
    ],
)
def test_rules_on_paths_reach_redirections(tmp_path, command, rule, expected):
    (tmp_path / "link").symlink_to("secrets")
    assert judge(bash, tmp_path, allow("bash"), rule, command=command) == expected


@pytest.mark.parametrize(
    ("line", "other"),
    [
        ("cd build && rm -rf *", "rm -rf *"),
        ("rm -rf *", "cd build; rm -rf *"),
        ("python3 - <<END\nprint(1)\nEND", "python3 - <<END\nprint(2)\nEND"),
        ("echo ls | sh", "echo rm | sh"),
    ],
)
def test_always_covers_the_whole_line_that_was_shown_and_no_other(line, other):
    model = ScriptedModel(*(call("bash", command=each) for each in (line, line, other)))
    shell = ScriptedShell(lambda _: "Ran.")
    world = doubles(model, shell=shell).add(approvals(lambda _: "pause"))
    agent = Agent(tools=["bash"], permissions=[allow("bash:cd *"), allow("bash:echo *")])
    paused = run_pure(agent.ask("Go.", session="s"), world).failure()
    (question,) = paused.questions
    assert str(question) == f"bash {line}" and line in str(paused) and line in question.always
    run_pure(agent.decide(question, "always"), world).unwrap()
    assert str(run_pure(agent.resume("s"), world).failure().questions[0]) == f"bash {other}"
    assert shell.commands == [line, line]


def test_a_redirection_can_be_allowed_by_pattern(tmp_path):
    rules = allow("bash:echo *"), allow("bash:> out.txt")
    assert judge(bash, tmp_path, *rules, command="echo a >>out.txt") == "allow"


@pytest.mark.parametrize("command", [" ", "a\0b", "a" * 200_000], ids=["empty", "nul", "long"])
def test_a_command_that_cannot_start_is_refused_before_anyone_is_asked(tmp_path, command):
    needs = bash.needs(json.dumps({"command": command}), context())
    assert run_sync(needs, local(tmp_path)).failure().message.startswith("The command is")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("git $action origin", "ask"),
        ("echo push | xargs git", "ask"),
        ("git log $range *.py", "allow"),
        ("ls | xargs git add", "allow"),
        ("source $HOME/.cargo/env && bash build.sh $1", "allow"),
    ],
)
def test_an_argument_out_of_sight_asks_only_if_it_could_make_a_denied_command(
    tmp_path, command, expected
):
    assert judge(bash, tmp_path, allow("bash"), deny("bash:git push"), command=command) == expected


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("f=app/secrets/a; cat $f", "ask"),
        ('for f in app/*/*; do head "$f"; done', "ask"),
        ("cat `ls`", "ask"),
        ("cd $d && cat a", "ask"),
        ("find . -type f | xargs cat", "ask"),
        ("ls | xargs -I% cat %", "ask"),
        ("find . -exec grep x {} +", "ask"),
        ("grep -r x .", "ask"),
        ("grep -nR --include '*.py' x", "ask"),
        ("rg x", "ask"),
        ("cd app; rg -t py x", "ask"),
        ("tar cf - app", "ask"),
        ("cp -r a* /tmp/copy", "ask"),
        ("grep -r x src", "allow"),
        ('grep "$word" src/a', "allow"),
        ("ls | grep x", "allow"),
        ("cat src/* $HOME/notes", "allow"),
        ("cp src/a .", "allow"),
        ("rm $f; echo $f", "allow"),
    ],
)
def test_a_read_that_may_reach_a_denied_path_asks(tmp_path, command, expected):
    for name in ("app/secrets", "src"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "a").touch()
    assert judge(bash, tmp_path, allow("bash"), deny("read:secrets"), command=command) == expected
    assert judge(bash, tmp_path, allow("bash"), command=command) == "allow"


@pytest.mark.parametrize(
    ("command", "expected"),
    [("rm -r db", "ask"), ("rm $f", "ask"), ("mv a db", "allow"), ("grep -r x $d db", "allow")],
)
def test_a_change_that_may_reach_a_denied_path_asks(tmp_path, command, expected):
    (tmp_path / "db/migrations").mkdir(parents=True)
    rules = allow("bash"), deny("edit:db/migrations")
    assert judge(bash, tmp_path, *rules, command=command) == expected


@pytest.mark.parametrize("command", ["cat .env", "cat ~/.ssh/id_rsa", "cat .en*"])
def test_allowing_a_reader_does_not_open_a_key(tmp_path, command):
    (tmp_path / ".env").touch()
    assert judge(bash, tmp_path, allow("bash:cat *"), command=command) == "ask"
    assert judge(bash, tmp_path, allow("bash:cat *"), allow("secret"), command=command) == "allow"
    assert judge(bash, tmp_path, allow("bash"), command=command) == "allow"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("grep -r PASSWORD .", "ask"),
        ("grep -rn PASSWORD", "ask"),
        ("grep -R x a*", "ask"),
        ("grep -r --include '.e*' x .", "ask"),
        ("grep -r --exclude=*.py x .", "ask"),
        ("rg --hidden x", "ask"),
        ("rg -uu x app", "ask"),
        ("rg -g '**/.env' x", "ask"),
        ("tar cf - app", "ask"),
        ("grep -r x src", "allow"),
        ("grep x *", "allow"),
        ("grep -r --include=*.{py,js} x .", "allow"),
        ("grep -r --exclude='.env*' x .", "allow"),
        ("rg x", "allow"),
        ("rg -g '*.py' x .", "allow"),
    ],
)
def test_allowing_a_search_does_not_open_the_keys_in_a_folder(tmp_path, command, expected):
    fill(tmp_path, {"app/.env": "", "src/.env.example": "", "src/node_modules/a/.env": ""})
    rules = [allow(f"bash:{name} *") for name in ("grep", "rg", "tar")]
    assert judge(bash, tmp_path, *rules, command=command) == expected
    for lifted in ("secret", "read:app/.env", "bash"):
        assert judge(bash, tmp_path, *rules, allow(lifted), command=command) == "allow"


def commit(folder, files):
    who = "-c user.name=A -c user.email=a@example.com"
    for line in ("init -q", "add -A", f"{who} commit -qm more"):
        subprocess.run(["git", *line.split()], cwd=fill(folder, files), check=True)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    commit(folder, {"secrets/x": "", "src/a": "", ".gitignore": "local", "local": "", ".env": ""})
    return folder


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        *((f"git {it}", "deny") for it in ("show HEAD:secrets/x", "cat-file -p :0:secrets/x")),
        *((f"git {it}", "ask") for it in ("show", "log -p", "diff HEAD~", "grep x", "archive @")),
        *((f"git {it}", "ask") for it in ("-C src show", "stash show -p", "diff -- . ':!a'")),
        *((f"git {it}", "ask") for it in ("blame secrets/x", "show @ @:src/a", "diff -- sec*")),
        ("cd src && git --no-pager log --patch", "ask"),
        *((line, "ask") for line in ("dd if=secrets/x", "python3 -c \"open('secrets/x')\"")),
        *((f"git {it}", "allow") for it in ("status", "log --oneline", "add -u", "remote -v")),
        *((f"git {it}", "allow") for it in ("show HEAD:src/a", "diff -- src", "log -p -- src/a")),
        ("git commit -m 'Show no secrets'", "allow"),
        ("pytest -k secrets_test", "allow"),
    ],
)
def test_git_and_other_programs_do_not_pass_a_denied_read(repository, command, expected):
    assert (
        judge(bash, repository, allow("bash"), deny("read:secrets/**"), command=command) == expected
    )
    assert judge(bash, repository, allow("bash"), command=command) == "allow"


def test_git_asks_only_once_it_has_or_had_a_denied_file(tmp_path):
    def verdict(command="git log -p"):
        return judge(bash, tmp_path, allow("bash:git *"), deny("read:*.pem"), command=command)

    commit(tmp_path, {"a": "", ".gitignore": "local.pem", "local.pem": ""})
    assert (verdict(), verdict("git grep --no-index x")) == ("allow", "ask")
    assert verdict("git show HEAD:.env") == "ask"
    commit(tmp_path, {"old.pem": ""})
    (tmp_path / "old.pem").unlink()
    commit(tmp_path, {})
    assert verdict() == verdict() == "ask"
