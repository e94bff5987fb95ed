"""The commands, and the exit codes that every one of them keeps to."""

from __future__ import annotations

import errno
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from effectagent.coding.cli.output import FAILED, INTERRUPTED, USAGE, line, note, warned
from effectagent.extras import MissingExtra

# The module of each command, under `effectagent.coding`. A group of commands is its `app`.
_HOMES = {
    "demo": "cli.demo",
    "run": "cli.run",
    "resume": "cli.run",
    "chat": "cli.chat",
    "acp": "acp",
    "agents": "cli.agents",
    "doctor": "cli.doctor",
    "prompt": "cli.doctor",
    "serve": "cli.serve",
    "worker": "cli.serve",
    "sessions": "cli.sessions",
    "mcp": "cli.mcp",
}


def application(first: str = "") -> typer.Typer:
    """With the command that `first` names, or else with all. Loading one is much quicker."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    for name in [first] if first in _HOMES else _HOMES:
        module = import_module(f"effectagent.coding.{_HOMES[name]}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command()(getattr(module, name))
    return app


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("effectagent"))
        raise typer.Exit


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
        app = application(given[0])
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
