"""Mistakes in how a program is put together. They must reach the programmer.

The loop turns whatever a tool raises into a result for the model. A model cannot mend a missing
service or a broken test double, so such errors carry a mark that lets them through.
"""

from __future__ import annotations

from typing import TypeVar

Raised = TypeVar("Raised", bound=BaseException)


class MissingService(LookupError):
    """The interpreter lacks a service that something needs."""

    _is_mistake = True


def mistake(error: Raised) -> Raised:
    """Mark an error of any class as the programmer's to hear of."""
    vars(error)["_is_mistake"] = True
    return error


def is_mistake(error: BaseException) -> bool:
    """Whether an error must reach the programmer, and so never becomes a tool's result."""
    if isinstance(error, BaseExceptionGroup) and any(map(is_mistake, error.exceptions)):
        return True
    # Not `hasattr` of the error itself, whose `__getattr__` may give anything, or raise.
    return "_is_mistake" in vars(error) or hasattr(type(error), "_is_mistake")
