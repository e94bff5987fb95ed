"""JSON Patch, as far as a `Changed` entry needs it."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any


def patched(value: Any, patch: Sequence[Mapping[str, Any]]) -> Any:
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
