"""`effectagent serve`: one agent, for other agents over A2A and for front ends over AG-UI."""

from __future__ import annotations

import logging
import os
import secrets
import signal
import socket
from typing import TYPE_CHECKING, Annotated

from typer import Option

from effectagent.backends.a2a import a2a_app
from effectagent.backends.ag_ui import add_route
from effectagent.coding.cli.output import FAILED, line, note, stop
from effectagent.coding.cli.setup import Options, build, with_options
from effectagent.coding.cli.terminal import handling
from effectagent.domain import Event, Warned
from effectagent.extras import require
from effectagent.presets import on_event

if TYPE_CHECKING:
    from starlette.applications import Starlette

_TOKEN = "EFFECTAGENT_SERVE_TOKEN"


@with_options
def serve(
    options: Options,
    host: Annotated[str, Option(help="Anything but loopback needs --token.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8000,
    token: Annotated[
        str | None,
        Option(envvar=_TOKEN, help=f"By default one is made. {_TOKEN} keeps yours out of `ps`."),
    ] = None,
) -> None:
    """Serve an agent over A2A, and over AG-UI at /ag-ui.

    Over A2A, what needs approval is refused, so use --allow. Over AG-UI the caller is asked,
    unless you give --on-ask deny.
    """
    require("a2a")
    from effectagent.backends.http_guard import is_loopback

    os.environ.pop(_TOKEN, None)  # Or the agent's commands would inherit it.
    if token is None and not is_loopback(host):
        stop(f"--host {host} is not loopback, so it needs a bearer token: set {_TOKEN}")
    if options.on_ask not in (None, "deny"):
        stop(f"--on-ask {options.on_ask}: a served agent has nobody to ask, so use --allow")
    setup, made = build(options), token is None
    token = secrets.token_hex(24) if token is None else token.strip()
    try:
        interpreter = setup.interpreter.add(on_event(_warn))
        app = a2a_app(setup.agent, interpreter, token=token)
    except ValueError as error:
        stop(error)
    add_route(app, setup.agent, setup.folder, asks=options.on_ask is None)
    host = host.strip("[]")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError is for a name that cannot be encoded.
        stop(f"cannot listen on {host}, port {port}: {error}", FAILED)
    with listener:
        address = f"[{host}]" if ":" in host else host
        name = (setup.agent.role or setup.agent).name
        key = f"\ncallers must send this header: Authorization: Bearer {token}" * made
        note(f"serving {line(name)} at http://{address}:{listener.getsockname()[1]}{key}")
        _run(app, listener)


def _warn(event: Event) -> None:
    if isinstance(event, Warned):
        note(f"warning: {line(event.message, 500)}")


def _run(app: Starlette, listener: socket.socket) -> None:
    import uvicorn

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            await app.state.stop()  # Or it would wait for every caller's task to finish.
            await super().shutdown(sockets)

    # Else Python prints a traceback for each malformed request, which its sender is told of.
    logging.getLogger("a2a").addHandler(logging.NullHandler())
    config = uvicorn.Config(app, log_level="warning", lifespan="on", timeout_graceful_shutdown=5)
    with handling(signal.default_int_handler):  # uvicorn passes the signal on once it has stopped.
        Server(config).run([listener])
