"""What type checkers make of the public names. Each checker runs once, over all the files."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CASES = Path(__file__).with_name("typing_cases.py")
LAYERS = [ROOT / f"docs/examples/{name}.py" for name in ("redact", "cache", "trigger")]
COMMANDS = {
    "mypy": ["mypy", "--strict", "--follow-imports=silent"],
    "pyright": ["pyright", "--pythonpath", sys.executable],
}


@pytest.mark.parametrize("checker", COMMANDS)
def test_the_checker_rejects_the_marked_lines_and_accepts_the_example_layers(checker):
    command = [sys.executable, "-m", *COMMANDS[checker], CASES, *LAYERS]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    found = set(re.findall(r"(\w+\.py):(\d+)(?::\d+ -|:) error", output))
    lines = enumerate(CASES.read_text().splitlines(), 1)
    assert found == {(CASES.name, str(n)) for n, line in lines if line.endswith("# rejected")}, (
        output
    )


@pytest.mark.parametrize("layer", LAYERS, ids=lambda path: path.stem)
def test_an_example_layer_has_no_way_around_the_checker(layer):
    assert not re.search(r"\b(Any|cast)\b|(type|pyright|mypy):", layer.read_text())
