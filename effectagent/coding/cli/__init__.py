"""The command line: a thin client of the library. The process is ours, so we tune its start."""

import gc
import sys


def main() -> None:
    # Starting makes mostly what lasts, so collecting every 700 objects would free next to nothing.
    gc.set_threshold(200_000)
    sys.modules.setdefault("trio", None)  # type: ignore[arg-type]  # httpcore would load it unused.
    try:
        from effectagent.coding.cli.app import invoke

        code = invoke(sys.argv[1:])
    except KeyboardInterrupt:
        code = 130
    gc.freeze()  # Or the exit would search all of it for cycles.
    sys.exit(code)
