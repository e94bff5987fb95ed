"""Measure one agent framework's own overhead on an N-step tool loop.

Usage: python tests/benchmarks/steps.py PEER N [--durable] [--sessions K] [--cap SECONDS]

A scripted in-process model calls one trivial tool N times, then answers. The model
never reads the history, so it is O(1) per call and all growth is the framework's.
Context limits are raised so that compaction never fires. Imports, agent construction
and a warm-up run are not timed. One JSON line is printed; `us_per_step` is process
CPU time (all threads) per tool step. A run that reaches the cap prints what it got
through, with `"timed_out": true`, and exits 124.

Run it with the interpreter of a venv that holds the peer (POSIX only):

    PEER             install             also, for --durable
    effectagent      (this project)
    agno             agno                sqlalchemy[asyncio]
    pydantic-ai      pydantic-ai-slim    pydantic-ai-harness
    langchain        langchain           langgraph-checkpoint-sqlite
    deepagents       deepagents          langgraph-checkpoint-sqlite
    openai-agents    openai-agents
    agentscope       agentscope>=2       agentscope[storage-sql,service] aiosqlite
    smolagents       smolagents          (has no persistence)

--durable keeps each store's defaults. All write at every step except agno, which saves
once per run, and agentscope, which saves once per reply, as its own chat service does.
"""

from __future__ import annotations

import argparse
import asyncio
import gc
import json
import os
import resource
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

SYSTEM = "You are a benchmark agent."
PROMPT = "Call the tool until you are done."
ANSWER = "done"
PAYLOAD = "lorem ipsum " * 16  # 192 characters; the tool adds an 8-character prefix
WARM_UP_STEPS = 3
NO_LIMIT = 10**9
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}

Run = Callable[[], Awaitable[str]]
"""Runs the current `Script` to its end and returns the agent's answer."""


@dataclass
class Script:
    """One session's plan, and what has happened so far."""

    steps: int
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    model_calls: int = 0
    tool_calls: int = 0


SCRIPT: ContextVar[Script] = ContextVar("script")


def next_step() -> int | None:
    """Return the argument of the next tool call, or None when it is time to answer."""
    script = SCRIPT.get()
    script.model_calls += 1
    return script.model_calls if script.model_calls <= script.steps else None


def do_work(i: int) -> str:
    """Count one tool call and return 200 characters."""
    SCRIPT.get().tool_calls += 1
    return f"{i:07d} {PAYLOAD}"


async def work(i: int) -> str:
    """Do one unit of work."""
    return do_work(i)


@asynccontextmanager
async def effectagent_peer(db: Path | None) -> AsyncIterator[Run]:
    """effectagent with its default layers; durable through its SQLite store."""
    from effectagent import Agent, defaults, open_runtime
    from effectagent.domain import AssistantMessage, ModelInfo, Reply, ToolCall
    from effectagent.services import Model

    class Scripted:
        async def info(self, model: str) -> ModelInfo:
            return ModelInfo(NO_LIMIT)

        async def complete(self, request: Any) -> Reply:
            if i := next_step():
                return Reply(AssistantMessage("", (ToolCall(f"call_{i}", "work", f'{{"i":{i}}}'),)))
            return Reply(AssistantMessage(ANSWER))

    agent = Agent("scripted", prompt=SYSTEM, tools=[work], max_steps=0)
    async with open_runtime(defaults(db=db).provide(Model, Scripted())) as runtime:

        async def run() -> str:
            return (await runtime.run(agent.ask(PROMPT))).unwrap().text

        yield run


@asynccontextmanager
async def agno_peer(db: Path | None) -> AsyncIterator[Run]:
    """Agno; durable through its `SqliteDb`, once per run."""
    from agno.agent import Agent
    from agno.models.base import Model
    from agno.models.response import ModelResponse

    async def respond(*_args: Any, **_kwargs: Any) -> ModelResponse:
        reply = ModelResponse(role="assistant")
        if i := next_step():
            asked = {"name": "work", "arguments": json.dumps({"i": i})}
            reply.tool_calls = [{"type": "function", "id": f"call_{i}", "function": asked}]
        else:
            reply.content = ANSWER
        return reply

    # A run that is async and not streamed calls `ainvoke` alone.
    methods = dict.fromkeys(Model.__abstractmethods__) | {"ainvoke": respond}
    store = None
    if db:
        from agno.db.sqlite import SqliteDb

        store = SqliteDb(db_file=str(db))
    model = type("Scripted", (Model,), methods)("scripted")
    agent = Agent(model=model, instructions=SYSTEM, tools=[work], db=store, telemetry=False)

    async def run() -> str:
        return (await agent.arun(PROMPT, session_id=SCRIPT.get().id)).content

    yield run


@asynccontextmanager
async def pydantic_ai_peer(db: Path | None) -> AsyncIterator[Run]:
    """Pydantic AI; durable through the harness's `StepPersistence`."""
    from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.usage import RequestUsage, UsageLimits

    async def respond(_messages: Any, _info: Any) -> ModelResponse:
        i = next_step()
        part = ToolCallPart("work", {"i": i}, f"call_{i}") if i else TextPart(ANSWER)
        # Without a usage, FunctionModel estimates one from the whole history.
        return ModelResponse([part], usage=RequestUsage(input_tokens=1))

    capabilities = []
    if db:
        from pydantic_ai_harness import step_persistence

        store = step_persistence.SqliteStepStore(database=db)
        capabilities.append(step_persistence.StepPersistence(store=store))
    agent = Agent(
        FunctionModel(respond),
        name="bench",
        instructions=SYSTEM,
        tools=[work],
        capabilities=capabilities,
    )

    async def run() -> str:
        limits = UsageLimits(request_limit=None)
        return (await agent.run(PROMPT, usage_limits=limits)).output

    yield run


@asynccontextmanager
async def langgraph_peer(db: Path | None, *, deep: bool) -> AsyncIterator[Run]:
    """LangChain's `create_agent`, or `create_deep_agent`; durable by checkpointer."""
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult

    if deep:
        from deepagents import create_deep_agent as create
    else:
        from langchain.agents import create_agent as create

    class Model(BaseChatModel):
        @property
        def _llm_type(self) -> str:
            return "scripted"

        def bind_tools(self, *_args: Any, **_kwargs: Any) -> Any:
            return self

        def _generate(self, *_args: Any, **_kwargs: Any) -> ChatResult:
            if i := next_step():
                call = {"name": "work", "args": {"i": i}, "id": f"call_{i}"}
                message = AIMessage("", tool_calls=[call])
            else:
                message = AIMessage(ANSWER)
            return ChatResult(generations=[ChatGeneration(message=message)])

        async def _agenerate(self, *_args: Any, **_kwargs: Any) -> ChatResult:
            return self._generate()

    async with AsyncExitStack() as stack:
        saver = None
        if db:
            from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

            opening = AsyncSqliteSaver.from_conn_string(str(db))
            saver = await stack.enter_async_context(opening)
        model = Model(profile={"max_input_tokens": NO_LIMIT})
        agent = create(model, [work], system_prompt=SYSTEM, checkpointer=saver)

        async def run() -> str:
            config = {
                "recursion_limit": NO_LIMIT,
                "configurable": {"thread_id": SCRIPT.get().id},
            }
            state = await agent.ainvoke({"messages": [("user", PROMPT)]}, config)
            return state["messages"][-1].content

        yield run


@asynccontextmanager
async def openai_agents_peer(db: Path | None) -> AsyncIterator[Run]:
    """OpenAI Agents SDK; durable through `SQLiteSession`."""
    import agents
    from agents.testing import assistant_message, function_call

    # Not `agents.testing.ScriptedModel`: it snapshots the history at every call.
    class Model(agents.Model):
        async def get_response(self, *_args: Any, **_kwargs: Any) -> Any:
            if i := next_step():
                item = function_call("work", {"i": i}, call_id=f"call_{i}")
            else:
                item = assistant_message(ANSWER)
            return agents.ModelResponse([item], agents.Usage(), response_id=None)

        def stream_response(self, *_args: Any, **_kwargs: Any) -> Any:
            raise NotImplementedError

    agents.set_tracing_disabled(True)
    tools = [agents.function_tool(work)]
    agent = agents.Agent("bench", instructions=SYSTEM, model=Model(), tools=tools)

    async def run() -> str:
        session = agents.SQLiteSession(SCRIPT.get().id, db) if db else None
        try:
            result = await agents.Runner.run(agent, PROMPT, max_turns=NO_LIMIT, session=session)
        finally:
            if session:
                session.close()
        return result.final_output

    yield run


@asynccontextmanager
async def agentscope_peer(db: Path | None) -> AsyncIterator[Run]:
    """AgentScope 2; durable through its service's SQL storage, once per reply."""
    from agentscope.agent import Agent, ReActConfig
    from agentscope.credential import CredentialBase
    from agentscope.formatter import OpenAIChatFormatter
    from agentscope.message import TextBlock, ToolCallBlock, UserMsg
    from agentscope.model import ChatModelBase, ChatResponse
    from agentscope.permission import PermissionBehavior, PermissionDecision
    from agentscope.tool import FunctionTool, Toolkit

    # `count_tokens` is inherited: the built-in providers pay for it too.
    class Model(ChatModelBase):
        formatter = OpenAIChatFormatter()

        async def _call_api(self, *_args: Any, **_kwargs: Any) -> ChatResponse:
            if i := next_step():
                block = ToolCallBlock(id=f"call_{i}", name="work", input=f'{{"i":{i}}}')
            else:
                block = TextBlock(text=ANSWER)
            return ChatResponse(content=[block], is_last=True)

    model = Model(
        CredentialBase(),
        "scripted",
        Model.Parameters(),
        stream=False,
        context_size=NO_LIMIT,
    )
    allow = PermissionDecision(behavior=PermissionBehavior.ALLOW, message="")
    toolkit = Toolkit(tools=[FunctionTool(work, permission=allow)])
    react = ReActConfig(max_iters=NO_LIMIT)

    async with AsyncExitStack() as stack:
        store = None
        if db:
            from agentscope.app.storage import AsyncSQLAlchemyStorage, SessionConfig

            opening = AsyncSQLAlchemyStorage(f"sqlite+aiosqlite:///{db}")
            store = await stack.enter_async_context(opening)

        async def run() -> str:
            # An Agent holds its conversation, so each session needs its own.
            agent = Agent("bench", SYSTEM, model, toolkit, react_config=react)
            reply = await agent.reply(UserMsg("user", PROMPT))
            if store:
                config = SessionConfig(workspace_id="bench")
                saved = await store.upsert_session("user", "bench", config, agent.state)
                for message in agent.state.context:
                    await store.upsert_message("user", saved.id, message)
            return reply.get_text_content()

        yield run


@asynccontextmanager
async def smolagents_peer(db: Path | None) -> AsyncIterator[Run]:
    """smolagents' `ToolCallingAgent`: synchronous, so sessions run one by one."""
    if db:
        raise SystemExit("smolagents has no persistence")
    import smolagents
    from smolagents.models import ChatMessageToolCall, ChatMessageToolCallFunction

    class Work(smolagents.Tool):
        name = "work"
        description = "Do one unit of work."
        inputs = {"i": {"type": "integer", "description": "Step."}}  # noqa: RUF012
        output_type = "string"

        def forward(self, i: int) -> str:
            return do_work(i)

    class Model(smolagents.Model):
        def generate(self, *_args: Any, **_kwargs: Any) -> Any:
            i = next_step()
            name, args = ("work", {"i": i}) if i else ("final_answer", {"answer": ANSWER})
            function = ChatMessageToolCallFunction(name=name, arguments=args)
            call = ChatMessageToolCall(function, id=f"call_{i}", type="function")
            return smolagents.ChatMessage("assistant", "", tool_calls=[call])

    agent = smolagents.ToolCallingAgent(
        [Work()],
        Model(),
        instructions=SYSTEM,
        max_steps=NO_LIMIT,
        verbosity_level=smolagents.LogLevel.OFF,
    )

    async def run() -> str:
        return str(agent.run(PROMPT))

    yield run


PEERS = {  # name: (distribution, context manager that yields a Run)
    "effectagent": ("effectagent", effectagent_peer),
    "agno": ("agno", agno_peer),
    "pydantic-ai": ("pydantic-ai-slim", pydantic_ai_peer),
    "langchain": ("langchain", partial(langgraph_peer, deep=False)),
    "deepagents": ("deepagents", partial(langgraph_peer, deep=True)),
    "openai-agents": ("openai-agents", openai_agents_peer),
    "agentscope": ("agentscope", agentscope_peer),
    "smolagents": ("smolagents", smolagents_peer),
}


async def play(run: Run, script: Script) -> None:
    """Run one session and check that it did exactly what the script says."""
    SCRIPT.set(script)
    answer = await run()
    expected = (ANSWER, script.steps, script.steps + 1)
    actual = (answer, script.tool_calls, script.model_calls)
    if actual != expected:
        raise AssertionError(f"(answer, tool, model calls): {actual} != {expected}")


def peak_rss_mb() -> float:
    """Return the whole process's peak resident memory, imports included."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return round(peak / (2**20 if sys.platform == "darwin" else 2**10), 1)


def bytes_in(folder: Path) -> int:
    """Return the size of a database with its journal files."""
    return sum(path.stat().st_size for path in folder.iterdir())


async def measure(args: argparse.Namespace, temp: tempfile.TemporaryDirectory) -> None:
    """Warm up, time the sessions and print the result."""
    distribution, peer = PEERS[args.peer]
    folder = Path(temp.name)
    scripts = [Script(args.steps) for _ in range(args.sessions)]
    row: dict[str, Any] = {
        "peer": args.peer,
        "version": version(distribution),
        "steps": args.steps,
    }

    def stop_clock() -> None:
        cpu_s, wall_s = time.process_time() - cpu, time.perf_counter() - wall
        done = sum(script.tool_calls for script in scripts)
        row.update(
            cpu_s=round(cpu_s, 4),
            wall_s=round(wall_s, 4),
            us_per_step=round(cpu_s * 1e6 / max(done, 1)),
            peak_rss_mb=peak_rss_mb(),
            base_rss_mb=base_rss_mb,
            sessions=args.sessions,
            steps_done=done,
            durable=args.durable,
        )

    def report() -> None:
        if args.durable:
            row["db_bytes"] = bytes_in(folder)  # includes the schema and the warm-up
        print(json.dumps(row), flush=True)

    def give_up() -> None:
        try:
            stop_clock()
            row["timed_out"] = True
            report()
            temp.cleanup()
        finally:
            os._exit(124)

    # A thread, because a peer that never yields to the loop cannot be cancelled.
    watchdog = threading.Timer(args.cap, give_up)
    async with peer(folder / "bench.db" if args.durable else None) as run:
        await play(run, Script(WARM_UP_STEPS))
        gc.collect()  # Or a full collection of what the imports made may fall in a short run.
        base_rss_mb = peak_rss_mb()
        watchdog.start()
        cpu, wall = time.process_time(), time.perf_counter()
        try:
            await asyncio.gather(*(play(run, script) for script in scripts))
        finally:
            watchdog.cancel()
        stop_clock()
    report()  # after the store has closed, so that SQLite has folded its WAL back


def main() -> None:
    """Parse the command line and run one measurement."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("steps", type=int, help="tool steps per session")
    parser.add_argument("--durable", action="store_true", help="persist to SQLite")
    parser.add_argument("--sessions", type=int, default=1, help="concurrent sessions")
    parser.add_argument("--cap", type=float, default=120, help="wall seconds allowed")
    args = parser.parse_args()
    if args.steps < 1 or args.sessions < 1:
        parser.error("steps and --sessions must be at least 1")
    os.environ.update(NO_TELEMETRY)
    temp = tempfile.TemporaryDirectory(prefix="steps_", ignore_cleanup_errors=True)
    with temp:
        asyncio.run(measure(args, temp))


if __name__ == "__main__":
    main()
