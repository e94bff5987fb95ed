"""`effectagent acp`: the Agent Client Protocol on stdio, so that an editor is the interface."""

from __future__ import annotations

import anyio
from typer import Exit

from effectagent.coding.cli.options import Options, with_options
from effectagent.coding.cli.output import INTERRUPTED, interruptible
from effectagent.extras import require


@with_options
def acp(options: Options) -> None:
    """Work for an editor, over the Agent Client Protocol on standard input and output."""
    require("acp")
    from effectagent.coding.acp.server import serve_stdio

    if not anyio.run(interruptible, lambda: serve_stdio(options)):
        raise Exit(INTERRUPTED)
