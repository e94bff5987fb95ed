"""Every layer that ships. Add them to an interpreter; a later one wraps the earlier ones."""

from typing import TYPE_CHECKING

from effectagent.lazy import exports

if TYPE_CHECKING:
    from effectagent.adapters.a2a import remote_agents
    from effectagent.adapters.mcp import mcp_servers
    from effectagent.adapters.providers import providers
    from effectagent.confinement.layer import sandbox
    from effectagent.fleet import temporal
    from effectagent.layers.budgets import budget
    from effectagent.layers.retries import fallback, retry
    from effectagent.layers.spans import tracing
    from effectagent.presets.recordings import record, replay
    from effectagent.presets.undo import checkpoints
    from effectagent.presets.wiring import approvals, on_event, store
else:
    __getattr__ = exports(
        __name__,
        {
            "adapters.a2a": "remote_agents",
            "adapters.mcp": "mcp_servers",
            "adapters.providers": "providers",
            "fleet": "temporal",
            "layers.budgets": "budget",
            "layers.retries": "fallback retry",
            "layers.spans": "tracing",
            "presets.undo": "checkpoints",
            "presets.recordings": "record replay",
            "presets.wiring": "approvals on_event store",
            "confinement.layer": "sandbox",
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
