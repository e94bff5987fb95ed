"""The commands. Each is a function that gives its exit code, or None for 0, or raises an error."""

import errno
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

import typer

from effectagent.coding.cli import output
from effectagent.coding.cli.options import option, with_flags
from effectagent.domain import RunError
from effectagent.extras import MissingExtra

_HOMES = {  # The module of each command. A group is a tuple of commands there.
    "demo": "demo",
    "run": "run",
    "resume": "run",
    "chat": "chat",
    **dict.fromkeys(("agents", "doctor", "prompt", "mcp"), "project"),
    **dict.fromkeys(("acp", "serve", "worker"), "serve"),
    "sessions": "sessions",
}
_GROUPS = {
    "sessions": "List, show, export, fork, rewind, compact and prune stored sessions.",
    "mcp": "Log in to hosted MCP servers.",
}


def _application(given: Sequence[str]) -> typer.Typer:
    """With the command that is named, or else with all. Loading one is much quicker."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(invoke_without_command=True)(_root)
    for name in given[:1] if given[0] in _HOMES else () if "--version" in given else _HOMES:
        found = getattr(import_module(f"{__package__}.{_HOMES[name]}"), name)
        if name in _GROUPS:
            app.add_typer(group := typer.Typer(help=_GROUPS[name]), name=name)
            for each in found:
                group.command(each.__name__.rstrip("_"))(with_flags(each, given))
        else:
            app.command()(with_flags(found, given))
    return app


def _root(version: bool = option("--version", "Print it.")) -> None:
    """Run LLM agents for as long as the work takes. Start with `effectagent demo`."""
    if version:
        print(import_module("importlib.metadata").version("effectagent"))
        raise typer.Exit


def invoke(arguments: Sequence[str]) -> int:
    """Run a command line, and give its exit code."""
    for name in ("stdin", "stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:  # The caller closed it.
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    warnings.showwarning = lambda message, *_, **__: output.warn(output.line(str(message), 500))
    output.warned.clear()
    given = list(arguments) or ["--help"]
    try:
        command = typer.main.get_command(_application(given))
        code = command.main(given, "effectagent", standalone_mode=False)
        sys.stdout.flush()
        return code or 0
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or the flush at exit would fail again.
        full = RunError("no space is left for the output. `sessions list` shows what is stored.")
        return output.complain(full) if error.errno == errno.ENOSPC else output.FAILED
    except typer.TyperException as error:
        problem = output.line(error.format_message(), 500).rstrip(".")
        return output.complain(output.BadUsage(f"{problem}. See --help."))
    except (RunError, MissingExtra) as error:
        return output.complain(error)
    except typer.Abort:
        return output.INTERRUPTED
