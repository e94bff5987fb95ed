"""The Protocols that an interpreter provides. Each method returns an effect."""

from effectagent.services.core import (
    Approval,
    Compaction,
    Events,
    Loop,
    Model,
    Opening,
    Remote,
    Sessions,
    SystemPrompt,
    Tasks,
    Tokens,
)
from effectagent.services.project import Project
from effectagent.services.storage import Memory, Store
from effectagent.services.system import Exit, Files, Location, Shell
from effectagent.services.tools import Catalog, Mcp, Tool, ToolContext, ToolOutput, Tools

__all__ = [
    "Approval",
    "Catalog",
    "Compaction",
    "Events",
    "Exit",
    "Files",
    "Location",
    "Loop",
    "Mcp",
    "Memory",
    "Model",
    "Opening",
    "Project",
    "Remote",
    "Sessions",
    "Shell",
    "Store",
    "SystemPrompt",
    "Tasks",
    "Tokens",
    "Tool",
    "ToolContext",
    "ToolOutput",
    "Tools",
]
