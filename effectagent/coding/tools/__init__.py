"""The tools that work in a workspace."""
