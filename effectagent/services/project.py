"""What the system prompt is made from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from effectagent.domain import Environment, Instructions, Skill, ToolError
from effectagent.kernel import Effect


class Project(Protocol):
    """What the system prompt says of the workspace: its folder, instructions and skills.

    Laws:

    - Only `skill` can fail. A file that cannot be read is left out of the other answers.
    - Instructions come in order, from the most general to the most specific.
    """

    def environment(self) -> Effect[Environment]:
        """Give the working folder and the platform."""

    def instructions(self) -> Effect[Sequence[Instructions]]:
        """Give the user's own instructions, then those from the repository's root downwards."""

    def instructions_for(self, path: str) -> Effect[Sequence[Instructions]]:
        """Give the instructions in the folders between the working folder and this file."""

    def skills(self) -> Effect[Sequence[Skill]]:
        """Give every skill, in the order of their names."""

    def skill(self, name: str) -> Effect[str, ToolError]:
        """Give the body of the skill with this name."""
