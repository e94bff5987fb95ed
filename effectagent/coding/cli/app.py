"""The commands, and the exit codes that every one of them keeps to."""

from __future__ import annotations

import errno
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from effectagent.coding.acp import acp
from effectagent.coding.cli import mcp, sessions
from effectagent.coding.cli.agents import agents
from effectagent.coding.cli.chat import chat
from effectagent.coding.cli.demo import demo
from effectagent.coding.cli.doctor import doctor
from effectagent.coding.cli.output import FAILED, INTERRUPTED, USAGE, line, note, warned
from effectagent.coding.cli.prompt import prompt
from effectagent.coding.cli.run import resume, run
from effectagent.coding.cli.serve import serve
from effectagent.coding.cli.worker import worker
from effectagent.extras import MissingExtra

app = typer.Typer(
    name="effectagent", add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (demo, run, resume, chat, acp, agents, doctor, prompt, serve, worker):
    app.command()(command)
app.add_typer(sessions.app, name="sessions")
app.add_typer(mcp.app, name="mcp")


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("effectagent"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print it.")
    ] = False,
) -> None:
    """Run LLM agents for as long as the work takes. Start with `effectagent demo`."""


def invoke(arguments: Sequence[str]) -> int:
    """Run a command line, and give its exit code."""
    for name in ("stdin", "stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:  # The caller closed it.
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    warnings.showwarning = lambda message, *_, **__: note(f"warning: {line(str(message), 500)}")
    warned.clear()
    given = list(arguments) or ["--help"]
    try:
        code = app(given, "effectagent", standalone_mode=False, obj={"arguments": given})
        sys.stdout.flush()
        return code or 0
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or the flush at exit would fail again.
        if error.errno == errno.ENOSPC:
            note("error: no space is left for the output. `sessions list` shows what is stored.")
        return FAILED
    except typer.TyperException as error:
        note(f"error: {line(error.format_message(), 500).rstrip('.')}. See --help.")
        return error.exit_code
    except MissingExtra as error:
        note(f"error: {error}")
        return USAGE
    except typer.Abort:
        return INTERRUPTED
