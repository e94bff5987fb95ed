"""The public surface, one promise a line. Run this file to add new ones to surface.txt."""

import importlib
import inspect
import re
from pathlib import Path

import attrs
import typer

from effectagent.cli.app import app
from effectagent.domain import View

FILE = Path(__file__).with_name("surface.txt")
MODULES = "kernel domain domain.log rules services layers presets testing"
MODULES += " testing.contracts testing.strategies"


def parameters(name, function):
    """One line each: its position if it has one, and whether it may be left out."""
    found = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, p in enumerate(found):
        if not p.name.startswith("_"):
            place = f" at {position}" if p.kind <= p.POSITIONAL_OR_KEYWORD else ""
            yield f"{name}({p.name}{place})"
            if p.default is not p.empty:
                yield f"{name}({p.name} optional)"


def members(name, kind):
    if kind is View:
        yield from (f"{name}.{each}" for each in re.findall(r"`([a-z]+)`", kind.__doc__))
        return
    if not getattr(kind, "_is_protocol", False) and inspect.isfunction(kind.__init__):
        private = (
            {f.alias for f in attrs.fields(kind) if f.name[0] == "_"} if attrs.has(kind) else ()
        )
        yield from () if private or kind.__name__ == "Call" else parameters(name, kind.__init__)
    fields = [field.name for field in attrs.fields(kind)] if attrs.has(kind) else []
    ours = [base for base in kind.__mro__ if base.__module__.startswith("effectagent")]
    for member in {*fields, *(key for base in ours for key in vars(base))}:
        if not member.startswith(("_", "test_", "pytestmark")):
            yield f"{name}.{member}"
            if inspect.isroutine(value := getattr(kind, member, None)):
                yield from parameters(f"{name}.{member}", value)


def flags(path, command):
    yield path
    for parameter in command.params:
        yield from (f"{path} {flag}" for flag in parameter.opts)
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(f"{path} {name}", inner)


def current():
    lines = set(flags("$ effectagent", typer.main.get_command(app)))
    for path in ["effectagent", *(f"effectagent.{name}" for name in MODULES.split())]:
        module = importlib.import_module(path)
        for export in module.__all__:
            name, value = f"{path}.{export}".removeprefix("effectagent."), getattr(module, export)
            lines.add(name)
            if inspect.isclass(value):
                lines.update(members(name, value))
            elif inspect.isfunction(value):
                lines.update(parameters(name, value))
    return lines


def promised():
    return set(FILE.read_text().splitlines())


if __name__ == "__main__":
    FILE.write_text("".join(f"{line}\n" for line in sorted(promised() | current())))
