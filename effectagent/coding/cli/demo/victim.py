"""The process that the demo kills. It reads its job from stdin, and says on stdout when to."""

from __future__ import annotations

import json
import os
import sys

import typer

from effectagent.coding.cli.demo.stage import AGENT, Stage
from effectagent.coding.cli.demo.surveyor import SURVEY
from effectagent.domain import ModelError, ModelRequest, Reply, ToolResult
from effectagent.kernel import Effect, around
from effectagent.services import Model


@around(Model.complete)
def stall(inner: Model, request: ModelRequest) -> Effect[Reply, ModelError]:
    """Keep the subagent waiting for its second reply, so the kill lands in the middle of a call."""
    if request.source.depth and isinstance(request.messages[-1], ToolResult):
        print("now", flush=True)
        sys.stdin.read()
        os._exit(1)  # The demo itself has gone, so nobody is left to do the killing.
    return inner.complete(request)


if __name__ == "__main__":
    session, *stage = json.loads(sys.stdin.readline())
    try:
        Stage(*stage).run(AGENT.ask(SURVEY, session=session), stall)
    except typer.Exit as stopped:
        sys.exit(stopped.exit_code)
