"""The command line: a thin client of the library."""

import gc
import sys


def main() -> None:
    try:
        gc.disable()  # Importing makes only what lasts, so collecting would free nothing.
        from effectagent.coding.cli.app import invoke

        gc.freeze()
        gc.enable()

        sys.exit(invoke(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
