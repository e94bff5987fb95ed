"""The public names, and the members of each that the API reference must show."""

import importlib

import attrs

MODULES = "kernel domain domain.log rules services layers presets testing"
MODULES += " testing.contracts testing.strategies"

# Most of a view is the loop's own state, so its public part is listed.
VIEW = "info length source profile history summary pins state pending answer failure status steps"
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


def exports():
    """Each public name in full, with its value."""
    for path in ["effectagent", *(f"effectagent.{name}" for name in MODULES.split())]:
        yield from ((f"{path}.{name}", value) for name, value in published(path).items())


def published(path):
    """The public names of one module, with their values."""
    module = importlib.import_module(path)
    return {name: getattr(module, name) for name in module.__all__}
