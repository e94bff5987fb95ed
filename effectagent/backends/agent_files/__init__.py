"""Agents declared in Markdown: ours, Claude Code's, opencode's, Copilot's and AgentScope's."""

from effectagent.backends.agent_files.loading import (
    FileWarning,
    Loaded,
    discover_agents,
    load_agents,
)
from effectagent.backends.agent_files.writing import to_markdown

__all__ = ["FileWarning", "Loaded", "discover_agents", "load_agents", "to_markdown"]
