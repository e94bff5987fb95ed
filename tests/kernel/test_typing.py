import re
import subprocess
import sys
from pathlib import Path

import pytest

CASES = Path(__file__).with_name("typing_cases.py")
COMMANDS = {
    "mypy": ["mypy", "--follow-imports=silent", "--cache-dir={cache}"],
    "pyright": ["pyright", "--pythonpath", sys.executable],
}


@pytest.mark.parametrize("checker", COMMANDS)
def test_the_checker_rejects_exactly_the_marked_lines(checker, tmp_path):
    command = [sys.executable, "-m", *(w.format(cache=tmp_path) for w in COMMANDS[checker]), CASES]
    output = subprocess.run(command, cwd=CASES.parents[2], capture_output=True, text=True).stdout
    found = re.findall(r"typing_cases\.py:(\d+)(?::\d+ -|:) error", output)
    lines = enumerate(CASES.read_text().splitlines(), 1)
    assert set(map(int, found)) == {n for n, line in lines if line.endswith("# rejected")}, output
