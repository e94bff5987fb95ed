"""Running a hook's program, and reading what it decided.

It gets JSON on stdin. Exit 2 blocks, with stderr as the reason. Exit 0 may print a JSON decision.
Any other ending is a warning, and blocks nothing.
"""

from __future__ import annotations

import json
import os
import signal
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from attrs import frozen

from effectagent.backends.keys import provider_keys
from effectagent.coding.hooks.declaration import CommandHook
from effectagent.domain.messages import clean
from effectagent.kernel import effect

MAX_OUTPUT = 1_000_000  # Bytes on each stream.
MAX_TEXT = 10_000  # Characters of one hook's that reach the model.
_DECISIONS = {"block": "deny", "deny": "deny", "ask": "ask", "approve": "allow", "allow": "allow"}


@frozen
class Outcome:
    decision: str = ""  # deny, ask, allow, or empty for no opinion.
    reason: str = ""
    context: str = ""  # For the model.
    arguments: Mapping[str, Any] | None = None  # For the tool, in place of the model's.
    stop: str = ""  # Why the whole run must end.
    warning: str = ""  # For the user.


@effect
async def run_hook(hook: CommandHook, payload: Mapping[str, Any]) -> Outcome:
    try:
        status, out, err = await _execute(hook, json.dumps(payload).encode())
    except (OSError, ValueError) as error:
        return Outcome(warning=f"{hook} could not start: {error}")
    if status == 2:
        return Outcome("deny", _text(err) or "It gave no reason.")
    if status is None:
        return Outcome(warning=f"{hook} was stopped after {hook.timeout:g} s, and blocked nothing")
    if status != 0:
        return Outcome(warning=f"{hook} exited {status}, and only 2 blocks: {err.strip()[-500:]}")
    return _decided(hook, out.strip())


def _decided(hook: CommandHook, out: str) -> Outcome:
    try:
        reply = json.loads(out)
    except (ValueError, RecursionError):
        reply = None
    if not isinstance(reply, dict):
        if hook.event == "UserPromptSubmit" and not out.startswith("{"):
            return Outcome(context=_text(out))
        # A shell's start-up file can print before the hook does.
        meant = out.startswith("{") or '"decision"' in out or '"permissionDecision"' in out
        return Outcome(warning=f"{hook} printed invalid JSON, so it blocked nothing" * meant)
    specific = reply.get("hookSpecificOutput")
    reply |= specific if isinstance(specific, dict) else {}
    written = str(reply.get("permissionDecision") or reply.get("decision") or "").lower()
    warning = _text(reply.get("systemMessage"))
    if written and written not in _DECISIONS:
        warning = f"{hook} gave the decision {written!r:.40}, which is not supported"
    arguments = reply.get("updatedInput")
    stopped = reply.get("continue") is False
    return Outcome(
        _DECISIONS.get(written, ""),
        _text(reply.get("permissionDecisionReason") or reply.get("reason")) or "It gave no reason.",
        _text(reply.get("additionalContext")),
        arguments if isinstance(arguments, dict) else None,
        (_text(reply.get("stopReason")) or "it gave no reason") if stopped else "",
        warning,
    )


def _text(value: object) -> str:
    text = clean(str(value or "")).strip()
    return text if len(text) <= MAX_TEXT else f"{text[:MAX_TEXT]}\n[The rest was cut off.]"


async def _execute(hook: CommandHook, given: bytes) -> tuple[int | None, str, str]:
    """The exit status, which is None after a timeout, and both streams."""
    from tempfile import TemporaryFile

    import anyio

    keys = provider_keys()
    env = {name: value for name, value in os.environ.items() if name not in keys}
    # With files and not pipes, a hook need not read its input, and may leave a child behind.
    with TemporaryFile() as stdin, TemporaryFile() as stdout, TemporaryFile() as stderr:
        stdin.write(given)
        stdin.seek(0)
        with anyio.CancelScope(shield=True):  # Or there could be a process with no handle.
            process = await anyio.open_process(
                ["bash", "-c", "--", hook.command],
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                cwd=hook.folder,
                env=env | {"CLAUDE_PROJECT_DIR": str(hook.folder)},
                start_new_session=True,
            )
        status = None
        try:
            with anyio.move_on_after(hook.timeout):
                status = await process.wait()
        finally:
            if status is None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                with anyio.move_on_after(5, shield=True):
                    await process.wait()
        out, err = (os.pread(file.fileno(), MAX_OUTPUT, 0) for file in (stdout, stderr))
    return status, out.decode("utf-8-sig", "replace"), err.decode("utf-8-sig", "replace")
