"""An agent as an A2A server. Each message is a task, and a context's tasks take turns."""

import asyncio
import hashlib
import logging
from collections import deque
from importlib.metadata import version
from typing import Any, cast
from weakref import WeakSet, WeakValueDictionary

from a2a import types
from a2a.helpers import new_task
from a2a.server.agent_execution import AgentExecutor, RequestContext, SimpleRequestContextBuilder
from a2a.server.context import ServerCallContext
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.server.routes import create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.utils.constants import TERMINAL_TASK_STATES
from a2a.utils.errors import ContentTypeNotSupportedError, UnsupportedOperationError
from returns.result import Failure
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from effectagent import Agent, defaults
from effectagent.backends.a2a.client import text_of
from effectagent.backends.serving import CARD, Host, server_owner
from effectagent.domain import RunError, SessionNotFound
from effectagent.features.callbacks import Nobody
from effectagent.kernel import Do, Interpreter, catch, effect, provide, service
from effectagent.services import OPERATOR, Approval, Project, owned

MAX_RUNNING = 256
MAX_FINISHED = 1000  # Tasks that can still be fetched. Their sessions stay in the store.
_log = logging.getLogger("effectagent")


def serve(agent: Agent, interpreter: Interpreter | None, token: str | None) -> Starlette:
    """`app.state.stop()` cancels every task, and other routes may share `app.state.host`."""
    host = Host((interpreter or defaults()).add(provide(Approval).value(Nobody())))
    executor, ours = _Executor(agent, host), _card(agent, "http://localhost/", token)
    handler = DefaultRequestHandler(
        executor, _RecentTasks(), ours, request_context_builder=_NewTasksOnly()
    )

    async def card(request: Request) -> JSONResponse:
        # Only the caller knows the address that reaches us.
        url = str(request.url.replace(query="")).removesuffix(CARD) + "/"
        return JSONResponse(agent_card_to_dict(_card(agent, url, token)))

    routes = [Route(CARD, card), *create_jsonrpc_routes(handler, "/", enable_v0_3_compat=True)]
    app, host.closing = host.app(routes, token), (executor.stop, handler.aclose)
    app.state.stop, app.state.host = executor.stop, host
    return app


def _card(agent: Agent, url: str, token: str | None) -> types.AgentCard:
    who = agent.role or agent
    name, description = who.name, who.description or who.name
    card = types.AgentCard(
        name=name,
        description=description,
        version=version("effectagent"),
        supported_interfaces=[
            types.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version=each)
            for each in ("1.0", "0.3")
        ],
        capabilities=types.AgentCapabilities(streaming=True),
        default_input_modes=["text/plain", "application/json"],
        default_output_modes=["text/plain"],
        skills=[types.AgentSkill(id=name, name=name, description=description, tags=["agent"])],
    )
    if token:
        card.security_schemes["bearer"].http_auth_security_scheme.scheme = "Bearer"
        card.security_requirements.add().schemes.get_or_create("bearer")
    return card


class _Executor(AgentExecutor):
    def __init__(self, agent: Agent, host: Host) -> None:
        self._agent, self._host = agent, host
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._room = asyncio.Semaphore(MAX_RUNNING)
        self._running: WeakSet[asyncio.Task[Any]] = WeakSet()

    async def stop(self) -> None:
        cancelled = [task for task in self._running if task.cancel()]
        await asyncio.gather(*cancelled, return_exceptions=True)

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        assert context.message and context.task_id and context.context_id
        self._running.add(cast("asyncio.Task[Any]", asyncio.current_task()))
        task = new_task(context.task_id, context.context_id, types.TaskState.TASK_STATE_SUBMITTED)
        task.history.append(context.message)
        await event_queue.enqueue_event(task)
        updater = TaskUpdater(event_queue, task.id, task.context_id)
        try:
            async with self._turns.setdefault(task.context_id, asyncio.Lock()), self._room:
                await updater.start_work()
                work = _turn(self._agent, text_of(context.message.parts), task.context_id)
                result = await (await self._host.runtime()).run(work)
        except asyncio.CancelledError:
            await updater.cancel()
            raise
        except Exception:  # What a bug says is for the operator, not for the caller.
            _log.exception("a served task met a bug")
            result = Failure(RunError("an internal error, which is in the server's log"))
        if isinstance(result, Failure):
            _log.warning("a served task failed: %r", result.failure().message)
            part = types.Part(text=result.failure().message)
            await updater.failed(updater.new_agent_message([part]))
        else:
            await updater.add_artifact([types.Part(text=result.unwrap())], name="answer")
            await updater.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        """The SDK goes on to cancel `execute`, which reports it once the run has stopped."""


class _NewTasksOnly(SimpleRequestContextBuilder):
    async def build(self, *args: Any, **kwargs: Any) -> RequestContext:
        context = await super().build(*args, **kwargs)
        if kwargs.get("task_id"):
            raise UnsupportedOperationError("A task takes one message. Send only its contextId.")
        if context.message and any(part.raw or part.url for part in context.message.parts):
            raise ContentTypeNotSupportedError("This agent takes text and data, but no files.")
        return context


class _RecentTasks(InMemoryTaskStore):
    def __init__(self) -> None:
        super().__init__()
        self._finished: deque[tuple[str, ServerCallContext]] = deque()

    async def save(self, task: types.Task, context: ServerCallContext) -> None:
        await super().save(task, context)
        if task.status.state in TERMINAL_TASK_STATES:
            self._finished.append((task.id, context))
            if len(self._finished) > MAX_FINISHED:
                await self.delete(*self._finished.popleft())


@effect
def _turn(agent: Agent, prompt: str, context: str) -> Do[str, RunError]:
    """The session's id is a digest, so no choice of context reaches one that is not served here."""
    folder = (yield from service(Project).environment()).folder
    digest = hashlib.sha256(ascii((folder, (agent.role or agent).name, context)).encode())
    session = f"a2a-{digest.hexdigest()[:32]}"
    found = yield from catch(SessionNotFound)(owned(session, None))
    unowned = not isinstance(found, SessionNotFound) and found.owner is None
    owner = OPERATOR if unowned else server_owner("a2a", agent)
    return (yield from agent.ask(prompt, session=session, owner=owner)).text
