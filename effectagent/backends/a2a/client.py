"""One conversation with a remote agent. No request ever leaves the origin that was declared.

It polls rather than streams: every server supports that, a dropped connection loses nothing, and
the task's id comes at once, which is what a cancellation needs.
"""

import json
import re
import uuid
import zlib
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from itertools import groupby
from typing import Any

import anyio
import httpx2
from a2a import types
from a2a.client import A2ACardResolver, Client, ClientCallContext, ClientConfig, ClientFactory
from a2a.client.errors import AgentCardResolutionError
from a2a.helpers import new_text_message
from a2a.types import Message, Part, Role, Task, TaskState
from a2a.utils.errors import A2AError, InvalidParamsError
from attrs import define, evolve, frozen
from google.protobuf.json_format import MessageToDict

from effectagent import State
from effectagent.backends.mcp.servers import HttpServer, redact
from effectagent.domain import AgentSpec, StoreError, ToolError
from effectagent.kernel import Effect, catch, effect, ensuring, service
from effectagent.services import Store

_GRACE = 2  # Seconds that a cancelled call may take to learn its task's id, and to cancel it.
_MISSED_POLLS = 10  # In a row. A server that only asks us to slow down has missed none.
_LONGEST_WAIT = 60  # Seconds, whatever a Retry-After says.
_UNDER_WAY = (TaskState.TASK_STATE_SUBMITTED, TaskState.TASK_STATE_WORKING)
_ENDINGS = {
    TaskState.TASK_STATE_FAILED: "failed",
    TaskState.TASK_STATE_CANCELED: "cancelled the task",
    TaskState.TASK_STATE_REJECTED: "rejected the task",
    TaskState.TASK_STATE_AUTH_REQUIRED: "needs further authorisation",
}
PATIENCE = 30  # Seconds to connect, and for a request that does no work.
MAX_REPLY = 32_000_000  # Bytes.
_BINDINGS = ["JSONRPC", "HTTP+JSON"]
_CARDS = ("/.well-known/agent-card.json", "/.well-known/agent.json")
_ITSELF = ("localhost", "127.0.0.1", "::1", "0.0.0.0", "::")
_CREDENTIAL = re.compile("auth|cookie|key|secret|token", re.IGNORECASE)
_MOST_KEPT = 10_000
# A conversation's context, the task that waits for its next prompt, and a digest of the question.
# The key is the context that we propose. A fork, or another address, has another key.
Places = dict[str, tuple[str, str, int]]
_PLACES = State("remote agent", Places, default={})


class Problem(Exception):
    """Completes the sentence "the remote agent ...". It may still hold secrets."""


@effect
async def call(
    agent: AgentSpec, server: HttpServer, prompt: str, session: str, seconds: float, kept: Places
) -> str:
    """Go on from where the session's log stands. `kept` stands in where there is no session."""
    info = await catch(StoreError)(service(Store).find(session))
    # Two people may both name a session "test", but hardly in the same microsecond.
    created = 0 if isinstance(info, StoreError) else info.created
    key = str(uuid.uuid5(uuid.NAMESPACE_URL, ascii(f"{agent.url} {session} {created}")))
    places = kept if isinstance(info, StoreError) else await _PLACES.get(session)

    @effect
    async def save() -> None:
        if talk.place != places.get(key, (key, "", 0)):
            places[key] = talk.place
            if places is not kept:  # If the store fails, the caller's next write reports it.
                await catch(StoreError)(_PLACES.put(session, key, talk.place))
            elif len(kept) > _MOST_KEPT:
                del kept[next(iter(kept))]

    talk = _Conversation(places.get(key, (key, "", 0)), save)
    return await ensuring(talk.ask(agent.name, server, prompt, seconds), save())


@define
class _Conversation:
    place: tuple[str, str, int]
    _save: Callable[[], Effect[None]]
    _reply: Task | Message | None = None

    @effect
    async def ask(self, name: str, server: HttpServer, prompt: str, seconds: float) -> str:
        # An answer may well mention the address, or a header that is no secret.
        keys = {key: value for key, value in server.headers.items() if _CREDENTIAL.search(key)}
        problem = f"timed out after {seconds:g} s, and may have done some of the work"
        try:
            with anyio.move_on_after(seconds):
                async with _connected(server) as client:
                    text = self._answer(await self._exchange(client, prompt))
                    return redact(evolve(server, url="", headers=keys), text)
        except Exception as error:
            problem = " ".join(redact(server, _explain(error)).split())[:2000]
        raise ToolError(f"the remote agent {name} {problem}")

    async def _exchange(self, client: Client, prompt: str) -> Task | Message:
        context, asking, question = self.place
        self.place = context, "", 0

        def is_pending(task: Task) -> bool:
            # A server may repeat its question before it takes up our answer.
            repeats = asking and task.status.HasField("message") and _digest(task) == question
            return task.status.state in _UNDER_WAY or bool(repeats)

        try:
            reply = await self._deliver(client, prompt, asking or None)
            await self._save()
            delay, missed, asked, poll = 0.02, 0, 0.0, ClientCallContext(timeout=PATIENCE)
            while isinstance(reply, Task) and is_pending(reply):
                await anyio.sleep(max(delay, asked))
                delay = min(delay * 1.5, 2)
                try:
                    task = await client.get_task(types.GetTaskRequest(id=reply.id), context=poll)
                    if not task.id:  # The SDK reads any stray JSON as an empty task.
                        raise ValueError("it is not a task")
                    reply = self._reply = task
                    missed, asked = 0, 0
                except Problem:
                    raise
                except Exception as error:  # The task goes on, whatever became of this poll.
                    status, asked = _status_and_wait(error)
                    if (missed := missed + (status != 429)) == _MISSED_POLLS:
                        raise
            return reply
        finally:
            if isinstance(self._reply, Task) and is_pending(self._reply):
                with anyio.move_on_after(_GRACE, shield=True), suppress(Exception):
                    await client.cancel_task(types.CancelTaskRequest(id=self._reply.id))

    async def _deliver(self, client: Client, prompt: str, task: str | None) -> Task | Message:
        """Send, and if cancelled meanwhile wait a little for the reply, which names the task."""
        scope, done = anyio.CancelScope(shield=True), anyio.Event()

        async def send(context: str | None) -> None:
            message = new_text_message(prompt, None, context, task, Role.ROLE_USER)
            async for event in client.send_message(types.SendMessageRequest(message=message)):
                self._reply = event.task if event.HasField("task") else event.message
                self.place = self._reply.context_id or self.place[0], "", 0

        async def sending() -> None:
            with scope:
                try:
                    await send(self.place[0])
                except InvalidParamsError:  # Some servers take only contexts that they made.
                    await send(None)
            done.set()

        async with anyio.create_task_group() as group:
            group.start_soon(sending)
            try:
                await done.wait()
            finally:
                scope.deadline = anyio.current_time() + _GRACE
        assert self._reply is not None
        return self._reply

    def _answer(self, reply: Task | Message) -> str:
        if isinstance(reply, Message):
            return text_of(reply.parts)
        state, said = reply.status.state, text_of(reply.status.message.parts)
        # An artifact's parts are often the chunks of one stream.
        made = [(each.name, body) for each in reply.artifacts if (body := text_of(each.parts, ""))]
        texts = [f"{name}:\n{body}" if name and len(made) > 1 else body for name, body in made]
        repeated = any(said == body for _, body in made)
        text = "\n\n".join([*texts, said] if said and not repeated else texts)
        if state == TaskState.TASK_STATE_INPUT_REQUIRED:
            self.place = self.place[0], reply.id, _digest(reply)
            return f"{text}\n\n[It needs more input: continue this task to give it.]".lstrip()
        if state != TaskState.TASK_STATE_COMPLETED:
            ending = _ENDINGS.get(state, "sent a task in no known state")
            raise Problem(f"{ending}: {said}" if said else ending)
        spoken = (m for m in reversed(reply.history) if m.role == Role.ROLE_AGENT)
        return text or text_of(next(spoken, Message()).parts)


def _digest(task: Task) -> int:
    return zlib.crc32(task.status.SerializeToString(deterministic=True))


def _status_and_wait(error: BaseException) -> tuple[int | None, float]:
    """The HTTP status of a failed poll, and the seconds that the server asked us to wait."""
    if not isinstance(cause := error.__cause__, httpx2.HTTPStatusError):
        return None, 0
    asked = cause.response.headers.get("retry-after", "")
    seconds = float(asked) if re.fullmatch(r"[0-9]+(\.[0-9]+)?", asked) else 0
    return cause.response.status_code, min(seconds, _LONGEST_WAIT)


def _explain(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    cause = error.__cause__ or error
    if isinstance(error, Problem):
        return str(error)
    if isinstance(cause, httpx2.HTTPStatusError):
        status = cause.response.status_code
        advice = ": check its headers" if status in (401, 403) else ""
        return f"answered HTTP {status} {httpx2.codes.get_reason_phrase(status)}{advice}"
    if isinstance(cause, httpx2.RequestError):
        where = cause.request.url.netloc.decode()
        return f"cannot be reached at {where}: {str(cause) or type(cause).__name__}"
    if isinstance(cause, httpx2.InvalidURL):
        return "has an address that is not valid"
    if isinstance(error, A2AError) and error is cause:
        return f"reported an error: {error}"
    return f"sent a reply that is not valid A2A ({type(cause).__name__})"


@asynccontextmanager
async def _connected(server: HttpServer) -> AsyncIterator[Client]:
    home = httpx2.URL(server.url)

    async def confine(request: httpx2.Request) -> None:
        if _origin(request.url) != _origin(home):
            raise Problem(
                f"points to another origin, {_origin(request.url)}, so nothing was sent there: "
                "if that is right, declare it as the url"
            )

    async def bound(response: httpx2.Response) -> None:
        if response.headers.get("content-encoding", "identity") != "identity":
            raise Problem("sent a compressed reply, which was not asked for")
        response.stream = _Bounded(response.stream)

    async with httpx2.AsyncClient(
        headers={**server.headers, "Accept-Encoding": "identity"},
        auth=(home.username, home.password) if home.userinfo else None,
        params=home.params or None,
        timeout=httpx2.Timeout(None, connect=PATIENCE),
        follow_redirects=True,
        event_hooks={"request": [confine], "response": [bound]},
    ) as http:
        card = await _card(http, home)
        usable = [each for each in card.supported_interfaces if each.protocol_binding in _BINDINGS]
        for interface in usable:
            # Many cards give the address that their server listens on, not the one that reaches it.
            url = home.join(interface.url)
            if url.port == home.port and url.host in (home.host, *_ITSELF):
                url = url.copy_with(scheme=home.scheme, host=home.host, username="", password="")
            interface.url = str(url)
        if not usable:
            raise Problem("offers neither JSON-RPC nor HTTP+JSON in its card")
        config = ClientConfig(
            streaming=False, polling=True, httpx_client=http, supported_protocol_bindings=_BINDINGS
        )
        yield ClientFactory(config).create(card)


async def _card(http: httpx2.AsyncClient, home: httpx2.URL) -> types.AgentCard:
    path = home.raw_path.partition(b"?")[0].decode().rstrip("/")
    places = [path] if path.endswith(".json") else [at + c for at in (path, "") for c in _CARDS]
    for place in dict.fromkeys(places):
        try:
            resolver = A2ACardResolver(http, _origin(home), place)
            return await resolver.get_agent_card(http_kwargs={"timeout": PATIENCE})
        except AgentCardResolutionError as error:
            if error.status_code not in (404, 405):
                raise
    raise Problem(f"has no agent card at {places[0]} (HTTP 404): check its url")


def _origin(url: httpx2.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


@frozen
class _Bounded(httpx2.AsyncByteStream):
    inner: Any

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self.inner:
            if (size := size + len(chunk)) > MAX_REPLY:
                raise Problem(f"sent a reply of more than {MAX_REPLY:,} bytes")
            yield chunk

    async def aclose(self) -> None:
        await self.inner.aclose()


def text_of(parts: Iterable[Part], between: str = "\n") -> str:
    """A message as text. `between` joins neighbouring texts, and each other part gets a line."""
    runs = groupby(parts, lambda part: part.HasField("text"))
    return "\n".join((between if is_text else "\n").join(map(_text, run)) for is_text, run in runs)


def _text(part: Part) -> str:
    if part.HasField("data"):  # Protobuf has only floats, so 3 arrives as 3.0.
        text = json.dumps(MessageToDict(part.data))
        data = json.loads(text, parse_float=lambda number: json.loads(number.removesuffix(".0")))
        return json.dumps(data, ensure_ascii=False)
    if part.HasField("url") or part.HasField("raw"):
        where = part.url or f"{len(part.raw):,} bytes, not shown"
        return f"[file {part.filename or part.media_type}: {where}]"
    return part.text
