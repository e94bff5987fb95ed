"""Workflows: programs that run again from the top, with each finished step answered by the log."""
