"""Client CPU for one long request through each adapter.

    python tests/benchmarks/adapters.py [MESSAGES] [--steps N]

Prints a JSON line for each adapter. A step adds a call and its result to the history, sends it
all, and reads a short streamed reply with priced usage. `cpu_ms` is the median of the process's
CPU time for a step. `cold_ms` is a request whose messages are all new, as after a resume. The
server runs in another process, and answers without reading, so none of its work is counted.
`sdk_ms` is the floor: the SDK alone, posting as many ready bytes and reading the same reply
unparsed. It alternates with the steps, so that a busy machine slows both alike.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import anthropic
import anyio
import httpx2
import openai

sys.path.insert(0, str(Path(__file__).parents[2]))

from effectagent.backends.providers import providers
from effectagent.backends.runtimes.live import open_runtime
from effectagent.domain import (
    AssistantMessage,
    ModelRequest,
    Reply,
    ToolCall,
    ToolResult,
    ToolSpec,
    Usage,
    UserMessage,
)
from effectagent.kernel import Interpreter, effect, provide, service
from effectagent.services import Events, Model
from tests.standins.chat import ChatServer
from tests.standins.messages import MessagesServer
from tests.standins.responses import ResponsesServer
from tests.standins.server import Raw, Seen

MODELS = {
    "compatible/gpt-4o": ChatServer,
    "openai/gpt-4o": ResponsesServer,
    "anthropic/claude-sonnet-4-5": MessagesServer,
}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = tuple(ToolSpec(f"tool_{n}", "Reads a file. " * 10, SCHEMA) for n in range(10))


def serve():
    reply = Reply(AssistantMessage("I will read the next file."), Usage(50_000, 20))
    seen = Seen("", "", (), body={"stream_options": {"include_usage": True}})
    with ExitStack() as stack:
        for api in MODELS.values():
            server = stack.enter_context(api())
            stream = Raw(server.stream(reply, seen))
            server.respond = lambda method, *_, r=stream: r if method == "POST" else Raw("", 404)
            print(server.url, flush=True)
        sys.stdin.read()


def exchange(number):
    made = ToolCall(f"call_{number}", "tool_0", json.dumps({"path": f"src/file_{number}.py"}))
    result = ToolResult(made.id, made.name, f"{number}: a line of the file\n" * 16)
    return [AssistantMessage("I will read the next file.", (made,)), result]


def history(size):
    return [UserMessage("Read every file.")] + [m for n in range(size // 2) for m in exchange(n)]


class Quiet:
    def emit(self, event):
        pass


async def measure(model, url, size, steps):
    interpreter = Interpreter(provide(Events).value(Quiet()), providers(base_url=url))
    sdk = anthropic.AsyncAnthropic if model.startswith("anthropic") else openai.AsyncOpenAI
    async with open_runtime(interpreter) as runtime, sdk(base_url=url) as client:

        async def bare(body):
            start = time.process_time()
            response = await client.post("/", cast_to=httpx2.Response, content=body, stream=True)
            await response.aread()
            return (time.process_time() - start) * 1000

        @effect
        async def send(messages):
            request = ModelRequest(model, "Be careful. " * 300, messages, TOOLS, room=50_000)
            start = time.process_time()
            reply = await service(Model).complete(request)
            spent = time.process_time() - start
            assert reply.message.text and reply.usage.cost
            return spent * 1000

        @effect
        async def run():
            await send(history(2))  # Imports and connects.
            cold = [await send(history(size)) for _ in range(5)]
            messages, warm, floor, body = history(size), [], [], b" " * 330 * size
            await send(messages)
            for step in range(steps):
                messages += exchange(size + step)
                warm.append(await send(messages))
                floor.append(await bare(body))
            return warm, floor, cold

        warm, floor, cold = (await runtime.run(run())).unwrap()
    figures = {"cpu_ms": warm, "sdk_ms": floor, "cold_ms": cold}
    medians = {name: round(statistics.median(times), 2) for name, times in figures.items()}
    return {"model": model, "messages": size} | medians


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("messages", type=int, nargs="?", default=1000)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve()
    os.environ.update(OPENAI_API_KEY="none", ANTHROPIC_API_KEY="none")
    command = [sys.executable, __file__, "--serve"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        for model in MODELS:
            url = server.stdout.readline().strip()
            print(json.dumps(anyio.run(measure, model, url, arguments.messages, arguments.steps)))
    return None


if __name__ == "__main__":
    main()
