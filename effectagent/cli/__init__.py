"""The command line: a thin client of the library."""

import sys


def main() -> None:
    try:
        from effectagent.cli.app import invoke

        sys.exit(invoke(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
