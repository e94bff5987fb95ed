"""Real servers on loopback: any ASGI app, and a plain a2a-sdk agent that knows nothing of ours."""

import asyncio
import socket
import threading
from contextlib import contextmanager

import uvicorn
from a2a import types
from a2a.helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from starlette.applications import Starlette

WAIT = 60  # Seconds after which something that should happen is taken never to.


@contextmanager
def listening(make, **config):
    """Serve `make(url)`, and give the url."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = uvicorn.Server(
            uvicorn.Config(make(url), log_config=None, timeout_graceful_shutdown=1, **config)
        )
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join(WAIT)


class Plain(AgentExecutor):
    """Runs `act(context, queue)` for each message. `front(scope)` may answer in the SDK's place."""

    def __init__(self, act, *, binding="JSONRPC", version="1.0", advertise=str, front=None):
        self.act, self.binding, self.version = act, binding, version
        self.advertise, self.front = advertise, front
        self.contexts, self.headers = [], []
        self.started, self.cancelled = threading.Event(), threading.Event()

    async def execute(self, context, event_queue):
        self.contexts.append(context)
        self.started.set()
        await self.act(context, event_queue)

    async def cancel(self, context, event_queue):
        self.cancelled.set()

    def __call__(self, url):
        interface = types.AgentInterface(
            url=self.advertise(url), protocol_binding=self.binding, protocol_version=self.version
        )
        card = types.AgentCard(name="plain", version="1", supported_interfaces=[interface])
        handler = DefaultRequestHandler(self, InMemoryTaskStore(), card)
        routes = create_agent_card_routes(card)
        routes += create_jsonrpc_routes(handler, "/", enable_v0_3_compat=True)
        routes += create_rest_routes(handler) if self.binding == "HTTP+JSON" else []
        inner = Starlette(routes=routes)

        async def app(scope, receive, send):
            if scope["type"] != "http":
                return await inner(scope, receive, send)
            self.headers.append({k.decode(): v.decode() for k, v in scope["headers"]})
            return await ((self.front and self.front(scope)) or inner)(scope, receive, send)

        return app


async def begin(context, queue):
    if context.current_task is None:
        await queue.enqueue_event(new_task_from_user_message(context.message))
    updater = TaskUpdater(queue, context.task_id, context.context_id)
    await updater.start_work()
    return updater


def said(updater, text):
    return updater.new_agent_message([types.Part(text=text)])


async def echo(context, queue):
    updater = await begin(context, queue)
    await asyncio.sleep(0.05)
    await updater.add_artifact([types.Part(text=f"echo: {context.get_user_input()}")])
    await updater.complete()


async def never(context, queue):
    await begin(context, queue)
    await asyncio.Event().wait()
