"""What an agent learns of the place where it works."""

from __future__ import annotations

from attrs import frozen


@frozen
class Environment:
    folder: str
    git: bool
    platform: str


@frozen
class Instructions:
    origin: str  # A file's path, or an MCP server's name.
    text: str
    tools: tuple[str, ...] = ()  # The tools of that server.


@frozen
class Skill:
    name: str
    description: str
    path: str
