"""Threads that do not keep the process alive.

A thread cannot be stopped, so a call that hangs is abandoned. trio's threads allow that, but
Python waits at exit for those that anyio starts on asyncio.
"""

from __future__ import annotations

import asyncio
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from queue import Empty, SimpleQueue
from typing import TypeVar

import anyio
import anyio.lowlevel
import anyio.to_thread

T = TypeVar("T")

_IDLE_SECONDS = 10
_idle: dict[SimpleQueue[Callable[[], Callable[[], None]]], bool] = {}  # Waiting threads' inboxes.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


async def in_thread(function: Callable[[], T], limiter: anyio.CapacityLimiter) -> T:
    """Call `function` in a thread, which is left behind if the caller is cancelled."""
    loop = anyio.lowlevel.current_token().native_token
    if not isinstance(loop, asyncio.AbstractEventLoop):
        return await anyio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=limiter)
    context = copy_context()
    if sniffio := sys.modules.get("sniffio"):  # The function may run a loop of its own.
        context.run(sniffio.current_async_library_cvar.set, None)
    done: asyncio.Future[None] = loop.create_future()
    values: list[T] = []
    errors: list[BaseException] = []

    def work() -> Callable[[], None]:
        try:
            values.append(context.run(function))
        except BaseException as error:
            errors.append(error)
        return report

    def report() -> None:
        with suppress(RuntimeError):  # The loop has closed since.
            loop.call_soon_threadsafe(lambda: None if done.done() else done.set_result(None))

    async with limiter:
        _start(work)
        await done
    if errors:
        raise errors.pop()
    return values.pop()


def _start(work: Callable[[], Callable[[], None]]) -> None:
    try:
        inbox, _ = _idle.popitem()
    except KeyError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=[inbox], name="effectagent", daemon=True).start()
    inbox.put(work)


def _serve(inbox: SimpleQueue[Callable[[], Callable[[], None]]]) -> None:
    while True:
        try:
            report = inbox.get(timeout=_IDLE_SECONDS)()
        except Empty:
            if _idle.pop(inbox, False):  # Otherwise work is on its way.
                return
            continue
        _idle[inbox] = True  # Before the report, so that the next call finds this thread.
        report()
        del report
