"""Checking an agent's functions and dependencies where it is declared, before any run."""

from __future__ import annotations

from collections.abc import Iterable
from types import NoneType
from typing import Any, is_typeddict

from effectagent.core.agent.functions import Own


def own_functions(prompt: Any, validate: Any, retries: int) -> Own:
    validators = tuple(validate) if isinstance(validate, Iterable) else (validate,)
    validators = tuple(each for each in validators if each is not None)
    if not all(map(callable, validators)):
        raise TypeError(f"validate takes a function or a list of them, not {validate!r:.60}")
    return Own(prompt if callable(prompt) else None, validators, retries)


def check_deps(declared: Any, wanted: Any, who: str) -> None:
    """Type checkers cannot see into a list of tools, so compare the classes here."""
    if wanted in (None, NoneType, Any, object) or not isinstance(wanted, type):
        return
    if declared is None:
        raise TypeError(f"{who} needs dependencies: declare the agent with deps={wanted.__name__}")
    if _is_nominal(wanted) and _is_nominal(declared) and not issubclass(declared, wanted):
        problem = f"{who} needs {wanted.__name__} as its dependencies"
        raise TypeError(f"{problem}, but the agent has deps={declared.__name__}")


def _is_nominal(kind: Any) -> bool:
    """Whether only a subclass can stand in for it."""
    return isinstance(kind, type) and not (is_typeddict(kind) or vars(kind).get("_is_protocol"))
