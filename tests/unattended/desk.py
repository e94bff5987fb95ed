"""A real workspace with checkpoints, and an agent whose turns are lists of commands."""

import os
import stat

from effectagent import Agent, allow
from effectagent.backends.runtimes.live import run_sync
from effectagent.kernel import provide, service
from effectagent.layers import checkpoints, on_event
from effectagent.presets import defaults
from effectagent.services import Model, Sessions
from effectagent.testing import ScriptedModel, call


def tree(folder):
    """Every path with its type, mode and bytes."""
    found = {}
    for above, folders, files in os.walk(folder):
        for path in (os.path.join(above, name) for name in (*folders, *files)):
            mode, content = os.lstat(path).st_mode, None
            if stat.S_ISLNK(mode):
                content = os.readlink(path)
            elif stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    content = file.read()
            found[os.path.relpath(path, folder)] = (oct(mode), content)
    return found


class Desk:
    def __init__(self, folder, db=None, kept=None):
        self.work, self.kept = folder / "work", kept or folder / "kept"
        self.work.mkdir()
        self.events, self.turns = [], 0
        self.agent = Agent(tools=["*"], permissions=[allow("bash"), allow("edit")])
        self.world = defaults(workspace=self.work, db=db).add(on_event(self.events.append))
        self.layer = checkpoints(self.kept)

    def run(self, effect, *layers):
        return run_sync(effect, self.world.add(self.layer, *layers))

    def turn(self, *steps, **more):
        self.turns += 1
        calls = (call("bash", command=step) if isinstance(step, str) else step for step in steps)
        model = provide(Model).value(ScriptedModel(*calls, "Done.", **more))
        self.run(self.agent.ask(f"Turn {self.turns}.", session="s"), model).unwrap()

    def rewind(self, turn=None, **options):
        return self.run(self.agent.rewind("s", turn, **options))

    def redo(self, **options):
        return self.run(self.agent.redo("s", **options))

    def view(self):
        return self.run(service(Sessions).view("s")).unwrap()
