"""The protocol's requests. Each session has its own runtime, for its folder and its servers."""

import logging
import os
import stat
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout, suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar, cast

import acp
import anyio
from acp import RequestError, schema
from acp.connection import StreamDirection, StreamEvent
from acp.core import DEFAULT_STDIO_BUFFER_LIMIT_BYTES
from anyio.abc import TaskGroup
from attrs import Factory, define, evolve

from effectagent import Agent, defaults, run
from effectagent.backends.mcp import HttpServer, StdioServer
from effectagent.coding.acp.buffers import Buffers
from effectagent.coding.acp.session import INVALID, NOT_FOUND, Session, message_of, reported
from effectagent.coding.acp.updates import Updates
from effectagent.coding.cli.asking import approval
from effectagent.coding.cli.commands import Conversation
from effectagent.coding.cli.options import Options, database
from effectagent.coding.cli.output import line, stop, value_of, warned
from effectagent.domain import SessionNotFound, StoreError, View
from effectagent.kernel import Effect, catch, provide, service
from effectagent.layers import on_event
from effectagent.services import Approval, Sessions

T = TypeVar("T")
_Abilities = schema.ClientCapabilities
PAGE = 200  # Stored sessions that one `session/list` looks through.


async def serve_stdio(options: Options) -> bool:
    """Serve until the editor closes standard input."""
    for file in (sys.stdin, sys.stdout):  # An event loop cannot wait on a file, nor on /dev/null.
        mode = os.fstat(file.fileno()).st_mode
        if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or file.isatty()):
            stop("acp talks to an editor, so its standard input and output must be pipes")
    reader, writer = await acp.stdio_streams(limit=DEFAULT_STDIO_BUFFER_LIMIT_BYTES)
    logging.getLogger("acp").addHandler(logging.NullHandler())  # The editor is told each error.
    with redirect_stdout(sys.stderr):  # A stray print would corrupt the protocol.
        await serve(options, writer, reader)
    return True


async def serve(options: Options, *streams: Any) -> None:
    async with anyio.create_task_group() as tasks:
        server = Server(options, tasks)
        with suppress(ConnectionError):
            await acp.run_agent(cast("acp.Agent", server), *streams, observers=[server.observe])
        tasks.cancel_scope.cancel()


@define
class Server:
    options: Options
    tasks: TaskGroup
    client: acp.Client = cast("acp.Client", None)
    files: schema.FileSystemCapabilities = Factory(schema.FileSystemCapabilities)
    has_forms: bool = False
    sessions: dict[str, Session] = Factory(dict)

    def on_connect(self, conn: acp.Client) -> None:
        self.client = conn

    async def initialize(self, client_capabilities: _Abilities | None, **_: Any) -> object:
        can = client_capabilities or _Abilities()
        self.files = can.fs or self.files
        self.has_forms = can.elicitation is not None and can.elicitation.form is not None
        ours = {
            "loadSession": True,
            "promptCapabilities": {"image": True, "embeddedContext": True},
            "mcpCapabilities": {"http": True, "sse": True},
            "sessionCapabilities": {"list": {}, "close": {}},
        }
        who = {"name": "effectagent", "version": version("effectagent")}
        about = {"protocolVersion": acp.PROTOCOL_VERSION, "agentInfo": who, "authMethods": []}
        return about | {"agentCapabilities": ours}

    async def new_session(self, cwd: str, mcp_servers: Any, **_: Any) -> object:
        session = await self._open("", cwd, mcp_servers, None)
        return schema.NewSessionResponse(session_id=session.talk.session, **session.choices())

    async def load_session(self, cwd: str, session_id: str, mcp_servers: Any, **_: Any) -> object:
        found = await self._stored(catch(SessionNotFound)(service(Sessions).view(session_id)))
        view = found if isinstance(found, View) else None
        if earlier := self.sessions.get(session_id):
            earlier.check_idle()
        elif view is None:
            raise RequestError(NOT_FOUND, f"no session is named {line(session_id)}")
        if view and view.info.parent:
            raise RequestError(INVALID, f"that is a subagent's session: load {view.info.root}")
        session = await self._open(session_id, cwd, mcp_servers, view)
        if earlier:
            earlier.closing.set()
        if view:
            with reported():
                await session.replay(view)
        self.tasks.start_soon(session.announce_commands)
        return schema.LoadSessionResponse(**session.choices())

    async def list_sessions(self, cwd: str | None, cursor: str | None, **_: Any) -> object:
        page = await self._stored(Agent().sessions(limit=PAGE, after=cursor))
        found = [
            schema.SessionInfo(
                session_id=info.id,
                cwd=info.workspace,
                title=line(info.title),
                updated_at=datetime.fromtimestamp(info.updated or info.created, UTC).isoformat(),
            )
            for info in page.sessions
            if cwd is None or info.workspace == os.path.realpath(cwd)
        ]
        return schema.ListSessionsResponse(sessions=found, next_cursor=page.next)

    async def prompt(self, session_id: str, prompt: Sequence[object], **_: Any) -> object:
        reason = await self._named(session_id).prompt(message_of(prompt))
        return schema.PromptResponse(stop_reason=reason)

    async def set_session_mode(self, session_id: str, mode_id: str, **_: Any) -> None:
        await self._named(session_id).choose("mode", mode_id)

    async def set_config_option(self, config_id: str, session_id: str, value: Any, **_: Any) -> Any:
        await (session := self._named(session_id)).choose(config_id, value)
        options = session.choices()["config_options"]
        return schema.SetSessionConfigOptionResponse(config_options=options)

    async def cancel(self, session_id: str, **_: Any) -> None:
        if session := self.sessions.get(session_id):
            session.turn.cancel()

    async def close_session(self, session_id: str, **_: Any) -> None:
        if session := self.sessions.pop(session_id, None):
            session.closing.set()

    def observe(self, event: StreamEvent) -> None:
        """An editor drops updates for a session until it has been sent the session's id."""
        result = event.message.get("result")
        sent = event.direction is StreamDirection.OUTGOING and isinstance(result, Mapping)
        if sent and (session := self.sessions.get(event.message["result"].get("sessionId"))):
            self.tasks.start_soon(session.announce_commands)

    def _named(self, id: str) -> Session:
        if id not in self.sessions:
            raise RequestError(NOT_FOUND, f"no open session is named {line(id)}")
        return self.sessions[id]

    async def _stored(self, reading: Effect[T, StoreError]) -> T:
        with reported():
            return value_of(await run(reading, defaults(db=database(self.options.db))))

    async def _open(self, id: str, cwd: str, servers: Any, view: View | None) -> Session:
        if not os.path.isabs(cwd):
            raise RequestError(INVALID, "cwd must be an absolute path")
        options = evolve(self.options, dir=self.options.dir or Path(cwd))
        given = {each.name: _server(each, str(options.dir)) for each in servers or ()}
        warned.clear()
        with reported():
            talk = Conversation.of(options, id, view, servers=given)
        id, folder = talk.session, talk.setup.folder
        session = Session(talk, Updates(self.client, id, folder), self.has_forms, list(warned))
        talk.confirm = session.confirm
        # Not one that the session remembers, which was for a run with no editor.
        unasked = options.on_ask in ("deny", "pause")
        interpreter = talk.setup.interpreter.add(
            approval(options.on_ask) if unasked else provide(Approval).value(session),
            Buffers(self.client, id, folder, self.files).layer,
            on_event(session.updates.__call__),
        )
        await self.tasks.start(session.live, interpreter)
        self.sessions[id] = session
        return session


def _server(given: object, folder: str) -> StdioServer | HttpServer:
    if isinstance(given, schema.McpServerStdio):
        env = {variable.name: variable.value for variable in given.env}
        return StdioServer(given.command, tuple(given.args), env, folder)
    if isinstance(given, schema.HttpMcpServer | schema.SseMcpServer):
        headers = {header.name: header.value for header in given.headers}
        return HttpServer(given.url, headers, given.type == "sse")
    raise RequestError(INVALID, "an MCP server must be on stdio, HTTP or SSE")
