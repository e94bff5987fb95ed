"""`serve`, `acp` and `worker`: the commands that work for other programs."""

import logging
import os
import secrets
import signal
import socket
from functools import partial

import anyio

from effectagent.backends.a2a import a2a_app
from effectagent.backends.ag_ui import add_route
from effectagent.backends.temporal.layer import work
from effectagent.coding.cli import output
from effectagent.coding.cli.display import warnings_shown
from effectagent.coding.cli.options import Options, option
from effectagent.coding.cli.output import interruptible, line, note, stop, value_of
from effectagent.coding.cli.setup import build
from effectagent.domain import RunError
from effectagent.extras import require

_TOKEN = "EFFECTAGENT_SERVE_TOKEN"
# These reach a worker through each session's log.
_CLIENTS = ("agent", "context_window", "effort", "max_steps", "allow", "ask", "deny", "on_ask")


def serve(
    options: Options,
    host: str = option("--host HOST", "Anything but loopback needs --token.", "127.0.0.1"),
    port: int = option("--port N", "0 takes a free one.", 8000, min=0, max=65535),
    token: str | None = option(
        "--token TEXT", f"By default one is made. {_TOKEN} keeps yours out of `ps`.", envvar=_TOKEN
    ),
) -> None:
    """Serve an agent over A2A, and over AG-UI at /ag-ui.

    Over A2A, what needs approval is refused, so use --allow. Over AG-UI the caller is asked,
    unless you give --on-ask deny.
    """
    require("a2a")
    import uvicorn

    from effectagent.backends.serving import is_loopback

    os.environ.pop(_TOKEN, None)  # Or the agent's commands would inherit it.
    if token is None and not is_loopback(host):
        stop(f"--host {host} is not loopback, so it needs a bearer token: set {_TOKEN}")
    if options.on_ask not in (None, "deny"):
        stop(f"--on-ask {options.on_ask}: a served agent has nobody to ask, so use --allow")
    setup, made = build(options), token is None
    token = secrets.token_hex(24) if token is None else token.strip()
    try:
        app = a2a_app(setup.agent, setup.interpreter.add(warnings_shown), token=token)
    except ValueError as error:
        stop(error)
    add_route(app, setup.agent, setup.folder, asks=options.on_ask is None)
    host = host.strip("[]")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError is for a name that cannot be encoded.
        raise RunError(f"cannot listen on {host}, port {port}: {error}") from None
    address, name = f"[{host}]" if ":" in host else host, (setup.agent.role or setup.agent).name
    key = f"\ncallers must send this header: Authorization: Bearer {token}" * made
    note(f"serving {line(name)} at http://{address}:{listener.getsockname()[1]}{key}")

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            await app.state.stop()  # Or it would wait for every caller's task to finish.
            await super().shutdown(sockets)

    # Else Python prints a traceback for each malformed request, which its sender is told of.
    logging.getLogger("a2a").addHandler(logging.NullHandler())
    config = uvicorn.Config(app, log_level="warning", lifespan="on", timeout_graceful_shutdown=5)
    # uvicorn passes the signal on once it has stopped.
    with listener, output.handling(signal.default_int_handler):
        Server(config).run([listener])


def acp(options: Options) -> int:
    """Work for an editor, over the Agent Client Protocol on standard input and output."""
    require("acp")
    from effectagent.coding.acp.server import serve_stdio

    return 0 if anyio.run(interruptible, partial(serve_stdio, options)) else output.INTERRUPTED


def worker(
    options: Options,
    temporal: str = option("--temporal ADDRESS", "HOST:PORT or HOST:PORT/QUEUE.", "localhost:7233"),
    slots: int = option("--slots N", "Sessions to step at once.", 100, max=10_000),
) -> None:
    """Step the sessions that `run --temporal` starts, until stopped."""
    for flag in options.given(*_CLIENTS):
        stop(f"{flag} has no effect on a worker: give it to `run`")
    setup = build(options, needs_model=False)
    logging.basicConfig(format="%(asctime)s %(message)s")
    ready = partial(note, f"working for Temporal at {temporal}. Ctrl-C stops it.")
    working = partial(work, setup.agent, setup.interpreter, temporal, slots=slots, ready=ready)
    if outcome := anyio.run(interruptible, working):
        value_of(outcome)
