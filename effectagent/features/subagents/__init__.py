"""Subagents, each in a session of its own."""
