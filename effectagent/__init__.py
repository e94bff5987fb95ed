"""An effect-style runtime for LLM agents.

The public names are those in `__all__` of this module and of `kernel`, `domain`, `domain.log`,
`rules`, `services`, `layers`, `presets`, `testing`, `testing.contracts` and `testing.strategies`.
Every other module is private.
"""

from typing import TYPE_CHECKING

from effectagent.lazy import exports

if TYPE_CHECKING:
    from effectagent.domain import Answer, CompactionConfig, RunError, ToolError
    from effectagent.domain.permissions import allow, ask, deny
    from effectagent.facade.agent import Agent
    from effectagent.facade.launches import StartedRun
    from effectagent.facade.operation import Operation
    from effectagent.facade.runtime import Runtime, open_runtime
    from effectagent.presets.wiring import defaults
    from effectagent.runtimes.live import run, run_sync, to_future_result
    from effectagent.runtimes.simulation import run_pure
    from effectagent.tools.function import tool
else:
    __getattr__ = exports(
        __name__,
        {
            "domain": "Answer CompactionConfig RunError ToolError",
            "domain.permissions": "allow ask deny",
            "facade.agent": "Agent",
            "facade.operation": "Operation",
            "presets.wiring": "defaults",
            "facade.launches": "StartedRun",
            "facade.runtime": "Runtime open_runtime",
            "runtimes.live": "run run_sync to_future_result",
            "runtimes.simulation": "run_pure",
            "tools.function": "tool",
        },
    )

__all__ = [
    "Agent",
    "Answer",
    "CompactionConfig",
    "Operation",
    "RunError",
    "Runtime",
    "StartedRun",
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
