"""Doubles, stepping, simulation and replay. None of it needs pytest or hypothesis.

`effectagent.testing.contracts` and `effectagent.testing.strategies` do.
"""

from typing import TYPE_CHECKING

from effectagent.lazy import export

if TYPE_CHECKING:
    from effectagent.backends.stores.memory import MemoryStore as MemoryStore
    from effectagent.features.replay.replaying import Diverged as Diverged
    from effectagent.testing.faults import Crashed as Crashed
    from effectagent.testing.faults import cancellation as cancellation
    from effectagent.testing.faults import crash as crash
    from effectagent.testing.faults import cut_streams as cut_streams
    from effectagent.testing.faults import delays as delays
    from effectagent.testing.faults import failed_writes as failed_writes
    from effectagent.testing.faults import rate_limits as rate_limits
    from effectagent.testing.faults import timeouts as timeouts
    from effectagent.testing.models import CutStream as CutStream
    from effectagent.testing.models import FunctionModel as FunctionModel
    from effectagent.testing.models import ScriptedModel as ScriptedModel
    from effectagent.testing.models import StrictModel as StrictModel
    from effectagent.testing.models import call as call
    from effectagent.testing.standins import ManualClock as ManualClock
    from effectagent.testing.standins import MemoryFiles as MemoryFiles
    from effectagent.testing.standins import ScriptedApproval as ScriptedApproval
    from effectagent.testing.standins import ScriptedShell as ScriptedShell
    from effectagent.testing.standins import doubles as doubles
    from effectagent.testing.stepping import Stepper as Stepper
    from effectagent.testing.stepping import Trace as Trace
    from effectagent.testing.story import Happening as Happening
    from effectagent.testing.story import Story as Story
    from effectagent.testing.trials import crash_everywhere as crash_everywhere
    from effectagent.testing.trials import simulate as simulate
    from effectagent.testing.world import World as World

export(__name__)
