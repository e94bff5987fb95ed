"""JSON Patch, as far as a `Changed` entry needs it."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, pairwise
from typing import Any


def patched(value: Any, patch: Iterable[Mapping[str, Any]]) -> Any:
    """Apply the patch of a `StateChanged` to a copy of JSON data. What a path lacks is made."""
    top = {"": value}
    copies: dict[int, Any] = {}
    for change in patch:
        keys = [key.replace("~1", "/").replace("~0", "~") for key in change["path"].split("/")]
        node: Any = top
        for key, inner in pairwise(keys):
            if id(child := node.get(key)) not in copies:
                kind = list if inner == "-" and not isinstance(child, dict) else dict
                child = node[key] = kind(child if isinstance(child, kind) else ())
                copies[id(child)] = child
            node = child
        if isinstance(node, list):
            node.append(change["value"])
        elif change["op"] == "remove":
            node.pop(keys[-1], None)
        else:
            node[keys[-1]] = change["value"]
    return top.get("")


class States(Mapping[str, Any]):
    """Values by name. A patch waits until its value is read, since applying it copies a map."""

    def __init__(self, old: Mapping[str, Any], name: str, patch: Iterable[Any]) -> None:
        # Each value has the patches that wait, as nested pairs with the latest outermost.
        parts = old._parts if isinstance(old, States) else {k: (v, ()) for k, v in old.items()}
        value, waiting = parts.get(name, (None, ()))
        self._parts: dict[str, Any] = {**parts, name: (value, (waiting, patch))}

    def __getitem__(self, name: str) -> Any:
        (value, waiting), patches = self._parts[name], []
        while waiting:
            waiting, patch = waiting
            patches.append(patch)
        self._parts[name] = (value := patched(value, chain(*reversed(patches)))), ()
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> Any:
        return dict, (dict(self),)
