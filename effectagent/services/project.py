"""What the system prompt is made from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from effectagent.domain import Environment, Instructions, Skill, ToolError
from effectagent.kernel import Effect


class Project(Protocol):
    def environment(self) -> Effect[Environment]:
        """The working folder and the platform."""

    def instructions(self) -> Effect[Sequence[Instructions]]:
        """The user's own, then those from the repository's root down to the working folder."""

    def instructions_for(self, path: str) -> Effect[Sequence[Instructions]]:
        """Those in the folders below the working folder that lead to this file."""

    def skills(self) -> Effect[Sequence[Skill]]:
        """Every skill, by name."""

    def skill(self, name: str) -> Effect[str, ToolError]:
        """The body of one."""
