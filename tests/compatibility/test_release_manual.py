"""The programs that the manual of version 0.1.0 taught still run. Never edit them to pass.

`release/examples` is that version's `docs/examples`. Each file in `release/manual` is the `python`
blocks of one page, joined in order.
"""

import runpy
from pathlib import Path

import pytest

RELEASE = Path(__file__).parent / "release"
PAGES = sorted(RELEASE.glob("manual/*.py"))


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_runs(page):
    runpy.run_path(str(page), run_name="__main__")  # Each page asserts its own results.


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("swap_provider", "script: It is sunny. (2 steps)\nfunction: Sunny in Oslo. (2 steps)\n"),
        ("custom_interpreter", 'rye\naudit: {"item": "rye", "count": 3}\n9.00, or 13.50.\n'),
        ("test_pure_core", "passed: test_faults_and_crashes_lose_nothing_and_repeat_nothing\n"),
    ],
)
def test_an_example_prints_what_it_did(name, ending, capsys):
    runpy.run_path(str(RELEASE / f"examples/{name}.py"), run_name="__main__")
    assert capsys.readouterr().out.endswith(ending)
