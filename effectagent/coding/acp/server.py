"""The protocol's requests. Each session has its own runtime, for its folder and its servers."""

from __future__ import annotations

import io
import logging
import os
import stat
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from secrets import token_hex
from typing import Any, TypeVar, cast

import acp
import anyio
from acp import RequestError, schema
from acp.connection import StreamDirection, StreamEvent
from acp.core import DEFAULT_STDIO_BUFFER_LIMIT_BYTES
from anyio.abc import TaskGroup, TaskStatus
from attrs import Factory, define, evolve
from returns.result import Failure
from typer import Exit

from effectagent import open_runtime, run
from effectagent.coding.acp.buffers import buffers
from effectagent.coding.acp.session import (
    FAILED,
    INVALID,
    NOT_FOUND,
    EditorApproval,
    Session,
    message_of,
    servers_of,
)
from effectagent.coding.acp.updates import Updates
from effectagent.coding.cli.asking import approval
from effectagent.coding.cli.chat_commands import Conversation
from effectagent.coding.cli.options import (
    Options,
    database,
    remembered,
)
from effectagent.coding.cli.output import line, stop
from effectagent.domain import SessionNotFound, StoreError, View
from effectagent.extras import MissingExtra
from effectagent.kernel import Effect, provide, service
from effectagent.layers import on_event
from effectagent.presets import defaults
from effectagent.services import Approval, Sessions, Store

T = TypeVar("T")
PAGE = 200  # Stored sessions that one `session/list` looks through.


async def serve_stdio(options: Options) -> bool:
    """Serve until the editor closes standard input."""
    if not all(map(_is_channel, (sys.stdin.fileno(), sys.stdout.fileno()))):
        stop("acp talks to an editor, so its standard input and output must be pipes")
    reader, writer = await acp.stdio_streams(limit=DEFAULT_STDIO_BUFFER_LIMIT_BYTES)
    logging.getLogger("acp").addHandler(logging.NullHandler())  # The editor is told each error.
    with redirect_stdout(sys.stderr):  # A stray print would corrupt the protocol.
        await serve(options, writer, reader)
    return True


def _is_channel(descriptor: int) -> bool:
    """An event loop cannot wait on a file, nor on /dev/null."""
    mode = os.fstat(descriptor).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or os.isatty(descriptor)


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

    async def initialize(
        self,
        protocol_version: int,
        client_capabilities: schema.ClientCapabilities | None = None,
        **_: Any,
    ) -> schema.InitializeResponse:
        can = client_capabilities or schema.ClientCapabilities()
        self.files = can.fs or self.files
        self.has_forms = can.elicitation is not None and can.elicitation.form is not None
        return schema.InitializeResponse(
            protocol_version=acp.PROTOCOL_VERSION,
            agent_info=schema.Implementation(name="effectagent", version=version("effectagent")),
            auth_methods=[],
            agent_capabilities=schema.AgentCapabilities(
                load_session=True,
                prompt_capabilities=schema.PromptCapabilities(image=True, embedded_context=True),
                mcp_capabilities=schema.McpCapabilities(http=True, sse=True),
                session_capabilities=schema.SessionCapabilities(
                    list=schema.SessionListCapabilities(), close=schema.SessionCloseCapabilities()
                ),
            ),
        )

    async def new_session(
        self, cwd: str, mcp_servers: Sequence[object] | None = None, **_: Any
    ) -> schema.NewSessionResponse:
        id = token_hex(6)  # It is stored with its first prompt, since editors open many unused.
        session = await self._open(id, self._in(cwd), mcp_servers)
        return schema.NewSessionResponse(session_id=id, **session.choices())

    async def load_session(
        self, cwd: str, session_id: str, mcp_servers: Sequence[object] | None = None, **_: Any
    ) -> schema.LoadSessionResponse:
        options, earlier = self._in(cwd), self.sessions.get(session_id)
        view = await self._stored(service(Sessions).view(session_id))
        if earlier and earlier.busy:
            raise RequestError(INVALID, "a turn is under way: cancel it, or wait for it")
        if view is None and earlier is None:
            raise RequestError(NOT_FOUND, f"no session is named {line(session_id)}")
        if view and view.info.parent:
            raise RequestError(INVALID, f"that is a subagent's session: load {view.info.root}")
        session = await self._open(session_id, options, mcp_servers, view)
        if earlier:
            earlier.closing.set()
        await session.replay()
        self.tasks.start_soon(session.announce_commands)
        return schema.LoadSessionResponse(**session.choices())

    async def list_sessions(
        self, cwd: str | None = None, cursor: str | None = None, **_: Any
    ) -> schema.ListSessionsResponse:
        try:
            created, _colon, id = (cursor or "").partition(":")
            before = (float(created), id) if cursor else None
        except ValueError:
            raise RequestError(INVALID, "that is not a cursor from session/list") from None
        page = await self._stored(service(Store).newest(None, PAGE, before)) or []
        found = [
            schema.SessionInfo(
                session_id=info.id,
                cwd=info.workspace,
                title=line(info.title),
                updated_at=datetime.fromtimestamp(info.updated or info.created, UTC).isoformat(),
            )
            for info in page
            if cwd is None or info.workspace == os.path.realpath(cwd)
        ]
        more = f"{page[-1].created!r}:{page[-1].id}" if len(page) == PAGE else None
        return schema.ListSessionsResponse(sessions=found, next_cursor=more)

    async def prompt(
        self, session_id: str, prompt: Sequence[object], **_: Any
    ) -> schema.PromptResponse:
        reason = await self._named(session_id).prompt(message_of(prompt))
        return schema.PromptResponse(stop_reason=reason)

    async def set_session_mode(
        self, session_id: str, mode_id: str, **_: Any
    ) -> schema.SetSessionModeResponse:
        await self._named(session_id).choose("mode", mode_id)
        return schema.SetSessionModeResponse()

    async def set_config_option(
        self, config_id: str, session_id: str, value: str | bool, **_: Any
    ) -> schema.SetSessionConfigOptionResponse:
        await (session := self._named(session_id)).choose(config_id, value)
        options = session.choices()["config_options"]
        return schema.SetSessionConfigOptionResponse(config_options=options)

    async def cancel(self, session_id: str, **_: Any) -> None:
        if session := self.sessions.get(session_id):
            session.cancel()

    async def close_session(self, session_id: str, **_: Any) -> schema.CloseSessionResponse:
        if session := self.sessions.pop(session_id, None):
            session.closing.set()
        return schema.CloseSessionResponse()

    def observe(self, event: StreamEvent) -> None:
        """An editor drops updates for a session until it has been sent the session's id."""
        result = event.message.get("result")
        sent = event.direction is StreamDirection.OUTGOING and isinstance(result, Mapping)
        if sent and (session := self.sessions.get(event.message["result"].get("sessionId"))):
            self.tasks.start_soon(session.announce_commands)

    def _named(self, id: str) -> Session:
        if (session := self.sessions.get(id)) is None:
            raise RequestError(NOT_FOUND, f"no open session is named {line(id)}")
        return session

    def _in(self, cwd: str) -> Options:
        if not os.path.isabs(cwd):
            raise RequestError(INVALID, "cwd must be an absolute path")
        return evolve(self.options, dir=self.options.dir or Path(cwd))

    async def _stored(self, reading: Effect[T, StoreError]) -> T | None:
        with _reported():
            interpreter = defaults(db=database(self.options.db))
        result = await run(reading, interpreter)
        if isinstance(result, Failure) and not isinstance(result.failure(), SessionNotFound):
            raise RequestError(FAILED, line(str(result.failure()), 2000))
        return result.value_or(None)

    async def _open(
        self, id: str, options: Options, servers: Sequence[object] | None, view: View | None = None
    ) -> Session:
        on_ask = options.on_ask  # One that the session remembers was for a run with no editor.
        with _reported() as warnings:
            if view:
                options = remembered(options, view, same_run=False)
            talk = Conversation.of(options, id, view, servers=servers_of(servers, str(options.dir)))
        setup = talk.setup
        updates = Updates(self.client, id, setup.folder)
        session = Session(talk, updates, warnings)
        editor = EditorApproval(updates, self.has_forms, session.cancel)
        talk.confirm = editor.confirm
        asking = (
            approval(on_ask) if on_ask in ("deny", "pause") else provide(Approval).value(editor)
        )
        interpreter = setup.interpreter.add(
            asking, buffers(self.client, id, setup.folder, self.files), on_event(updates.__call__)
        )

        async def live(task_status: TaskStatus[None]) -> None:
            async with open_runtime(interpreter) as session.runtime:
                task_status.started()
                try:
                    await session.closing.wait()
                finally:
                    await session.finish()

        await self.tasks.start(live)
        self.sessions[id] = session
        return session


@contextmanager
def _reported() -> Iterator[list[str]]:
    """The commands' set-up speaks on stderr, which an editor hides. So pass on what it says."""
    said, warnings = io.StringIO(), list[str]()
    try:
        with redirect_stderr(said):
            yield warnings
    except MissingExtra as error:
        raise RequestError(FAILED, str(error)) from None
    except Exit:
        problem = said.getvalue().splitlines()[-1].removeprefix("error: ")
        raise RequestError(INVALID, problem) from None
    finally:
        sys.stderr.write(said.getvalue())
    warnings += (each.removeprefix("warning: ") for each in said.getvalue().splitlines())
