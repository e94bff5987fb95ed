"""JSON Patch, as far as `State` needs it: a change is stored at the size of what changed."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, takewhile
from typing import Any

from msgspec.json import encode


def difference(old: Any, new: Any, path: str = "") -> Iterator[dict[str, Any]]:
    """The operations that turn `old` into `new`."""
    if isinstance(old, dict) and isinstance(new, dict):
        rest = iter(old)  # Order counts: from the first key out of place, all are added anew.
        kept = set(takewhile(lambda key: key in rest, new))
        yield from ({"op": "remove", "path": below(path, key)} for key in old if key not in kept)
        for key, value in new.items():
            if key not in kept:
                yield {"op": "add", "path": below(path, key), "value": value}
            elif encode(old[key]) != encode(value):  # As text, since 1 == True.
                yield from difference(old[key], value, below(path, key))
    elif isinstance(old, list) and isinstance(new, list) and encode(new[: len(old)]) == encode(old):
        yield from ({"op": "add", "path": f"{path}/-", "value": item} for item in new[len(old) :])
    elif encode(old) != encode(new):
        yield {"op": "replace", "path": path, "value": new}


def below(path: str, key: str) -> str:
    return f"{path}/{key.replace('~', '~0').replace('/', '~1')}"


def patched(value: Any, patch: Sequence[Mapping[str, Any]]) -> Any:
    """A changed copy, which shares all that has not changed. What a path lacks is made."""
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
