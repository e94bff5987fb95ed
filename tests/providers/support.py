"""Running the providers' layer against a stand-in."""

import base64
import json
import struct
import zlib

import pytest
from attrs import define, field

from effectagent.backends.providers import providers
from effectagent.backends.runtimes.live import run_sync
from effectagent.domain import ModelRequest, ToolResult, ToolSpec, UserMessage, Warned
from effectagent.kernel import Interpreter, effect, provide, service
from effectagent.services import Events, Model
from tests.standins.chat import ChatServer
from tests.standins.messages import MessagesServer
from tests.standins.responses import ResponsesServer

APIS = [ChatServer, ResponsesServer, MessagesServer]
each_api = pytest.mark.parametrize("api", APIS)
MODEL = service(Model)
TOOLS = (ToolSpec("look", "Look.", {"type": "object", "properties": {"at": {"type": "string"}}}),)
BUDGET = {"anthropic": {"thinking": {"type": "enabled", "budget_tokens": 1024}}}
HELLO = UserMessage("Hello.")


@define
class Heard:
    events: list = field(factory=list)

    def emit(self, event):
        self.events.append(event)

    @property
    def warnings(self):
        return [event.message for event in self.events if isinstance(event, Warned)]


def wired(server, heard=None, **options):
    layer = providers(**{"base_url": server.url} | options)
    return Interpreter(provide(Events).value(heard or Heard()), layer)


def complete(server, *messages, model=None, system="Be brief.", tools=TOOLS, **fields):
    request = ModelRequest(model or server.model, system, messages or (HELLO,), tools, **fields)
    return MODEL.complete(request)


def ask(server, model=None, heard=None, **options):
    """The result of one plain request."""
    return run_sync(complete(server, model=model), wired(server, heard, **options))


def info(server, model=None, **options):
    return run_sync(MODEL.info(model or server.model), wired(server, **options))


def play(server, program, heard=None, **options):
    """Run a generator function to its value."""
    return run_sync(effect(program)(), wired(server, heard, **options)).unwrap()


def step(server, history, **fields):
    """Add a reply to the history, and what follows it."""
    message = (yield from complete(server, *history, **fields)).message
    results = [ToolResult(made.id, made.name, f"Seen by {made.id}.") for made in message.calls]
    history += [message, *(results or [UserMessage("Go on.")])]


def aws_frame(event):
    """An event in the binary framing of Bedrock's streams."""
    fields = {b":message-type": b"event", b":event-type": b"chunk"}
    headers = b"".join(
        struct.pack(f">B{len(k)}sBH", len(k), k, 7, len(v)) + v for k, v in fields.items()
    )
    body = json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    frame = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + body
    return frame + struct.pack(">I", zlib.crc32(frame))
