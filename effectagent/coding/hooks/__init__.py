"""The command hooks that people write for Claude Code."""
