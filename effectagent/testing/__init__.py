"""Doubles, stepping and simulation. None of it needs pytest or hypothesis."""

from effectagent.adapters.stores.memory import MemoryStore
from effectagent.testing.models import CutStream, FunctionModel, ScriptedModel, StrictModel, call
from effectagent.testing.stepping import Stepper, Trace
from effectagent.testing.system import MemoryFiles, ScriptedShell
from effectagent.testing.world import ManualClock, ScriptedApproval, doubles

__all__ = [
    "CutStream",
    "FunctionModel",
    "ManualClock",
    "MemoryFiles",
    "MemoryStore",
    "ScriptedApproval",
    "ScriptedModel",
    "ScriptedShell",
    "Stepper",
    "StrictModel",
    "Trace",
    "call",
    "doubles",
]
