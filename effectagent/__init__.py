"""An effect-style runtime for LLM agents.

The public names are those in `__all__` of this module and of `kernel`, `domain`, `domain.log`,
`rules`, `services`, `layers`, `presets`, `testing`, `testing.contracts` and `testing.strategies`.
Every other module is private.
"""

from typing import TYPE_CHECKING

from effectagent.lazy import exports

if TYPE_CHECKING:
    from effectagent.domain import (
        Answer,
        Approve,
        CompactionConfig,
        Refuse,
        Retry,
        RunError,
        Supply,
        ToolError,
    )
    from effectagent.domain.permissions import allow, ask, deny
    from effectagent.facade.agent import Agent
    from effectagent.facade.launches import StartedRun
    from effectagent.facade.operation import Operation
    from effectagent.facade.runtime import Runtime, open_runtime
    from effectagent.kernel import around
    from effectagent.presets.wiring import defaults
    from effectagent.runtimes.live import run, run_sync, to_future_result
    from effectagent.runtimes.simulation import run_pure
    from effectagent.services import ToolContext
    from effectagent.tools.ask_user import ask_user
    from effectagent.tools.external import external
    from effectagent.tools.function import tool
else:
    __getattr__ = exports(
        __name__,
        {
            "domain": "Answer Approve CompactionConfig Refuse Retry RunError Supply ToolError",
            "domain.permissions": "allow ask deny",
            "facade.agent": "Agent",
            "facade.operation": "Operation",
            "kernel": "around",
            "presets.wiring": "defaults",
            "facade.launches": "StartedRun",
            "facade.runtime": "Runtime open_runtime",
            "runtimes.live": "run run_sync to_future_result",
            "runtimes.simulation": "run_pure",
            "services": "ToolContext",
            "tools.ask_user": "ask_user",
            "tools.external": "external",
            "tools.function": "tool",
        },
    )

__all__ = [
    "Agent",
    "Answer",
    "Approve",
    "CompactionConfig",
    "Operation",
    "Refuse",
    "Retry",
    "RunError",
    "Runtime",
    "StartedRun",
    "Supply",
    "ToolContext",
    "ToolError",
    "allow",
    "around",
    "ask",
    "ask_user",
    "defaults",
    "deny",
    "external",
    "open_runtime",
    "run",
    "run_pure",
    "run_sync",
    "to_future_result",
    "tool",
]
