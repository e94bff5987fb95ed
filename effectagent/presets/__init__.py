"""Ready-made layers, to compose into an interpreter."""

from effectagent.adapters.providers import providers
from effectagent.agent.compaction import SlidingWindow, Summarizing
from effectagent.presets.recordings import record, replay
from effectagent.presets.wiring import approvals, core, defaults, on_event, store

__all__ = [
    "SlidingWindow",
    "Summarizing",
    "approvals",
    "core",
    "defaults",
    "on_event",
    "providers",
    "record",
    "replay",
    "store",
]
