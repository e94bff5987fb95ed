"""One program in a Monty process, which has no files, network or environment.

It goes in rounds: on until every task waits, and then on with the results of that round's calls.
What it does follows from those results, their times and its seed, so a second run does the same.
"""

import json
import os
import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Any

import msgspec
import pydantic_monty as monty

from effectagent.domain import ToolSpec

MAX_SECONDS = 20  # Of computing. Waiting for a call is none of it.
MAX_SLEEP = 600
MAX_MEMORY = 512 * 2**20
MAX_CALLS = 10_000
MAX_REQUESTS = 200_000  # Each call is one or two, and so is a look at the clock.
MAX_CHARACTERS = 1_000_000  # Of all that it prints, and of one call's arguments.
_ROUND = 100  # Calls. Each entry of the log copies the list of those that are open.
_LATER: Any = {"future": ...}
_NOTHING: Any = {"return_value": None}
_plain = partial(msgspec.to_builtins, order="deterministic")  # A set's order varies by process.
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_plain).encode


class Stopped(Exception):
    """The program cannot go on. Unlike an error of its own, it cannot catch this."""


class Sandbox:
    """`names` gives the tool that a function's name stands for. `advance` blocks."""

    def __init__(self, code: str, names: Mapping[str, ToolSpec], now: float, seed: str) -> None:
        self.now, self.slept, self.printed, self.has_died = now, 0.0, list[str](), False
        self._code, self._names = code, names
        self._calls: dict[int, tuple[str, str]] = {}  # Made, and not yet in a round.
        self._alarms: dict[int, float] = {}
        self._made = self._characters = 0
        self._pool = monty.Monty(min_processes=0, max_processes=1).__enter__()
        self._session = self._pool.checkout(
            limits={
                "max_feed_duration_secs": MAX_SECONDS,
                "max_memory": MAX_MEMORY,
                "max_suspensions": MAX_REQUESTS,
            },
            os_policy={
                "datetime": "call_host",
                "sleep": "call_host",
                "random_start": {"seed": seed},
            },
        )
        self._at: Any = None
        self._busy: int | None = None  # The process, while it computes.

    def advance(self, results: Mapping[int, Any]) -> dict[int, tuple[str, str]]:
        """Give the next round's names and arguments, by number. At the end there are none."""
        try:
            return self._advance(results)
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            raise Stopped(error.display().replace('File "<python-input-0>", ', "")) from None
        except (monty.MontyError, ValueError, RecursionError) as error:  # Also of a last `repr`.
            self.has_died = isinstance(error, monty.MontyCrashedError) and not error.timed_out
            raise Stopped(f"The interpreter failed: {error}") from None
        finally:
            self._busy = None

    def close(self) -> None:
        self._interrupt()  # After a cancellation, a thread is left waiting for it.
        self._session.__exit__(None, None, None)
        self._pool.__exit__(None, None, None)

    def _interrupt(self) -> None:
        if pid := self._busy:
            with suppress(OSError):
                os.kill(pid, signal.SIGTERM)

    def _advance(self, results: Mapping[int, Any]) -> dict[int, tuple[str, str]]:
        if self._at is None:
            session = self._session.__enter__()
            self._busy = self._pid = session.worker_pid
            at = session.feed_start(self._code, print_callback=self._print)
        else:
            self._busy, at = self._pid, self._at.resume({**results, **self._due()})
        while not isinstance(at, monty.MontyComplete):
            if isinstance(at, monty.NameLookupSnapshot):
                name = at.variable_name
                at = at.resume(value=_stand_in(name)) if name in self._names else at.resume()
            elif isinstance(at, monty.FunctionSnapshot):
                answer = self._system(at) if at.is_os_function else self._call(at)
                at = at.resume(answer) if answer else at.resume_auto()  # Which refuses it.
            elif self._calls:
                self._at = at
                return {id: self._calls.pop(id) for id in list(islice(self._calls, _ROUND))}
            else:
                self._sleep(min(self._alarms.values(), default=self.now) - self.now, at)
                at = at.resume(self._due())
        if self._calls:
            names = ", ".join(dict.fromkeys(name for name, _ in self._calls.values()))
            raise Stopped(f"The program ended before calls of {names} could run. Await each call.")
        if (value := at.output) is not None:
            self._print("stdout", value if isinstance(value, str) else repr(value))
        return {}

    def _call(self, at: monty.FunctionSnapshot) -> Any:
        if (spec := self._names.get(at.function_name)) is None:
            return None
        try:
            # Small models pass arguments by position, in the order of the signature that they saw.
            first = dict(zip(spec.parameters.get("properties") or (), at.args, strict=False))
            if len(first) < len(at.args) or not first.keys().isdisjoint(at.kwargs):
                raise TypeError("pass each argument once, by its keyword")
            arguments = _encode(first | at.kwargs)
        except (TypeError, ValueError, RecursionError) as error:
            return {"exception": TypeError(f"{at.function_name}(): {error}")}
        self._made += 1
        if self._made > MAX_CALLS:
            raise self._over(at, f"make {MAX_CALLS:,} calls")
        if len(arguments) > MAX_CHARACTERS:
            raise self._over(at, f"pass {MAX_CHARACTERS:,} characters to a call")
        self._calls[at.call_id] = spec.name, arguments
        return _LATER

    def _system(self, at: monty.FunctionSnapshot) -> Any:
        """The clock moves only with results and sleeps."""
        match at.function_name:
            case "time.time":
                return {"return_value": self.now}
            case "date.today":
                return {"return_value": datetime.fromtimestamp(self.now, UTC).date()}
            case "datetime.now":
                zone = at.args[0]
                now = datetime.fromtimestamp(self.now, zone or UTC)
                return {"return_value": now.replace(tzinfo=zone)}
            case "time.sleep":
                self._sleep(at.args[0], at)
                return _NOTHING
            case "asyncio.sleep":
                self._alarms[at.call_id] = self.now + at.args[0]
                return _LATER
        return None

    def _sleep(self, seconds: float, at: Any) -> None:
        self.now, self.slept = self.now + max(seconds, 0), self.slept + max(seconds, 0)
        if self.slept > MAX_SLEEP:
            raise self._over(at, f"sleep for {MAX_SLEEP} seconds in all")

    def _due(self) -> dict[int, Any]:
        due = {id: _NOTHING for id, when in self._alarms.items() if when <= self.now}
        for id in due:
            del self._alarms[id]
        return due

    def _print(self, stream: str, text: str) -> None:
        self.printed.append(text[: max(MAX_CHARACTERS - self._characters, 0)])
        self._characters += len(text)
        if self._characters > MAX_CHARACTERS:
            self._interrupt()
            raise Stopped(f"A program may print {MAX_CHARACTERS:,} characters, and no more.")

    def _over(self, at: Any, allowed: str) -> Stopped:
        line = self._code.encode()[: at.position.start].count(b"\n") + 1
        return Stopped(f"Stopped at line {line}: a program may {allowed}, and no more.")


def _stand_in(name: str) -> Callable[[], None]:
    """A tool as a value. Monty reports a call of it under this name."""

    def function() -> None: ...

    function.__name__ = name
    return function
