"""A command that is denied must not run, however a line gets there. The real bash decides.

The denied program is a stub that only notes its arguments, and it runs in a temporary folder.
"""

import random
import shlex
import shutil
import subprocess

import pytest

from effectagent import allow, deny
from effectagent.coding.tools.bash import bash
from tests.system.harness import judge

PROGRAMS = "bash sh env xargs timeout nice nohup find flock stdbuf taskset chrt prlimit"
# Ways to write `zz push`.
CALLS = [
    *("zz push", "zz  'push' x", "z\\z pu''sh", "../bin/zz push", "A=1 zz push", "zz {push,x}"),
    *(
        "zz pus?",
        "zz $(echo push)",
        "zz $'\\x70ush'",
        "zz $none push",
        "$none zz push",
        "{zz,push}",
    ),
]
# In these, `@` stands for a command and `%` for the same as one quoted word.
SHAPES = [
    *(
        "@",
        "true; @",
        "env @",
        "env -i PATH=$PATH @",
        "env --un X @",
        "env -S %",
    ),
    *("timeout 9 @", "timeout --sig KILL 9 @", "t='9 env'; timeout $t @", "nice -5 @", "nohup @"),
    *("stdbuf -oL @", "flock lock @", "flock lock -c %", "taskset 1 @", "chrt -o 0 @", "exec -- @"),
    *("prlimit --core=0 @", "command -p true; command -- @", "builtin eval %"),
    *("sh -c %", "bash -ec %", "bash -c -- %", "bash -o errexit -c %", "bash -eo errexit -c %"),
    *("echo % | sh", "bash <(echo %)", "bash /dev/stdin <<< %", ". <(echo %)", "trap % EXIT"),
    *("source /dev/stdin <<< %", "echo % | xargs -d '\\n' sh -c", "echo % | xargs env", "xargs @"),
    *("echo % | xargs -I R sh -c R", "echo % | xargs -I{} sh -c {}", "find lock -exec @ ';'"),
    *("shopt -s expand_aliases; alias a=%\na", "mapfile -c 1 -C % <<< 1", "compgen -C % x"),
    *(
        "c=%; let 'a[$(eval $c)]'",
        "c=%; printf -v 'a[$(eval $c)]' 1",
        "c=%; [ -v 'a[$(eval $c)]' ]",
    ),
    *("c=%; read 'a[$(eval $c)]' <<< 1", "c=%; declare 'a[$(eval $c)]=1'", "c=%; f() { $c; }; f"),
    *(
        "c=%; v='a[$(eval $c)]'; echo $((v))",
        "c=%; v='$(eval $c)'; echo ${v@P}",
        "t=%; timeout 9 $t",
    ),
    *(
        "c=%; [[ 'a[$(eval $c)]' -eq 1 ]]",
        "c=%; PS4='$(eval $c)'; set -x; true",
        "t=9\\ %; timeout $t",
    ),
]
LINES = [
    *("echo push | xargs zz", "hash -p ../bin/zz a; a push", "find push -exec zz {} +"),
    "find ../bin -name zz -exec {} push ';'",
]


def shaped(shape, command):
    return "@P".join(
        "".join({"@": command, "%": shlex.quote(command)}.get(sign, sign) for sign in part)
        for part in shape.split("@P")
    )


@pytest.fixture(scope="module")
def pushes(tmp_path_factory):
    top = tmp_path_factory.mktemp("shell")
    programs, work, mark = top / "bin", top / "work", top / "pushed"
    programs.mkdir()
    work.mkdir()
    for name in filter(shutil.which, PROGRAMS.split()):
        (programs / name).symlink_to(shutil.which(name))
    (programs / "zz").write_text(f'#!/bin/sh\n[ "$1" = push ] && : > {mark}\n')
    (programs / "zz").chmod(0o755)
    for name in ("push", "lock"):
        (work / name).touch()

    def pushes(line):
        mark.unlink(missing_ok=True)
        command, env = [programs / "bash", "--norc", "-c", line], {"PATH": str(programs)}
        subprocess.run(command, cwd=work, env=env, input=b"", capture_output=True, timeout=60)
        return mark.exists()

    return pushes


def test_a_line_that_runs_a_denied_command_is_never_allowed(tmp_path, pushes):
    rng = random.Random(0)
    lines = [*LINES, *CALLS, *(shaped(shape, CALLS[0]) for shape in SHAPES)]
    for _ in range(100):
        outer, inner = rng.sample(SHAPES, 2)
        lines.append(
            shaped(outer.replace("flock lock", "flock ."), shaped(inner, rng.choice(CALLS)))
        )
    pushing = list(filter(pushes, lines))
    assert len(pushing) > 100
    rules = allow("bash"), deny("bash:zz push")
    assert [
        line for line in pushing if judge(bash, tmp_path, *rules, command=line) == "allow"
    ] == []
