import subprocess
import sys

import pytest

from effectagent.backends.runtimes.live import run_sync
from effectagent.backends.runtimes.simulation import run_pure
from effectagent.coding.tools.bash import bash
from effectagent.coding.tools.files import edit, read, write
from effectagent.coding.tools.search import glob, grep
from effectagent.services.system import Exit, Files, Shell
from effectagent.testing.standins import MemoryFiles, ScriptedShell
from tests.system.harness import calling, fill, local

FILES = {"a.txt": "one\ntwo", "src/b.py": b"two\r\n", ".gitignore": "*.o", "c.o": "two", ".env": ""}


def test_memory_files_behave_as_real_ones(tmp_path):
    memory = MemoryFiles(FILES)
    real = local(fill(tmp_path, FILES))
    for work in [
        calling(read, path="src/../a.txt", offset=2),
        calling(read, path="nothing"),
        calling(read, path="."),
        calling(write, path="new/d.txt", content="two"),
        calling(write, path="src", content="x"),
        calling(edit, path="src/b.py", old="two", new="two\nthree"),
        calling(glob, pattern="*"),
        calling(grep, pattern="t.[or]"),
    ]:
        assert run_pure(work, real.provide(Files, memory)) == run_sync(work, real)
    assert memory["src/b.py"] == "two\r\nthree\r\n"
    assert "new/d.txt" in memory


@pytest.mark.parametrize(
    ("command", "text"),
    [("ls", "a"), ("make", "no\n[Exit code 2.]"), ("wait", "timed out"), ("pwd", "has no 'pwd'")],
)
def test_a_scripted_shell(command, text):
    shell = ScriptedShell({"ls": "a", "make": Exit("no", 2), "wait": Exit(status=None)})
    output = run_pure(calling(bash, command=command), local(".").provide(Shell, shell)).unwrap()
    assert text in output.text
    assert shell.commands == [command]


def test_a_shell_from_a_function():
    interpreter = local(".").provide(Shell, ScriptedShell(str.upper))
    assert run_pure(calling(bash, command="hi"), interpreter).unwrap().text == "HI"


def test_importing_loads_nothing_heavy():
    code = (
        "import sys, effectagent.testing.standins\n"
        "import effectagent.coding.tools.search, effectagent.coding.tools.bash\n"
        "print({'pytest', 'regex', 'pathspec', 'chardet'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
