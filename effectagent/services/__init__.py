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
from effectagent.services.helpers import OPERATOR, holding, is_answered, owned, owner_of
from effectagent.services.project import Project
from effectagent.services.questions import Questions
from effectagent.services.rewinds import Move, Rewinds
from effectagent.services.seams import (
    Background,
    Bugs,
    Durable,
    Mending,
    Profiles,
    Programs,
    Review,
    Secrets,
    Shortlist,
)
from effectagent.services.storage import Memory, Store
from effectagent.services.system import Exit, Files, Location, Shell
from effectagent.services.tools import Catalog, Mcp, Steps, Tool, ToolContext, ToolOutput, Tools

__all__ = [
    "OPERATOR",
    "Approval",
    "Background",
    "Bugs",
    "Catalog",
    "Compaction",
    "Durable",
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
    "Programs",
    "Project",
    "Questions",
    "Remote",
    "Review",
    "Rewinds",
    "Secrets",
    "Sessions",
    "Shell",
    "Shortlist",
    "Steps",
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
    "owner_of",
]
