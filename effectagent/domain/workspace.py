"""What an agent learns of the place where it works."""

from __future__ import annotations

from attrs import frozen

from effectagent.domain.permissions import Access


@frozen
class Environment:
    """Where the agent works, as the system prompt tells the model.

    Attributes:
        folder: The path of the working folder.
        git: Whether that folder is in a git repository.
        platform: The name of the operating system.
    """

    folder: str
    git: bool
    platform: str


@frozen
class Instructions:
    """Standing orders for the model, such as the contents of an `AGENTS.md` file.

    Attributes:
        origin: The path of the file, or the name of the MCP server, that they come from.
        text: The orders themselves.
        tools: The tools of that server.
        needs: What the permission rules must allow for an agent to be given them.
    """

    origin: str
    text: str
    tools: tuple[str, ...] = ()
    needs: tuple[Access, ...] = ()


@frozen
class Skill:
    """Instructions that the model loads only when it needs them.

    Attributes:
        name: What the model asks for.
        description: Tells the model when to load it.
        path: The file that holds its body.
    """

    name: str
    description: str
    path: str
