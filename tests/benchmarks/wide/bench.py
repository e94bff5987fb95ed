"""A new store and workspace with a scripted model, and the four ways in to them."""

import asyncio
import os
import socket
import tempfile
from contextlib import asynccontextmanager, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import acp
import httpx

from effectagent import Agent, defaults, open_runtime, run_sync
from effectagent.coding.acp.server import serve
from effectagent.coding.cli.app import invoke
from effectagent.coding.cli.options import Options
from effectagent.kernel import effect, provide
from effectagent.presets import ag_ui_app
from effectagent.services import Model
from effectagent.testing import FunctionModel

MODEL = "ollama/test"


@contextmanager
def opened(server):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        bench = Bench(folder, server.url() if server else str(folder / "sessions.db"))
        if server:
            server.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        bench.run(Agent().sessions())  # It makes the tables.
        homes = dict.fromkeys(("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"), str(folder / "home"))
        with (
            patch.dict(os.environ, homes),
            patch("effectagent.coding.cli.setup.providers", lambda **_: bench.model),
        ):
            yield bench


class Bench:
    """Each use opens the store again, as a new process would."""

    def __init__(self, folder, db):
        self.folder, self.db, self.work = folder, db, folder / "work"
        self.work.mkdir()
        self.model = provide(Model).value(FunctionModel(self._reply, window=1_000_000))
        self.world = defaults(workspace=self.work, db=db).add(self.model)
        self.lines, self.last = iter(()), None

    def _reply(self, request):
        if request.purpose != "turn" or request.source.depth:
            return "All is well."
        self.last = request.messages[-1]
        assert not getattr(self.last, "is_error", False), self.last.text
        return next(self.lines, "Done.")

    def say(self, lines):
        """Give the main agent's next replies. After them it says that it is done."""
        self.lines = iter(lines)

    def run(self, work, *layers):
        return run_sync(work, self.world.add(*layers)).unwrap()

    def each(self, works, *layers):
        """Run them one after another, on one runtime."""

        @effect
        def in_turn():
            for work in works:
                yield from work

        self.run(in_turn(), *layers)

    def events(self):
        async def read():
            async with open_runtime(self.world) as runtime:
                async for event in runtime.events("s", follow=False):
                    last = event
                assert last.cursor

        asyncio.run(read())

    def command(self, line):
        """It runs in this process, since the start of another would hide the growth."""
        arguments, output = [*line.split(), "--db", self.db], self.folder / "output"
        if arguments[0] == "run":
            arguments += ["--model", MODEL, "--dir", str(self.work), "--max-steps", "0"]
        with (
            output.open("w") as file,
            open(os.devnull) as nothing,
            redirect_stdout(file),
            redirect_stderr(file),
            patch("sys.stdin", nothing),
            patch("warnings.showwarning"),
        ):
            code = invoke(arguments)
        assert code == 0, output.read_text()[-1000:]

    def post(self, agent, *messages):
        """Make one AG-UI request for the thread `s`."""

        async def identify(_):
            return "ann", None

        async def posting():
            async with open_runtime(self.world) as runtime:
                transport = httpx.ASGITransport(ag_ui_app(agent, runtime, identify=identify))
                async with httpx.AsyncClient(transport=transport) as client:
                    body = {"threadId": "s", "runId": "r", "messages": messages}
                    return (await client.post("http://localhost/", json=body)).text

        sent = asyncio.run(posting())
        assert "RUN_FINISHED" in sent[-1000:], sent[-1000:]

    def edit(self, use):
        """Call `use` with an editor's link to the ACP server, and the workspace's arguments."""

        async def using():
            async with self._link() as link:
                await use(link, {"cwd": str(self.work), "mcp_servers": []})

        asyncio.run(using())

    @asynccontextmanager
    async def _link(self):
        ours, theirs = [await asyncio.open_connection(sock=end) for end in socket.socketpair()]
        options = Options(model=MODEL, db=self.db, max_steps=0)
        serving = asyncio.create_task(serve(options, *ours[::-1]))
        link = acp.connect_to_agent(Editor(), *theirs[::-1], use_unstable_protocol=True)
        try:
            await link.initialize(protocol_version=1)
            yield link
        finally:
            theirs[1].write_eof()
            await serving
            await link.close()
            theirs[1].close()
            ours[1].close()


class Editor:
    async def session_update(self, session_id, update, **_):
        pass
