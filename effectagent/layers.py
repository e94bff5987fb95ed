"""Every layer that ships. Add them to an interpreter; a later one wraps the earlier ones."""

from typing import TYPE_CHECKING

from effectagent.lazy import exports

if TYPE_CHECKING:
    from effectagent.backends.a2a import remote_agents
    from effectagent.backends.mcp import mcp_servers
    from effectagent.backends.providers import providers
    from effectagent.backends.recordings import record, replay
    from effectagent.backends.temporal.layer import temporal
    from effectagent.coding.sandbox.layer import sandbox
    from effectagent.coding.undo.layer import checkpoints
    from effectagent.features.budget import budget
    from effectagent.features.callbacks import approvals, on_event
    from effectagent.features.retry import fallback, retry
    from effectagent.features.tracing import tracing
    from effectagent.presets.wiring import store
else:
    __getattr__ = exports(
        __name__,
        {
            "backends.a2a": "remote_agents",
            "backends.mcp": "mcp_servers",
            "backends.providers": "providers",
            "backends.temporal.layer": "temporal",
            "features.budget": "budget",
            "features.retry": "fallback retry",
            "features.tracing": "tracing",
            "coding.undo.layer": "checkpoints",
            "backends.recordings": "record replay",
            "features.callbacks": "approvals on_event",
            "presets.wiring": "store",
            "coding.sandbox.layer": "sandbox",
        },
    )

__all__ = [
    "approvals",
    "budget",
    "checkpoints",
    "fallback",
    "mcp_servers",
    "on_event",
    "providers",
    "record",
    "remote_agents",
    "replay",
    "retry",
    "sandbox",
    "store",
    "temporal",
    "tracing",
]
