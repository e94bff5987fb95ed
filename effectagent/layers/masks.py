"""Keeping keys out of what tools give, and so out of requests, the store and recordings."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import Any

from attrs import evolve

from effectagent.domain import ToolError
from effectagent.kernel import Call, Do, Effect, Interpreter, Layer, catch, fail, intercept
from effectagent.services import Tools

_SHORTEST_KEY = 12  # Anything shorter is a placeholder, such as "ollama".


def masking(keys: Iterable[str]) -> Layer:
    secrets = [key for key in map(str.strip, keys) if len(key) >= _SHORTEST_KEY]
    secrets.sort(key=len, reverse=True)

    def hide(text: str) -> str:
        return reduce(lambda text, key: text.replace(key, "[key]"), secrets, text)

    def masked(running: Effect[Any, Any]) -> Do[Any, Any]:
        output = yield from catch(ToolError)(running)
        if isinstance(output, ToolError):
            return (yield from fail(ToolError(hide(output.message))))
        return output if (text := hide(output.text)) == output.text else evolve(output, text=text)

    def mask(call: Call, proceed: Effect[Any, Any]) -> Any:
        return masked(proceed) if call.method == "run" else proceed

    return intercept(mask, Tools) if secrets else Interpreter()
