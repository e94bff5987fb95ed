"""Each row of the wide benchmark still does its work, which checks itself."""

import pytest

from tests.benchmarks.wide.__main__ import main
from tests.benchmarks.wide.bench import opened
from tests.benchmarks.wide.rows import ROWS


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name.format("N"))
def test_a_row_runs(row):
    with opened(None) as bench:
        row.given(bench, 2)
        for _ in range(1 + row.reads):
            row.work(bench, 2)


@pytest.mark.slow
@pytest.mark.postgres
def test_the_table_has_the_chosen_row_on_both_stores(capsys):
    main(["`send`", "--scale", "0.05", "--rounds", "1"])
    _, _, line = capsys.readouterr().out.splitlines()
    name, *figures = line.strip("| ").split(" | ")
    assert name == "`send`, 5 messages"
    assert len(figures) == 6 and all(float(each.strip("*")) >= 0 for each in figures)
