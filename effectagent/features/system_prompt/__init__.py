"""The default system prompt."""
