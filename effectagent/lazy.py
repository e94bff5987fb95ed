"""Exports that load at first use, so that a program pays only for the parts that it names."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from importlib import import_module


def exports(package: str, homes: Mapping[str, str]) -> Callable[[str], object]:
    """A module's `__getattr__`, from the space-separated names that each module of ours holds."""
    modules = {name: home for home, names in homes.items() for name in names.split()}

    def find(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(import_module(f"effectagent.{modules[name]}"), name)
        setattr(import_module(package), name, value)
        return value

    return find
