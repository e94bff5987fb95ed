"""The command line: a thin client of the library. The process is ours, so we tune its start."""

import gc
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType


class _LazyTypes(SourceFileLoader):
    """Loads each of the openai SDK's hundreds of modules of types only when it is used."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, _: object = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("openai.types") else None
        if spec and spec.origin and spec.submodule_search_locations:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        lines = re.findall(r"from (\.\S+) import (\([^)]*\)|.*)", self.get_source(self.name) or "")
        homes = {name: at for at, names in lines for name in re.findall(r"(\w+) as \1\b", names)}

        def find(name: str) -> object:
            if name in homes:
                return getattr(import_module(homes[name], self.name), name)
            vars(module).pop("__getattr__", None)  # It is no plain re-export: load all as usual.
            SourceFileLoader.exec_module(self, module)
            return getattr(module, name)

        vars(module)["__getattr__"] = find


def main() -> None:
    # Starting makes mostly what lasts, so collecting every 700 objects would free next to nothing.
    gc.set_threshold(200_000)
    sys.meta_path.insert(0, _LazyTypes)
    sys.modules.setdefault("trio", None)  # type: ignore[arg-type]  # httpcore would load it unused.
    try:
        from effectagent.coding.cli.app import invoke

        code = invoke(sys.argv[1:])
    except KeyboardInterrupt:
        code = 130
    gc.freeze()  # Or the exit would search all of it for cycles.
    sys.exit(code)
