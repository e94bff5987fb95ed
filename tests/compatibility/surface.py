"""The public surface, one promise a line. Run this file to add new ones to surface.txt."""

import importlib
import inspect
from pathlib import Path

import attrs
import typer

from effectagent.cli.app import app

FILE = Path(__file__).with_name("surface.txt")
MODULES = "kernel domain domain.log rules services layers presets testing"
MODULES += " testing.contracts testing.strategies"

# Most of a view is the loop's own state, so its public part is listed.
VIEW = "info length source profile history summary pins pending answer failure status steps"
VIEW += " compactions usage spent tokens window"

# The runtime's own members of public classes. The reference leaves them out, and they may change.
INTERNAL = {
    "Answered": "number question",
    "ContextOverflow": "model",
    "Cut": "notes drops",
    "Granted": "rules",
    "Hidden": "notes",
    "HttpServer": "oauth",
    "Operation": "arguments",
    "Profile": "check external",
    "Question": "number",
    "Refused": "borrowed",
    "SlidingWindow": "summaries",
    "Summarized": "notes",
    "Tool": "check",
}


def parameters(name, function, hidden=()):
    """One line each: its position if it has one, and whether it may be left out."""
    found = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, p in enumerate(found):
        if not p.name.startswith("_") and p.name not in hidden:
            place = f" at {position}" if p.kind <= p.POSITIONAL_OR_KEYWORD else ""
            yield f"{name}({p.name}{place})"
            if p.default is not p.empty:
                yield f"{name}({p.name} optional)"


def attributes(kind):
    """The names of a class's public fields, properties and methods."""
    if kind.__name__ == "View":
        return set(VIEW.split())
    fields = [field.name for field in attrs.fields(kind)] if attrs.has(kind) else []
    ours = [base for base in kind.__mro__ if base.__module__.startswith("effectagent")]
    found = {*fields, *(key for base in ours for key in vars(base))}
    return {m for m in found - internal(kind) if not m.startswith(("_", "test_", "pytestmark"))}


def internal(kind):
    return set(INTERNAL.get(kind.__name__, "").split())


def members(name, kind):
    if not getattr(kind, "_is_protocol", False) and inspect.isfunction(kind.__init__):
        private = attrs.has(kind) and any(f.name[0] == "_" for f in attrs.fields(kind))
        if not private and kind.__name__ not in ("Call", "Cut", "View"):
            yield from parameters(name, kind.__init__, internal(kind))
    for member in attributes(kind):
        yield f"{name}.{member}"
        if inspect.isroutine(value := getattr(kind, member, None)):
            yield from parameters(f"{name}.{member}", value)


def flags(path, command):
    yield path
    for parameter in command.params:
        yield from (f"{path} {flag}" for flag in parameter.opts)
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(f"{path} {name}", inner)


def exports():
    """Each public name in full, with its value."""
    for path in ["effectagent", *(f"effectagent.{name}" for name in MODULES.split())]:
        module = importlib.import_module(path)
        yield from ((f"{path}.{export}", getattr(module, export)) for export in module.__all__)


def current():
    lines = set(flags("$ effectagent", typer.main.get_command(app)))
    for path, value in exports():
        lines.add(name := path.removeprefix("effectagent."))
        if inspect.isclass(value):
            lines.update(members(name, value))
        elif inspect.isfunction(value):
            lines.update(parameters(name, value))
    return lines


def promised():
    return set(FILE.read_text().splitlines())


if __name__ == "__main__":
    FILE.write_text("".join(f"{line}\n" for line in sorted(promised() | current())))
