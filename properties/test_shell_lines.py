"""What we say a line runs, against what the real bash runs. No program is on its PATH."""

import random
import shutil
import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st

from effectagent.coding.tools.shell_commands import Command, Line

SPY = """FUNCNEST=3
command_not_found_handle() { printf %s "$1" > "$LOG/$BASHPID"; }
"""
SHAPES = [
    *("@; @", "@ && @", "@ || @", "@ | @", "@ |& @", "@\n@", "@ & wait", "( @ )", "{ @; }", "! @"),
    *("aa $(@)", 'aa "$(@)"', "aa `@`", 'aa "`@`"', "aa '@'", "aa $'@'", 'aa "@"', "aa # @"),
    *("aa ${v:-$(@)}", 'aa "${v:-`@`}"', "aa ${PWD#$(@)}", "aa $((1 + $(@)))", "v=$(@) bb"),
    *("v=(1 $(@))", "if @; then @; else @; fi", "for v in 1 $(@); do @; done", "time @"),
    *("case 1 in 2|3) @;; (*) @;; esac", "[[ -n $(@) && ( a < b ) ]]", "fn() { @; }; fn"),
    *("aa <<E\n  $(@)\nE\n@", "aa <<'E'\n@\nE\n@", "aa <<-E | bb\n\t`@`\n\tE\n@", "aa <<< $(@)"),
    *("@ > out", "@ 2>&1", ">> log @", "@ &> both", "eval '@'", "command @", "aa < <(@)"),
]
NOISE = [*"\\'\"`$(){}#;&|<>\n\t \r=-!E[]", "\\\n", "$(", "${", "$'", "<<", "))", ";;", " cc "]


def generate(rng, depth=3):
    if not depth or rng.random() < 0.2:
        return rng.choice(["aa", "bb x", "cc 'y z'", "\\dd", "e\\\ne", '"f"f'])
    first, *rest = rng.choice(SHAPES).split("@")
    return first + "".join(generate(rng, depth - 1) + part for part in rest)


def damage(rng, text):
    for _ in range(rng.randrange(4)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice([*NOISE, ""]) + text[at + rng.randrange(2) :]
    return text


def missed(text, folder):
    """The commands run and the files written that the analysis did not foresee."""
    line = Line(text)
    commands = [part for part in line.parts if isinstance(part, Command)]
    if not line.parsed or any(command.hidden for command in commands):
        return None
    work, log, spy = folder / "work", folder / "ran", folder / "spy"
    work.mkdir(parents=True)
    log.mkdir()
    spy.write_text(SPY)
    env = {"PATH": str(folder / "none"), "LOG": str(log), "BASH_ENV": str(spy)}
    bash = [shutil.which("bash"), "--norc", "-c", "--", text]
    subprocess.run(bash, cwd=work, env=env, input=b"", capture_output=True, timeout=60)
    ran = {path.read_bytes().decode() for path in log.iterdir()}
    # `time` is a keyword in some places and a program with options in others.
    ran = {name for name in ran if name != "time" and not name.startswith("-")}
    targets = [part.target for part in line.parts if not isinstance(part, Command)]
    written = {path.name for path in work.iterdir()} if all(t.known for t in targets) else set()
    return (ran - {c.plain[0] for c in commands if c.plain}) | written - {t.value for t in targets}


def test_bash_does_nothing_that_was_not_foreseen(tmp_path):
    compared = 0
    for seed in range(600):
        rng = random.Random(seed)
        text = damage(rng, generate(rng))
        surprises = missed(text, tmp_path / str(seed))
        assert not surprises, text
        compared += surprises is not None
    assert compared > 300


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(NOISE + SHAPES) | st.text(max_size=3)).map("".join))
def test_any_text_gets_an_analysis(text):
    line = Line(text)
    assert all(part.text for part in line.parts if isinstance(part, Command))
