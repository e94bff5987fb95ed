"""An agent as an AG-UI server. The protocol's SDK is imported only when one is made."""

from __future__ import annotations

import hashlib
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from effectagent import defaults
from effectagent.backends.runtimes.runtime import Runtime
from effectagent.extras import MissingExtra, require
from effectagent.kernel import Interpreter

if TYPE_CHECKING:
    from starlette.applications import Starlette
    from starlette.requests import Request

    from effectagent import Agent, State


def ag_ui_app(
    agent: Agent[Any],
    interpreter: Interpreter | Runtime | None = None,
    *,
    token: str | None = None,
    identify: Callable[[Request], Awaitable[tuple[str, object]]] | None = None,
    state: Sequence[State[Any]] = (),
) -> Starlette:
    """An ASGI app that serves `agent` to AG-UI front ends, on asyncio. A thread is a session.

    With neither `token` nor `identify`, only programs on this machine are served.

    Args:
        interpreter: What to run on, or a `Runtime` that your application has open already.
        token: The bearer token that callers must send.
        identify: Your own check of each request. It gives the caller's owner and dependencies,
            or raises Starlette's `HTTPException` to refuse.
        state: The `State` values to send to the front end, each under its name.
    """
    require("ag-ui")
    from effectagent.backends.ag_ui.endpoint import Endpoint
    from effectagent.backends.serving import Host

    if agent.deps is not None and identify is None:
        raise TypeError("this agent has dependencies: pass identify=, which gives them")
    host = Host(interpreter or defaults())
    app = host.app([], token, vouched=identify is not None)
    endpoint: Any = Endpoint(agent, host, identify, tuple(state))
    app.add_route("/{path:path}", endpoint, methods=["POST"])
    return app


def add_route(app: Starlette, agent: Agent[Any], folder: Path, *, asks: bool) -> None:
    """Serve /ag-ui in an `a2a_app`, behind its guard and on its runtime."""
    from starlette.responses import PlainTextResponse

    async def identify(_: Request) -> tuple[str, None]:
        """The threads have an owner, so no choice of id reaches a session not served here."""
        served = ascii((str(folder), (agent.role or agent).name))
        return f"ag-ui-{hashlib.sha256(served.encode()).hexdigest()[:16]}", None

    try:
        require("ag-ui")
        from effectagent.backends.ag_ui.endpoint import Endpoint

        endpoint: Any = Endpoint(agent, app.state.host, identify, asks=asks)
    except MissingExtra as error:
        endpoint = PlainTextResponse(str(error), 501)
    app.add_route("/ag-ui", endpoint, methods=["POST"])
