"""Exports that load at first use, ours and an SDK's, so a program pays only for what it names."""

import dis
import gc
import re
import sys
import threading
from collections.abc import Iterator, Sequence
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


def export(package: str) -> None:
    """Publish the names that the calling module imports under `TYPE_CHECKING`, each at first use.

    They are read from its bytecode, which is there even where the source is not. Write each as
    `name as name`, which tells type checkers that it is public.
    """
    published, homes, home = vars(sys.modules[package]), {}, ""
    for step in dis.get_instructions(sys._getframe(1).f_code):
        if step.opname == "IMPORT_NAME":
            home = step.argval
        elif step.opname == "IMPORT_FROM" and home.startswith("effectagent.") and home != __name__:
            homes[step.argval] = home

    def find(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with importing():
            return published.setdefault(name, getattr(import_module(homes[name]), name))

    published.update(__all__=sorted(homes), __getattr__=find, __dir__=lambda: {*published, *homes})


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
