"""Services that only the runtime's own parts call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from effectagent.kernel import Effect


class Secrets(Protocol):
    def known(self) -> Effect[Sequence[str]]:
        """The keys and tokens that no tool's result may show. It is asked after each call."""


class Bugs(Protocol):
    def report(self, message: str, error: BaseException) -> Effect[None]:
        """Tell the programmer of an exception that the run has survived."""
