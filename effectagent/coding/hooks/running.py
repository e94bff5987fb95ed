"""Running hooks' programs, and reading what they decided."""

import json
import os
import re
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import anyio
from attrs import frozen

from effectagent.backends.keys import provider_keys
from effectagent.backends.rules.builtin import PLAN
from effectagent.domain import Rule, View, Warned
from effectagent.kernel import Do, effect, gather, service
from effectagent.services import Events

DEFAULT_TIMEOUT = 600.0  # Seconds.
MAX_OUTPUT = 10_000_000  # Bytes on each stream.
MAX_TEXT = 10_000  # Characters of one hook's that reach the model.
_DECISIONS = {"block": "deny", "deny": "deny", "ask": "ask", "approve": "allow", "allow": "allow"}
_STRICTNESS = ("deny", "ask", "allow", "")  # The last is no opinion.
_OUTPUTS = ("updatedToolOutput", "updatedMCPToolOutput")
_FIELDS = re.compile(r"(?i)decision\W*:|\Wcontinue\W*:|hookSpecificOutput|updated\w*(In|Out)put")
_TRIES = 100  # Places in noisy output where JSON is looked for.
WITHHELD = "[The call ran, but a hook that checks its result failed, so the result is withheld.]"
_ON_FAILURE = {"PreToolUse": "ask", "UserPromptSubmit": "deny"}  # A guard fails closed.


@frozen
class CommandHook:
    event: str
    command: str
    folder: Path  # Where it runs.
    matcher: str = ""  # Which tools it is for: `Edit|Write`, or a regular expression.
    only_if: tuple[Rule, ...] = ()  # Which of their calls it is for. Empty is all.
    timeout: float = DEFAULT_TIMEOUT
    plugin: Path | None = None  # The folder of the plugin that brings it.
    managed: bool = False  # It is an organisation's, so nobody else can switch it off.
    trusted: bool = True  # If not, it never runs, and the calls that it would check ask.

    def is_for(self, tool: str) -> bool:
        if self.matcher in ("", "*"):
            return True
        if re.fullmatch(r"[\w\s|,-]+", self.matcher):
            return tool.lower() in re.split(r"[\s|,]+", self.matcher.lower())
        return re.search(self.matcher, tool) is not None

    def __str__(self) -> str:
        tools = f" for {self.matcher}" if self.matcher else ""
        return f"the {self.event} hook{tools} `{self.command:.200}`"


@frozen
class Outcome:
    decision: str = ""
    reason: str = ""
    contexts: Sequence[str] = ()  # For the model.
    arguments: Mapping[str, Any] | None = None  # For the tool, in place of the model's.
    output: object = None  # For the model, in place of the tool's.
    stop: str = ""  # Why the whole run must end.
    warning: str = ""  # For the user.

    @property
    def objection(self) -> str:
        return self.reason if self.decision == "deny" else ""

    @property
    def notes(self) -> list[str]:
        return [f"A hook adds: {context}" for context in self.contexts]


@frozen
class Hooks:
    declared: Sequence[CommandHook]
    workspace: str
    env: Mapping[str, str]

    def of(self, event: str, wanted: Callable[[CommandHook], bool] = bool) -> list[CommandHook]:
        """The hooks of an event. One that is declared twice runs once."""
        found = (hook for hook in self.declared if hook.event == event and wanted(hook))
        return list({(h.command, h.folder, h.plugin, h.trusted): h for h in found}.values())

    def fire(self, jobs: Mapping[CommandHook, Mapping[str, Any]], view: View) -> Do[Outcome]:
        """Run these hooks together, each with its own facts. The strictest decision wins."""
        info, planning = view.info, any(PLAN[-1] in own for own in view.profile.rules)
        common = {
            "session_id": info.root,
            "transcript_path": os.devnull,  # The log is in the store, so there is no such file.
            "cwd": self.workspace,
            "permission_mode": "plan" if planning else "default",
            **({"agent_id": info.id, "agent_type": view.profile.name} if info.parent else {}),
        }
        runs = (self._run(h, {**common, "hook_event_name": h.event, **jobs[h]}) for h in jobs)
        every = yield from gather(runs)
        for warning in filter(None, (each.warning for each in every)):
            yield from service(Events).emit(Warned(view.source, warning))
        decision = min((each.decision for each in every), key=_STRICTNESS.index, default="")
        return Outcome(
            decision,
            "\n".join(each.reason for each in every if each.decision == decision),
            [context for each in every for context in each.contexts],
            next((each.arguments for each in every[::-1] if each.arguments is not None), None),
            next((each.output for each in every[::-1] if each.output is not None), None),
            next(filter(None, (each.stop for each in every)), ""),
        )

    @effect
    async def _run(self, hook: CommandHook, payload: Mapping[str, Any]) -> Outcome:
        keys = provider_keys()
        env = {name: value for name, value in os.environ.items() if name not in keys}
        env |= {**self.env, "CLAUDE_PROJECT_DIR": str(hook.folder)}
        env |= {"CLAUDE_PLUGIN_ROOT": str(hook.plugin)} if hook.plugin else {}
        # With files and not pipes, a hook need not read its input, and may leave a child behind.
        with TemporaryFile() as stdin, TemporaryFile() as stdout, TemporaryFile() as stderr:
            os.pwrite(stdin.fileno(), json.dumps(payload).encode(), 0)
            try:
                status = await _execute(hook, env=env, stdin=stdin, stdout=stdout, stderr=stderr)
            except (OSError, ValueError) as error:
                status = f"could not start: {error}"
            said = (os.pread(file.fileno(), MAX_OUTPUT, 0) for file in (stdout, stderr))
            return _outcome(hook, status, *(each.decode("utf-8-sig", "replace") for each in said))


async def _execute(hook: CommandHook, **given: Any) -> int | str:
    with anyio.CancelScope(shield=True):  # Or there could be a process with no handle.
        line = ["bash", "-c", "--", hook.command]
        process = await anyio.open_process(line, cwd=hook.folder, start_new_session=True, **given)
    try:
        with anyio.move_on_after(hook.timeout):
            return await process.wait()
        return f"was stopped after {hook.timeout:g} s"
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError, PermissionError), anyio.move_on_after(5, shield=True):
                os.killpg(process.pid, signal.SIGKILL)
                await process.wait()


def _outcome(hook: CommandHook, status: int | str, out: str, err: str) -> Outcome:
    """What it printed counts, however it ended. `status` is the exit code, or what happened."""
    out, reply = out.strip(), dict[str, Any]()
    found = list(_objects(out))
    for each, _ in found:
        specific = each.get("hookSpecificOutput")
        if _decision(reply) != "deny":
            reply |= each | (specific if isinstance(specific, dict) else {})
    written, arguments = _decision(reply), reply.get("updatedInput")
    is_clean = [size for _, size in found] == [len(out)]
    is_prose = hook.event == "UserPromptSubmit" and "{" not in out
    failure = ""
    # Python, uv and sh also exit 2 when their script is missing.
    if status not in (0, 2) or (status == 2 and "No such file" in err):
        failure = status if isinstance(status, str) else f"exited {status}: {err.strip()[-500:]}"
    elif not (found or is_prose) and (out.startswith("{") or _FIELDS.search(out)):
        failure = "printed invalid JSON"
    elif written not in ("", *_DECISIONS.values()):
        failure = f"gave the decision {written!r:.40}, which is not supported"
    elif arguments is not None and not (is_clean and isinstance(arguments, dict)):
        failure = "must print its updatedInput as an object, and nothing beside the JSON"

    # Amid other text, an object may be one that the model wrote. So it cannot allow anything.
    decision = "" if written == "allow" and not is_clean else written
    reason = _text(reply.get("permissionDecisionReason") or reply.get("reason"))
    if status == 2 or written == "deny":
        decision, reason = "deny", (written == "deny" and reason) or _text(err)
    elif failure:
        decision, reason = _ON_FAILURE.get(hook.event, ""), f"{hook} {failure}"
    output = next((reply[key] for key in _OUTPUTS if reply.get(key) is not None), None)
    if output is None and failure:
        output = WITHHELD
    is_plain = hook.event == "UserPromptSubmit" and not (failure or is_clean or written)
    context = _text(out if is_plain else reply.get("additionalContext"))
    why = _text(reply.get("stopReason")) or "it gave no reason"
    return Outcome(
        decision,
        reason or "It gave no reason.",
        [context] if context else [],
        None if failure else arguments,
        output,
        f"a hook stopped the run: {why}" if reply.get("continue") is False else "",
        f"{hook} {failure}" if failure else _text(reply.get("systemMessage")),
    )


def _objects(out: str) -> Iterator[tuple[dict[str, Any], int]]:
    """Each JSON object with its length. A shell's start-up file can print before the hook does."""
    end = 0
    for start in islice(filter(lambda m: m.start() >= end, re.finditer(r'\{\s*["}]', out)), _TRIES):
        try:
            value, end = json.JSONDecoder().raw_decode(out, start.start())
        except (ValueError, RecursionError):
            continue
        if start.start() == 0 or _FIELDS.search(out, start.start(), end):
            yield value, end - start.start()


def _decision(reply: Mapping[str, Any]) -> str:
    words = [str(reply.get(key) or "").lower() for key in ("permissionDecision", "decision")]
    words = [_DECISIONS.get(word, word) for word in words]
    return "deny" if "deny" in words else words[0] or words[1]


def _text(value: object) -> str:
    text = str(value or "").encode(errors="replace").decode().strip()
    return text if len(text) <= MAX_TEXT else f"{text[:MAX_TEXT]}\n[The rest was cut off.]"
