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
from effectagent.services.helpers import holding, is_answered, owned
from effectagent.services.project import Project
from effectagent.services.rewinds import Move, Rewinds
from effectagent.services.seams import Background, Mending, Profiles, Review, Secrets, Shortlist
from effectagent.services.storage import Memory, Store
from effectagent.services.system import Exit, Files, Location, Shell
from effectagent.services.tools import Catalog, Mcp, Tool, ToolContext, ToolOutput, Tools

__all__ = [
    "Approval",
    "Background",
    "Catalog",
    "Compaction",
    "Events",
    "Exit",
    "Files",
    "Location",
    "Loop",
    "Mcp",
    "Memory",
    "Mending",
    "Model",
    "Move",
    "Opening",
    "Profiles",
    "Project",
    "Remote",
    "Review",
    "Rewinds",
    "Secrets",
    "Sessions",
    "Shell",
    "Shortlist",
    "Store",
    "SystemPrompt",
    "Tasks",
    "Tokens",
    "Tool",
    "ToolContext",
    "ToolOutput",
    "Tools",
    "holding",
    "is_answered",
    "owned",
]
