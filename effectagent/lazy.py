"""Exports that load at first use, so that a program pays only for the parts that it names."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module


@contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector, which would walk all that an import makes again and again."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # Else the application has frozen objects of its own.
            gc.freeze()
            gc.unfreeze()  # The pair makes every object old, without a look at any.
        gc.enable()


def exports(package: str, homes: Mapping[str, str]) -> Callable[[str], object]:
    """A module's `__getattr__`, from the space-separated names that each module of ours holds."""
    modules = {name: home for home, names in homes.items() for name in names.split()}

    def find(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with importing():
            value = getattr(import_module(f"effectagent.{modules[name]}"), name)
        setattr(import_module(package), name, value)
        return value

    return find
