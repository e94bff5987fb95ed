"""An agent as an A2A server."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from returns.result import Result

from effectagent.backends.runtimes.live import run
from effectagent.backends.runtimes.runtime import Runtime, open_runtime
from effectagent.domain import RunError, SessionNotFound
from effectagent.extras import require
from effectagent.kernel import Do, Interpreter, catch, effect, provide, service
from effectagent.presets.basics import Nobody
from effectagent.presets.wiring import defaults
from effectagent.services import OPERATOR, Approval, Project, owned

if TYPE_CHECKING:
    from starlette.applications import Starlette

    from effectagent.facade.agent import Agent


def a2a_app(
    agent: Agent, interpreter: Interpreter | None = None, *, token: str | None = None
) -> Starlette:
    """An ASGI app that serves `agent` over A2A, on asyncio. What needs approval is refused.

    Args:
        token: The bearer token that callers must send. Without one, only programs on this
            machine are served.
    """
    require("a2a")
    from effectagent.backends.a2a.server import application

    who = agent.role or agent
    layers = (interpreter or defaults()).add(provide(Approval).value(Nobody()))
    shared: list[Runtime] = []

    @asynccontextmanager
    async def resources() -> AsyncIterator[None]:
        async with open_runtime(layers) as runtime:
            shared.append(runtime)
            yield
            shared.clear()

    async def answer(prompt: str, context: str) -> Result[str, RunError]:
        work = _turn(agent, prompt, context)
        # An app that is mounted in another gets no lifespan.
        return await (shared[0].run(work) if shared else run(work, layers))

    app = application(who.name, who.description or who.name, answer, resources, token)
    app.state.runtimes = shared  # For other routes of the same server.
    return app


@effect
def _turn(agent: Agent, prompt: str, context: str) -> Do[str, RunError]:
    """The session's id is a digest, so no choice of context reaches one that is not served here."""
    import hashlib

    from effectagent.backends.http_guard import server_owner

    folder = (yield from service(Project).environment()).folder
    digest = hashlib.sha256(ascii((folder, (agent.role or agent).name, context)).encode())
    session = f"a2a-{digest.hexdigest()[:32]}"
    found = yield from catch(SessionNotFound)(owned(session, None))
    unowned = not isinstance(found, SessionNotFound) and found.owner is None
    owner = OPERATOR if unowned else server_owner("a2a", agent)
    return (yield from agent.ask(prompt, session=session, owner=owner)).text
