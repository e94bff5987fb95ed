"""Layers that wrap calls to services. A later one wraps the earlier ones."""

from typing import TYPE_CHECKING

from effectagent.lazy import exports

if TYPE_CHECKING:
    from effectagent.layers.budgets import budget
    from effectagent.layers.retries import fallback, retry
    from effectagent.layers.spans import tracing
else:
    __getattr__ = exports(
        __name__,
        {
            "layers.budgets": "budget",
            "layers.retries": "fallback retry",
            "layers.spans": "tracing",
        },
    )

__all__ = ["budget", "fallback", "retry", "tracing"]
