"""What the stand-ins share: a strict model server on loopback, whose replies a function decides.

    with ChatServer(lambda seen: f"You said {seen.messages[-1].text}", window=4096) as server:
        ...  # --model compatible/x --base-url {server.url}
    assert not server.refusals

The function gets a `Seen`, and gives text, an `AssistantMessage`, a `Reply`, a `ModelError` (sent
in the API's own form; kind "connection" cuts the stream), a `Raw` response, or `SILENCE`.
"""

import json
import re
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

from attrs import evolve, field, frozen

from effectagent.domain import (
    AssistantMessage,
    ContextOverflow,
    ModelError,
    ModelRequest,
    Reply,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
)

SILENCE = object()
NAMES = {"id": "reply-1", "model": "stand-in-2026"}
STATUSES = {
    "invalid": 400,
    "auth": 401,
    "quota": 402,
    "timeout": 408,
    "rate_limit": 429,
    "server": 500,
}


@frozen(kw_only=True)
class Seen(ModelRequest):
    """A request as the server understood it, and as it came."""

    tokens: int = 0
    body: dict = field(factory=dict, repr=False)
    raw: bytes = field(default=b"", repr=False)
    headers: dict = field(factory=dict, repr=False)
    path: str = ""


@frozen
class Raw:
    """Exactly this response. A list is a stream of events, bytes, and functions to call."""

    body: object
    status: int = 200
    headers: dict = field(factory=dict)
    drop: bool = False  # Close the socket without ending the body.


class Refused(Exception):
    pass


def require(condition, problem):
    if not condition:
        raise Refused(problem)


def in_turn(*replies):
    """A deciding function that gives these replies in order, and then the last for ever."""
    turns = count()
    return lambda seen: replies[min(next(turns), len(replies) - 1)]


_ids = count(1)


def call(name, **arguments):
    """A reply that calls one tool."""
    written = json.dumps(arguments, ensure_ascii=False)
    return AssistantMessage("", (ToolCall(f"call_{next(_ids)}", name, written),))


def shreds(text):
    size = max(3, len(text) // 6)
    return [text[at : at + size] for at in range(0, len(text), size)]


def tokens_in(message):
    calls = getattr(message, "calls", ())
    text = message.text + "".join(c.name + c.arguments for c in calls)
    return 4 + len(text.encode()) // 4 + 100 * len(getattr(message, "images", ()))


class StandIn:
    """A subclass reads a body (`understand`), and writes a reply (`stream`, `whole`, `error`)."""

    provider = endpoint = ""

    def __init__(
        self,
        decide=lambda seen: "Done.",
        *,
        window=128_000,
        key=None,  # If given, the only key that is accepted.
        tells_window=True,
        streams=True,  # If false, it ignores `stream`.
        thinks=False,  # Give reasoning data with each reply, and insist on its proper return.
        unsupported=(),  # Fields of the body that it refuses.
        routes=None,  # A `Raw` for each GET path, in place of the usual ones.
        record=True,
    ):
        self.decide, self.window, self.key, self.tells_window = decide, window, key, tells_window
        self.streams, self.thinks, self.unsupported = streams, thinks, unsupported
        self.routes, self.record = routes, record
        self.requests, self.refusals, self.gets, self.connections = [], [], [], []
        self.numbers = count(1)
        self.stopping = threading.Event()
        self._bugs = []

    def __enter__(self):
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.standin = self
        self.root = f"http://127.0.0.1:{self._server.server_port}"
        self.url = f"{self.root}/v1"
        self.model = f"{self.provider}/stand-in"
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self._server.shutdown()
        self._server.server_close()
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        if self._bugs:
            raise self._bugs[0]

    def respond(self, method, path, headers, raw):
        given = headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")
        if self.key and given != self.key:
            return self.error(ModelError(f"Incorrect API key provided: {given}", "auth"))
        route = path.partition("?")[0]
        if method == "GET":
            self.gets.append(route)
            if self.routes is not None:
                return self.routes.get(route, Raw("Not Found", 404))
            found = self.describe(route) if self.tells_window else None
            return Raw(found) if found else Raw("Not Found", 404)
        if not self.serves(route):
            return Raw("Not Found", 404)
        body = json.loads(raw)
        try:
            for name in self.unsupported:
                require(name not in body, f"Unsupported parameter: '{name}'")
            require(body.get("tools") != [], "tools must not be empty")
            require("tools" in body or "tool_choice" not in body, "tool_choice needs tools")
            request = self.understand(body)
            _check(request)
        except Refused as refused:
            self.refusals.append(str(refused))
            return self.error(ModelError(str(refused)))
        tools = json.dumps(body.get("tools", ""))
        tokens = len((request.system + tools).encode()) // 4 + sum(map(tokens_in, request.messages))
        seen = evolve(request, tokens=tokens, body=body, raw=raw, headers=headers, path=path)
        if self.record:
            self.requests.append(seen)
        if tokens + self.reserved(seen) > self.window:
            self.refusals.append(f"{tokens} tokens, in a window of {self.window}")
            return self.error(ContextOverflow("", limit=self.window), tokens)
        return self._answer(self.decide(seen), seen)

    def _answer(self, answer, seen):
        if isinstance(answer, ModelError) and answer.kind == "connection":
            return Raw(self.stream(Reply(AssistantMessage("This reply is cut short")), seen)[:4])
        if isinstance(answer, ModelError):
            return self.error(answer, seen.tokens)
        answer = AssistantMessage(answer) if isinstance(answer, str) else answer
        if isinstance(answer, AssistantMessage):
            answer = Reply(answer, Usage(seen.tokens, tokens_in(answer)))
        if not isinstance(answer, Reply):
            return answer
        streams = self.streams and seen.body.get("stream")
        return Raw(self.stream(answer, seen) if streams else self.whole(answer, seen))

    def serves(self, route):
        return route == self.endpoint

    def describe(self, route):
        if route == "/v1/models":
            return {"data": [{"id": name, "max_model_len": self.window} for name in self.names]}
        return None

    names = ("stand-in", "x")

    def reserved(self, seen):
        """Tokens that must fit the window beside the prompt."""
        return 0

    def error(self, error, tokens=0):
        """An error in OpenAI's form."""
        message, status, code = error.message, STATUSES.get(error.kind, 500), None
        if isinstance(error, ContextOverflow):
            code = "context_length_exceeded"
            message = (
                f"This model's maximum context length is {error.limit or self.window} tokens. "
                f"However, your messages resulted in {tokens} tokens."
            )
        elif error.kind == "quota":
            status, code = 429, "insufficient_quota"
        kind = "invalid_request_error" if status < 429 else code or "server_error"
        body = {"error": {"message": message, "type": kind, "param": None, "code": code}}
        return Raw(body, status, retry_headers(error))


def retry_headers(error):
    return {} if error.retry_after is None else {"retry-after": f"{error.retry_after:g}"}


def _check(request):
    """The rules of every API. Written apart from the product's own, so as to check those."""
    messages, owed, used = request.messages, set(), set()
    require(messages and isinstance(messages[0], UserMessage), "the user must speak first")
    require(not isinstance(messages[-1], AssistantMessage), "the assistant must not speak last")
    names = [tool.name for tool in request.tools]
    require(len(names) == len(set(names)), "tool names must be unique")
    for message in messages:
        calls = getattr(message, "calls", ())
        require(message.text.strip() or calls or getattr(message, "images", ()), "empty message")
        if isinstance(message, ToolResult):
            require(message.call_id in owed, f"no open call has the id {message.call_id!r}")
            owed.remove(message.call_id)
            continue
        require(not owed, f"calls with no result: {sorted(owed)}")
        for made in calls:
            require(re.fullmatch(r"[\w-]{1,40}", made.id, re.A), f"bad call id {made.id!r}")
            require(made.id not in used, f"repeated call id {made.id!r}")
            try:
                require(isinstance(json.loads(made.arguments), dict), "arguments are no object")
            except ValueError:
                raise Refused("arguments are not JSON") from None
            names.append(made.name)
            owed.add(made.id)
            used.add(made.id)
    require(not owed, f"calls with no result: {sorted(owed)}")
    for name in set(names):
        require(re.fullmatch(r"[\w-]{1,64}", name, re.A), f"bad tool name {name!r}")


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        """Clients hang up on purpose, and bugs are kept by the handler."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.standin.connections.append(self.connection)

    def do_GET(self):
        standin = self.server.standin
        length = int(self.headers.get("content-length", 0))
        raw = self.rfile.read(length)
        if len(raw) < length:  # The client was killed.
            raise ConnectionError
        headers = {name.lower(): value for name, value in self.headers.items()}
        try:
            response = standin.respond(self.command, self.path, headers, raw)
        except Exception as bug:
            standin._bugs.append(bug)
            response = Raw(f"the stand-in broke: {bug!r}", 400)
        if response is SILENCE:
            standin.stopping.wait()
            self.close_connection = True
        else:
            self._send(response)

    do_POST = do_GET

    def _send(self, response):
        body, streamed = response.body, isinstance(response.body, list)
        kind = "text/event-stream" if streamed else "application/json"
        self.send_response(response.status)
        for name, value in ({"content-type": kind} | response.headers).items():
            self.send_header(name, value)
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for part in body if streamed else [body]:
            if callable(part):
                part()
                continue
            if isinstance(part, dict):
                name = f"event: {part['type']}\n" if "type" in part else ""
                text = json.dumps(part, ensure_ascii=False)
                part = f"{name}data: {text}\n\n" if streamed else text
            if data := part.encode() if isinstance(part, str) else part:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
        if response.drop:
            self.close_connection = True
        else:
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass
