"""An effect-style runtime for LLM agents.

The public names are those in `__all__` of this module and of `kernel`, `domain`, `domain.log`,
`rules`, `services`, `layers`, `presets`, `testing`, `testing.contracts` and `testing.strategies`.
Every other module is private.
"""

from typing import TYPE_CHECKING

from effectagent.lazy import exports

if TYPE_CHECKING:
    from effectagent.backends.providers import provider_tool
    from effectagent.backends.runtimes.live import run, run_sync, to_future_result
    from effectagent.backends.runtimes.runtime import Runtime, StartedRun, open_runtime
    from effectagent.backends.runtimes.simulation import run_pure
    from effectagent.core.session.reader import Moment, Reader
    from effectagent.core.session.state import State, charge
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
    from effectagent.facade.operation import Operation
    from effectagent.features.function_tools.external import ask_user, external
    from effectagent.features.function_tools.function import tool
    from effectagent.features.workflows.steps import ask_for, step
    from effectagent.features.workflows.values import StepFailed, WorkflowChanged
    from effectagent.features.workflows.workflow import Workflow, workflow
    from effectagent.kernel import around
    from effectagent.presets.wiring import defaults
    from effectagent.services import ToolContext
else:
    __getattr__ = exports(
        __name__,
        {
            "core.session.state": "State charge",
            "core.session.reader": "Moment Reader",
            "domain": "Answer Approve CompactionConfig Refuse Retry RunError Supply ToolError",
            "domain.permissions": "allow ask deny",
            "facade.agent": "Agent",
            "facade.operation": "Operation",
            "kernel": "around",
            "features.workflows.steps": "ask_for step",
            "features.workflows.values": "StepFailed WorkflowChanged",
            "features.workflows.workflow": "Workflow workflow",
            "presets.wiring": "defaults",
            "backends.providers": "provider_tool",
            "backends.runtimes.runtime": "Runtime StartedRun open_runtime",
            "backends.runtimes.live": "run run_sync to_future_result",
            "backends.runtimes.simulation": "run_pure",
            "services": "ToolContext",
            "features.function_tools.external": "ask_user external",
            "features.function_tools.function": "tool",
        },
    )

__all__ = [
    "Agent",
    "Answer",
    "Approve",
    "CompactionConfig",
    "Moment",
    "Operation",
    "Reader",
    "Refuse",
    "Retry",
    "RunError",
    "Runtime",
    "StartedRun",
    "State",
    "StepFailed",
    "Supply",
    "ToolContext",
    "ToolError",
    "Workflow",
    "WorkflowChanged",
    "allow",
    "around",
    "ask",
    "ask_for",
    "ask_user",
    "charge",
    "defaults",
    "deny",
    "external",
    "open_runtime",
    "provider_tool",
    "run",
    "run_pure",
    "run_sync",
    "step",
    "to_future_result",
    "tool",
    "workflow",
]
