"""An effect-style runtime for LLM agents.

The public names are those in `__all__` of this module and of `kernel`, `domain`, `domain.log`,
`rules`, `services`, `layers`, `presets`, `testing`, `testing.contracts` and `testing.strategies`.
Every other module is private.
"""

from typing import TYPE_CHECKING

from effectagent.lazy import export

if TYPE_CHECKING:
    from effectagent.backends.providers import provider_tool as provider_tool
    from effectagent.backends.runtimes.live import (
        run as run,
        run_sync as run_sync,
        to_future_result as to_future_result,
    )
    from effectagent.backends.runtimes.runtime import (
        Runtime as Runtime,
        StartedRun as StartedRun,
        open_runtime as open_runtime,
    )
    from effectagent.backends.runtimes.simulation import run_pure as run_pure
    from effectagent.core.session.reader import Moment as Moment, Reader as Reader
    from effectagent.domain import (
        Answer as Answer,
        Approve as Approve,
        CompactionConfig as CompactionConfig,
        Refuse as Refuse,
        Retry as Retry,
        RunError as RunError,
        Supply as Supply,
        ToolError as ToolError,
    )
    from effectagent.domain.permissions import allow as allow, ask as ask, deny as deny
    from effectagent.facade.agent import Agent as Agent
    from effectagent.facade.operation import Operation as Operation
    from effectagent.features.function_tools.external import (
        ask_user as ask_user,
        external as external,
    )
    from effectagent.features.function_tools.function import tool as tool
    from effectagent.features.state import State as State, charge as charge
    from effectagent.features.workflows.steps import ask_for as ask_for, step as step
    from effectagent.features.workflows.journal import (
        StepFailed as StepFailed,
        WorkflowChanged as WorkflowChanged,
    )
    from effectagent.features.workflows.workflow import Workflow as Workflow, workflow as workflow
    from effectagent.kernel import around as around
    from effectagent.presets.wiring import defaults as defaults
    from effectagent.services import ToolContext as ToolContext

export(__name__)
