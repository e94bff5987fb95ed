"""Exports that load at first use, ours and an SDK's, so a program pays only for what it names."""

import gc
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_IMPORTING = threading.Lock()


@contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector, which would walk all that an import makes again and again."""
    if not gc.isenabled():
        yield
        return
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        # Done at every run, this would keep garbage for ever. An application may freeze its own.
        if len(sys.modules) > modules and not gc.get_freeze_count():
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


def load(module: str) -> Any:
    """Import an SDK from a worker thread. Two at once could each see half of what they share."""
    with _IMPORTING:
        if _LazyTypes not in sys.meta_path:
            sys.meta_path.insert(0, _LazyTypes)
        return import_module(module)


class _LazyTypes(SourceFileLoader):
    """Loads each of the openai SDK's hundreds of modules of types only when it is used."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, _: object = None
    ) -> ModuleSpec | None:
        if not name.startswith("openai.types"):
            return None
        spec = PathFinder.find_spec(name, path)
        if not (spec and spec.submodule_search_locations and type(spec.loader) is SourceFileLoader):
            return None
        spec.loader = cls(name, spec.loader.path)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        lines = re.findall(r"from (\.\S+) import (\([^)]*\)|.*)", self.get_source(self.name) or "")
        homes = {name: at for at, names in lines for name in re.findall(r"(\w+) as \1\b", names)}
        asked: set[int] = set()  # The threads that have loaded all of it, or are doing so.

        def load_all() -> dict[str, Any]:
            if (thread := threading.get_ident()) not in asked:
                asked.add(thread)
                SourceFileLoader.exec_module(self, module)
            return vars(module)

        def find(name: str) -> object:
            if name in homes:
                return getattr(import_module(homes[name], self.name), name)
            if PathFinder.find_spec(inner := f"{self.name}.{name}", module.__path__):
                return import_module(inner)
            if name in load_all():  # It is no plain re-export.
                return vars(module)[name]
            raise AttributeError(f"module {self.name!r} has no attribute {name!r}")

        vars(module).update(__getattr__=find, __dir__=lambda: list(load_all()))
