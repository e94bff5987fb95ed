"""Effects, services, layers and combinators. Nothing here knows of agents, or does I/O."""

from effectagent.kernel.calls import Clock, Entropy, service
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
    shield,
    sleep,
    timeout,
)
from effectagent.kernel.effects import Call, Do, Effect, effect, fail, succeed
from effectagent.kernel.hooks import around
from effectagent.kernel.interpreter import Interpreter, Layer, intercept, locally, provide
from effectagent.kernel.mistakes import MissingService

__all__ = [
    "Call",
    "Clock",
    "Do",
    "Effect",
    "Entropy",
    "Interpreter",
    "Layer",
    "MissingService",
    "TimedOut",
    "around",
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
    "intercept",
    "locally",
    "provide",
    "race",
    "service",
    "shield",
    "sleep",
    "succeed",
    "timeout",
]
