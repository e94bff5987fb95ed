"""What the tests of the core share."""

import pytest

from effectagent import Agent, run_pure
from effectagent.domain import Environment, ToolResult
from effectagent.kernel import service
from effectagent.layers import on_event
from effectagent.services import Sessions, Store
from effectagent.testing import ScriptedModel, StrictModel, doubles


def echo(text: str) -> str:
    """Say it back."""
    return text


def page(n: int, size: int = 100) -> str:
    """Read a page."""
    return f"Page {n}. " + "some plain words here " * size


class Bench:
    """A scripted model behind a strict one, and the interpreter around them."""

    def __init__(self, *script, window=128_000, advertised=None, layers=(), files=None, **more):
        self.script = more.pop("model", None) or ScriptedModel(*script, **more)
        self.model = StrictModel(self.script, window, advertised=advertised)
        self.events = []
        self.interpreter = doubles(self.model, files=files).add(
            *layers, on_event(self.events.append)
        )

    def run(self, effect, *layers, seed=None):
        return run_pure(effect, self.interpreter.add(*layers), seed=seed)

    def ask(self, prompt="Go.", **options):
        self.agent = Agent(**{"tools": [echo, page], **options})
        return self.run(self.agent.ask(prompt, session="s"))

    def view(self, session="s"):
        return self.run(service(Sessions).view(session)).unwrap()

    def log(self, session="s"):
        return [record.entry for record in self.run(service(Store).read(session)).unwrap()]

    def requests(self, purpose="turn", agent=None):
        found = (r for r in self.script.requests if r.purpose == purpose)
        return [r for r in found if agent in (None, r.source.agent)]

    def results(self, agent="main"):
        return [m for m in self.requests(agent=agent)[-1].messages if isinstance(m, ToolResult)]

    def heard(self, kind):
        return [event for event in self.events if isinstance(event, kind)]


def quick(count, values):
    """Parameters of which only the first few run by default. `pytest -m slow` runs the rest."""
    marks = [()] * count + [pytest.mark.slow] * len(values)
    return [pytest.param(value, marks=mark) for value, mark in zip(values, marks, strict=False)]


class NoProject:
    def environment(self):
        return Environment("/workspace", git=False, platform="unknown")

    def instructions(self):
        return ()

    def instructions_for(self, path):
        return ()

    def skills(self):
        return ()

    def skill(self, name):
        raise AssertionError(name)
