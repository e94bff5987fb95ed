"""How well `worlds` finds the planted bugs: `python -m tests.benchmarks.worlds`.

For each bug, it prints the most examples that any of ten seeds needed, and the CPU time of 200
examples of its mended twin.
"""

import time

from hypothesis import Phase, given, seed, settings

from effectagent.testing.strategies import worlds
from tests.kit.planted import BUGS


class Found(BaseException):
    """Ends a search at once, where a failed assertion would be run again."""


def examples_until_failure(test, number):
    count = 0

    @seed(number)
    @settings(max_examples=200, database=None, deadline=None, phases=[Phase.generate])
    @given(worlds())
    def search(world):
        nonlocal count
        count += 1
        try:
            test(world)
        except AssertionError:
            raise Found from None

    try:
        search()
    except Found:
        return count
    return None


if __name__ == "__main__":
    for name, make in BUGS.items():
        counts = [examples_until_failure(make(mended=False), number) for number in range(10)]
        began = time.process_time()
        assert examples_until_failure(make(mended=True), 0) is None, f"the twin of {name} is blamed"
        seconds, most = time.process_time() - began, "MISSED" if None in counts else max(counts)
        print(f"{name:45} {most:>6} examples {seconds:5.1f} s", flush=True)
