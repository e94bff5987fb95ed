"""Every layer that ships. Add them to an interpreter; a later one wraps the earlier ones."""

from typing import TYPE_CHECKING

from effectagent.lazy import export

if TYPE_CHECKING:
    from effectagent.backends.a2a import remote_agents as remote_agents
    from effectagent.backends.mcp import mcp_servers as mcp_servers
    from effectagent.backends.providers import providers as providers
    from effectagent.backends.recordings import record as record, replay as replay
    from effectagent.backends.temporal.layer import temporal as temporal
    from effectagent.coding.sandbox.layer import sandbox as sandbox
    from effectagent.coding.undo.layer import checkpoints as checkpoints
    from effectagent.features.budget import budget as budget
    from effectagent.features.callbacks import approvals as approvals, on_event as on_event
    from effectagent.features.retry import fallback as fallback, retry as retry
    from effectagent.features.tracing import tracing as tracing
    from effectagent.presets.wiring import store as store

export(__name__)
