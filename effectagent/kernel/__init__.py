"""Effects, services, layers and combinators. Nothing here knows of agents, or does I/O."""

from effectagent.kernel.calls import Clock, Entropy, Scheduler, service
from effectagent.kernel.combinators import (
    TimedOut,
    attempt,
    blocking,
    bracket,
    catch,
    ensuring,
    from_future_result,
    from_result,
    gather,
    race,
    resuming,
    shield,
    sleep,
    timeout,
)
from effectagent.kernel.effects import Call, Do, Effect, effect, fail, is_failure, succeed
from effectagent.kernel.hooks import around, guard
from effectagent.kernel.interpreter import Interpreter, Layer, intercept, locally, provide
from effectagent.kernel.mistakes import MissingService, is_mistake, mistake
from effectagent.kernel.places import Place, at_top, placed, within
from effectagent.kernel.tasks import Task, spawn, starter, stop, wait_for_any

__all__ = [
    "Call",
    "Clock",
    "Do",
    "Effect",
    "Entropy",
    "Interpreter",
    "Layer",
    "MissingService",
    "Place",
    "Scheduler",
    "Task",
    "TimedOut",
    "around",
    "at_top",
    "attempt",
    "blocking",
    "bracket",
    "catch",
    "effect",
    "ensuring",
    "fail",
    "from_future_result",
    "from_result",
    "gather",
    "guard",
    "intercept",
    "is_failure",
    "is_mistake",
    "locally",
    "mistake",
    "placed",
    "provide",
    "race",
    "resuming",
    "service",
    "shield",
    "sleep",
    "spawn",
    "starter",
    "stop",
    "succeed",
    "timeout",
    "wait_for_any",
    "within",
]
