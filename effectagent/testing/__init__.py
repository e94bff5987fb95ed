"""Doubles, stepping, simulation and replay. None of it needs pytest or hypothesis.

`effectagent.testing.contracts` and `effectagent.testing.strategies` do.
"""

from effectagent.backends.stores.memory import MemoryStore
from effectagent.features.replay.replays import Diverged
from effectagent.testing.faults import (
    Crashed,
    cancellation,
    crash,
    cut_streams,
    delays,
    failed_writes,
    rate_limits,
    timeouts,
)
from effectagent.testing.models import CutStream, FunctionModel, ScriptedModel, StrictModel, call
from effectagent.testing.scripted import World
from effectagent.testing.stepping import Stepper, Trace
from effectagent.testing.story import Happening, Story
from effectagent.testing.system import MemoryFiles, ScriptedShell
from effectagent.testing.trials import crash_everywhere, simulate
from effectagent.testing.world import ManualClock, ScriptedApproval, doubles

__all__ = [
    "Crashed",
    "CutStream",
    "Diverged",
    "FunctionModel",
    "Happening",
    "ManualClock",
    "MemoryFiles",
    "MemoryStore",
    "ScriptedApproval",
    "ScriptedModel",
    "ScriptedShell",
    "Stepper",
    "Story",
    "StrictModel",
    "Trace",
    "World",
    "call",
    "cancellation",
    "crash",
    "crash_everywhere",
    "cut_streams",
    "delays",
    "doubles",
    "failed_writes",
    "rate_limits",
    "simulate",
    "timeouts",
]
