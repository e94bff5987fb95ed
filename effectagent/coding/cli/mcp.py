"""`effectagent mcp`: logging in to hosted MCP servers."""

from pathlib import Path
from typing import Annotated

import anyio
import typer
from returns.result import Failure

from effectagent.backends.mcp import HttpServer, load_mcp_config
from effectagent.coding.cli.options import workspace
from effectagent.coding.cli.output import FAILED, note, stop
from effectagent.coding.settings.trust import is_trusted, trust
from effectagent.extras import require

app = typer.Typer(help="Log in to hosted MCP servers.", rich_markup_mode=None)

Name = Annotated[str, typer.Argument(help="The server's name in .mcp.json, or in your mcp.json.")]
Folder = Annotated[
    Path | None, typer.Option("--dir", help="The workspace. By default, the current folder.")
]
Trust = Annotated[
    bool,
    typer.Option("--trust", help="Let the workspace's files start MCP servers and send variables."),
]


@app.command()
def login(name: Name, folder: Folder = None, agree: Trust = False) -> None:
    """Log in with OAuth, in your browser. Later runs use the tokens and refresh them."""
    server = _hosted(name, workspace(folder), agree)
    from effectagent.backends.mcp.login import log_in
    from effectagent.backends.mcp.oauth import can_log_in

    if not can_log_in(server):
        stop(f"{name} has an Authorization header, which a login does not replace: remove it first")
    if isinstance(result := anyio.run(log_in, name, server), Failure):
        stop(f"cannot log in to {name}: {result.failure()}", FAILED)
    note(f"Logged in to {name}.")


@app.command()
def logout(name: Name, folder: Folder = None, agree: Trust = False) -> None:
    """Delete the tokens of a server, and ask it to revoke them."""
    server = _hosted(name, workspace(folder), agree)
    from effectagent.backends.mcp.login import log_out

    if isinstance(result := anyio.run(log_out, server), Failure):
        stop(f"cannot log out of {name}: {result.failure()}", FAILED)
    note(f"Logged out of {name}." if result.unwrap() else f"You were not logged in to {name}.")


def _hosted(name: str, folder: Path, agree: bool) -> HttpServer:
    require("mcp")
    if agree and isinstance(agreed := trust(folder), Failure):
        stop(agreed.failure())
    servers, warnings = load_mcp_config(folder, trusted=is_trusted(folder))
    for warning in warnings:
        note(f"warning: {warning}")
    if name not in servers:
        stop(f"no MCP server is named {name!r}. There are: {', '.join(servers) or 'none'}")
    if not isinstance(server := servers[name], HttpServer):
        stop(f"{name} is a program on this machine: only a server with a url has a login")
    return server
