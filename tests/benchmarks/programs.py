"""The CPU time of whole programs, each a new process that talks to a server on loopback.

    python tests/benchmarks/programs.py [--rounds N] [PEER=PYTHON]...

Each program has one tool, and runs until the model stops calling it. The floor is a bare loop on
OpenAI's SDK, which all of them import. A peer is `agno` or `pydantic-ai`, with the Python of a
venv that holds it. The floor is measured in every venv, since what else is installed moves it.

The floor does not stream its replies, as effectagent does. The program `streamed` is the same bare
loop when it streams them, in about eight chunks each.

`cold` is a run with one call. `step` is what each of 200 more calls takes, with results of 2,000
characters. The programs take turns, and each figure is the least of its rounds.
"""

import argparse
import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from tests.standins.chat import ChatServer  # noqa: E402
from tests.standins.server import call  # noqa: E402

MORE = 200
PRELUDE = """
import sys, time
URL = sys.argv[1]

def page(number: int) -> str:
    "Read a page."
    if number % 200 == 0:
        print(time.process_time())
    return f"{number:4} " + "some words here" * 133
"""
PROGRAMS = {
    "floor": """
import json, openai
sdk, history = openai.OpenAI(base_url=URL), [{"role": "user", "content": "Read."}]
while history[-1]["role"] != "assistant":
    body = {"model": "x", "messages": history}
    message = sdk.post("/chat/completions", body=body, cast_to=object)["choices"][0]["message"]
    history.append(message)
    for asked in message.get("tool_calls", ()):
        text = page(**json.loads(asked["function"]["arguments"]))
        history.append({"role": "tool", "tool_call_id": asked["id"], "content": text})
print(message["content"])
""",
    "streamed": """
import json, openai
sdk, history = openai.OpenAI(base_url=URL), [{"role": "user", "content": "Read."}]
while True:
    body = {"model": "x", "messages": history, "stream": True}
    streaming = {"stream": True, "stream_cls": openai.Stream[object]}
    events = sdk.post("/chat/completions", body=body, cast_to=object, **streaming)
    deltas = [choice["delta"] for event in events for choice in event["choices"]]
    if not (shreds := [each for delta in deltas for each in delta.get("tool_calls", ())]):
        break
    asked, arguments = shreds[0], "".join(each["function"]["arguments"] for each in shreds)
    asked["function"]["arguments"], text = arguments, page(**json.loads(arguments))
    history.append({"role": "assistant", "tool_calls": [asked]})
    history.append({"role": "tool", "tool_call_id": asked["id"], "content": text})
print("".join(delta.get("content", "") for delta in deltas))
""",
    "effectagent": """
from effectagent import Agent, defaults
reader = Agent("compatible/x", tools=[page], context_window=1_000_000)
print(reader.ask("Read.").run_sync(defaults(base_url=URL)).unwrap().text)
""",
    "agno": """
from agno.agent import Agent
from agno.models.openai import OpenAIChat
reader = Agent(model=OpenAIChat(id="x", base_url=URL), tools=[page], telemetry=False)
print(reader.run("Read.").content)
""",
    "pydantic-ai": """
from pydantic_ai import Agent, UsageLimits
reader = Agent("openai-chat:x", tools=[page])
print(reader.run_sync("Read.", usage_limits=UsageLimits(request_limit=None)).output)
""",
}


class Server(ChatServer):
    """Takes whatever a peer sends, and asks for `calls` pages."""

    calls = 0

    def respond(self, method, path, headers, raw):
        if method != "POST":
            return super().respond(method, path, headers, raw)
        body = json.loads(raw)
        read = sum(message["role"] == "tool" for message in body["messages"])
        answer = call("page", number=read) if read < self.calls else "Done."
        return self._answer(answer, argparse.Namespace(body=body, tokens=len(raw) // 4))

    def whole(self, reply, seen):
        return {"id": "reply", "model": "x", "created": 1, **super().whole(reply, seen)}


def cpu_seconds(server, python, program, calls):
    """Of the whole process if it makes one call, and else of each call after the first."""
    server.calls = calls
    environment = {name: os.environ[name] for name in ("PATH", "HOME")}
    environment |= {"OPENAI_API_KEY": "none", "OPENAI_BASE_URL": server.url}
    environment |= {"PYDANTIC_AI_NO_BANNER": "1", "PYDANTIC_AI_NO_VERSION_CHECK": "1"}
    command = [python, "-c", PRELUDE + PROGRAMS[program], server.url]
    with subprocess.Popen(command, env=environment, cwd=ROOT, stdout=subprocess.PIPE) as process:
        *times, said = process.stdout.read().split() or [b""]
        usage = os.wait4(process.pid, 0)[2]
    if said != b"Done.":
        sys.exit(f"{program} did not finish")
    if calls == 1:
        return usage.ru_utime + usage.ru_stime
    return (float(times[-1]) - float(times[0])) / MORE


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("peers", nargs="*", metavar="PEER=PYTHON")
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    pythons = {"effectagent": sys.executable, **dict(peer.split("=", 1) for peer in given.peers)}
    times = defaultdict(list)
    with Server() as server:
        for _ in range(given.rounds):
            for calls in (1, 1 + MORE):
                for name, python in pythons.items():
                    for program in (name, "floor", "streamed")[: 2 if calls == 1 else 3]:
                        seconds = cpu_seconds(server, python, program, calls)
                        times[name, program, calls].append(seconds * 1000)
    print("ms               cold    floor     step    floor streamed")
    for name in pythons:
        cold = (f"{min(times[name, each, 1]):8.0f}" for each in (name, "floor"))
        steps = (min(times[name, each, 1 + MORE]) for each in (name, "floor", "streamed"))
        print(f"{name:12}", *cold, *(f"{each:8.2f}" for each in steps))


if __name__ == "__main__":
    main()
