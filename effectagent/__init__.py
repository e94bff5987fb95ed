"""An effect-style runtime for LLM agents.

The public names are those in `__all__` of this module and of `kernel`, `domain`, `domain.log`,
`rules`, `services`, `layers`, `presets`, `testing`, `testing.contracts` and `testing.strategies`.
Every other module is private.
"""

from effectagent.domain import Answer, CompactionConfig, RunError, ToolError
from effectagent.domain.permissions import allow, ask, deny
from effectagent.presets import defaults
from effectagent.presets.agent import Agent
from effectagent.runtimes.live import open_runtime, run, run_sync, to_future_result
from effectagent.runtimes.simulation import run_pure
from effectagent.tools.function import tool

__all__ = [
    "Agent",
    "Answer",
    "CompactionConfig",
    "RunError",
    "ToolError",
    "allow",
    "ask",
    "defaults",
    "deny",
    "open_runtime",
    "run",
    "run_pure",
    "run_sync",
    "to_future_result",
    "tool",
]
