"""Running hooks' programs. Each gets JSON on stdin."""

from __future__ import annotations

import json
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from attrs import frozen

from effectagent.backends.keys import provider_keys
from effectagent.backends.rules.builtin import PLAN
from effectagent.coding.hooks.declaration import CommandHook
from effectagent.coding.hooks.outcomes import Outcome, outcome_of
from effectagent.domain import View, Warned
from effectagent.kernel import Do, effect, gather, service
from effectagent.services import Events

MAX_OUTPUT = 10_000_000  # Bytes on each stream.


@frozen
class Hooks:
    declared: Sequence[CommandHook]
    workspace: str
    env: Mapping[str, str]

    def each(self, event: str, facts: Mapping[str, Any]) -> dict[CommandHook, Mapping[str, Any]]:
        once = {(h.command, h.folder, h.plugin): h for h in self.declared if h.event == event}
        return dict.fromkeys(once.values(), facts)

    def fire(self, jobs: Mapping[CommandHook, Mapping[str, Any]], view: View) -> Do[list[Outcome]]:
        """Run these hooks together, each with its own facts."""
        info, planning = view.info, any(PLAN[-1] in own for own in view.profile.rules)
        common = {
            "session_id": info.root,
            "transcript_path": os.devnull,  # The log is in the store, so there is no such file.
            "cwd": self.workspace,
            "permission_mode": "plan" if planning else "default",
            **({"agent_id": info.id, "agent_type": view.profile.name} if info.parent else {}),
        }
        runs = (self._run(h, {**common, "hook_event_name": h.event, **jobs[h]}) for h in jobs)
        outcomes = list((yield from gather(runs)))
        for warning in filter(None, (outcome.warning for outcome in outcomes)):
            yield from service(Events).emit(Warned(view.source, warning))
        return outcomes

    @effect
    async def _run(self, hook: CommandHook, payload: Mapping[str, Any]) -> Outcome:
        keys = provider_keys()
        env = {name: value for name, value in os.environ.items() if name not in keys}
        env |= {**self.env, "CLAUDE_PROJECT_DIR": str(hook.folder)}
        env |= {"CLAUDE_PLUGIN_ROOT": str(hook.plugin)} if hook.plugin else {}
        try:
            status, out, err = await _execute(hook, env, json.dumps(payload).encode())
        except (OSError, ValueError) as error:
            return outcome_of(hook, f"could not start: {error}", "", "")
        ending = f"was stopped after {hook.timeout:g} s" if status is None else status
        return outcome_of(hook, ending, out, err)


async def _execute(
    hook: CommandHook, env: Mapping[str, str], given: bytes
) -> tuple[int | None, str, str]:
    """The exit status, which is None after a timeout, and both streams."""
    from tempfile import TemporaryFile

    import anyio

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
                env=env,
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
