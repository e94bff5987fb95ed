"""Exceptions that a run survives go to `logging`, with their tracebacks."""

import logging
import traceback

from attrs import frozen

from effectagent.core.run.containment import mask
from effectagent.kernel import Do, effect
from effectagent.kernel.fiber import trim
from effectagent.services import Secrets

_log = logging.getLogger("effectagent")


@frozen
class LoggedBugs:
    secrets: Secrets

    @effect
    def report(self, message: str, error: BaseException) -> Do[None]:
        details = type(error), error, trim(error.__traceback__)
        try:
            text = "".join(traceback.format_exception(*details))
        except Exception:  # Such as an error whose `__getattr__` raises when asked for its notes.
            frames = "".join(traceback.format_tb(details[2]))
            _log.error("%s %s\n%s", message, type(error).__name__, frames)
            return
        if (safe := mask(text, (yield from self.secrets.known()))) == text:
            _log.error("%s", message, exc_info=details)
        else:  # The exception itself would carry the key to every handler.
            _log.error("%s\n%s", message, safe)
