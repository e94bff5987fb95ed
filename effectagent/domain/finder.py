"""The tool through which a model reaches the tools that are held back."""

from effectagent.domain.messages import ToolSpec

FEW = 64  # Every provider takes this many tools, so none need be asked for its limit.
FINDER = ToolSpec(
    "find_tools",
    "Search the tools that are not loaded yet, and load the best matches so that you can call "
    "them. Say in a few words what you want to do, or give a tool's name.",
    {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]},
    repeatable=True,
    read_only=True,
)
