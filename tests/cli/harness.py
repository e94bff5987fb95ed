"""The installed command, in a process of its own."""

import atexit
import json
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

COMMAND = [sys.executable, "-m", "effectagent"]


@cache
def warm_command():
    """It starts far sooner than `COMMAND`, but takes no signals."""
    script, folder = str(Path(__file__).with_name("warm.py")), tempfile.TemporaryDirectory()
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    address = f"{folder.name}/socket"
    server = subprocess.Popen([sys.executable, "-P", script, "serve", address], **pipes)
    atexit.register(folder.cleanup)
    atexit.register(server.communicate)
    assert server.stdout.readline() == b"ready\n", server.stderr.read().decode()
    return [sys.executable, "-IS", script, "run", address]


class Cli:
    def __init__(self, folder):
        self.db, self.dir = folder / "sessions.db", folder / "work"
        self.dir.mkdir()

    def line(self, *arguments, server=None):
        model = ["--model", server.model, "--base-url", server.url] if server else []
        db = [] if "--db" in arguments else ["--db", self.db]
        return [*COMMAND, *map(str, (*arguments, *model, *db))]

    def __call__(self, *arguments, server=None, input="", **more):
        line = self.line(*arguments, server=server)
        if not more:
            line[: len(COMMAND)] = warm_command()
        done = subprocess.run(
            line, cwd=self.dir, input=input, capture_output=True, text=True, **more
        )
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def start(self, *arguments, server=None):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            self.line(*arguments, server=server), cwd=self.dir, text=True, **pipes
        )

    def json(self, *arguments, code=0, **more):
        done = self(*arguments, "--json", **more)
        assert done.returncode == code, done.stderr
        return json.loads(done.stdout)

    def refuses(self, *arguments, code, says, **more):
        done = self(*arguments, **more)
        assert (done.returncode, done.stdout) == (code, ""), done.stderr
        assert len(done.stderr.splitlines()) == 1 and says in done.stderr, done.stderr
