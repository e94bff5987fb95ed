"""Layers that wrap calls to services. A later one wraps the earlier ones."""

from effectagent.layers.budgets import budget
from effectagent.layers.retries import fallback, retry
from effectagent.layers.spans import tracing

__all__ = ["budget", "fallback", "retry", "tracing"]
