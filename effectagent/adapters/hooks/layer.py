"""The layer that runs command hooks.

PreToolUse runs when a call's needs are worked out, which is before the rules judge it. So a person
is never asked about a call that a hook then blocks, and a rewritten call is judged as rewritten.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import Factory, evolve, frozen

from effectagent.adapters.hooks import calls
from effectagent.adapters.hooks.declaration import CommandHook
from effectagent.adapters.hooks.running import Outcome, run_hook
from effectagent.domain import (
    Access,
    Answer,
    Continue,
    Done,
    Paused,
    RunError,
    ToolCall,
    ToolError,
    View,
    Warned,
)
from effectagent.domain.log import Ended, Entry, Nudged, Prompted
from effectagent.kernel import Do, Interpreter, Layer, around, fail, gather, service
from effectagent.rules.permissions import verdict
from effectagent.rules.plan import is_planning
from effectagent.services import Events, Files, Loop, Sessions, ToolContext, ToolOutput, Tools
from effectagent.services.core import Opening

MAX_STOPS = 8  # How often in a row Stop hooks may send the agent back to work.
_REMEMBERED = 1000
_ASKING = "hook"  # The name under which a hook's `ask` meets the rules.


def command_hooks(hooks: Sequence[CommandHook], workspace: str) -> Layer:
    """Run these hooks, for subagents too. The same command for the same event runs once."""
    if not hooks:
        return Interpreter()
    runner = _Runner(tuple(hooks), workspace)
    return Interpreter(
        around(Tools.needs)(runner.needs),
        around(Tools.run)(runner.run),
        around(Loop.step)(runner.step),
        around(Loop.run)(runner.loop),
    )


@frozen
class _Checked:
    """What PreToolUse made of a call."""

    asked: ToolCall
    call: ToolCall
    accesses: Sequence[Access]
    notes: Sequence[str]


@frozen
class _Runner:
    hooks: Sequence[CommandHook]
    workspace: str
    # Only a cache from `needs` to `run`. Without its entry, the hooks run again.
    _checked: dict[tuple[str, str], _Checked] = Factory(dict)
    _running: dict[tuple[str, str], _Checked | None] = Factory(dict)
    _stopped: dict[str, str] = Factory(dict)  # Why, by root session, until that run has ended.

    def needs(
        self, inner: Tools, call: ToolCall, context: ToolContext
    ) -> Do[Sequence[Access], ToolError]:
        place = context.view.info.id, context.key
        if place in self._running:  # A rewritten call is being judged once more.
            judged = self._running[place]
            if judged and call in (judged.asked, judged.call):
                return judged.accesses
            return (yield from inner.needs(call, context))
        checked = self._checked[place] = yield from self._check(inner, call, context)
        if len(self._checked) > _REMEMBERED:  # A call that the rules deny never comes for its own.
            del self._checked[next(iter(self._checked))]
        return checked.accesses

    def run(
        self, inner: Tools, call: ToolCall, context: ToolContext
    ) -> Do[ToolOutput, ToolError | RunError]:
        place = context.view.info.id, context.key
        checked = judged = self._checked.pop(place, None)
        if checked is None or checked.asked != call:  # Another layer has changed the call.
            checked, judged = (yield from self._check(inner, call, context)), None
            if doubts := [each for each in checked.accesses if each.tool == _ASKING]:
                yield from fail(ToolError(f"Permission denied: a {doubts[0]}"))
        self._running[place] = judged
        try:
            output = yield from inner.run(checked.call, context)
        finally:
            self._running.pop(place, None)
        notes = list(checked.notes)
        if not output.is_error:
            after = yield from self._for_tool("PostToolUse", checked, context, output)
            notes += [f"A hook objects: {each.reason}" for each in after if each.decision == "deny"]
            notes += _contexts(after)
        return evolve(output, text="\n\n".join([output.text, *notes])) if notes else output

    def _check(self, inner: Tools, call: ToolCall, context: ToolContext) -> Do[_Checked, ToolError]:
        checked = _Checked(call, call, (yield from inner.needs(call, context)), ())
        outcomes = yield from self._for_tool("PreToolUse", checked, context)
        if context.view.info.root in self._stopped:
            yield from fail(ToolError("Permission denied: a hook stopped the run."))
        if reasons := [each.reason for each in outcomes if each.decision == "deny"]:
            yield from fail(
                ToolError("Permission denied: a hook blocked it. " + "\n".join(reasons))
            )
        accesses = checked.accesses
        if changes := [each.arguments for each in outcomes if each.arguments]:
            arguments = _arguments(call)
            for change in changes:
                arguments |= calls.our_arguments(call.name, change)
            call = evolve(call, arguments=json.dumps(arguments, ensure_ascii=False))
            accesses = yield from inner.needs(call, context)
        if reasons := [each.reason for each in outcomes if each.decision == "ask"]:
            doubt = f"asks about {call.name} {call.arguments}: {' '.join(reasons)}"
            accesses = [*accesses, Access(_ASKING, doubt, "ask")]
        elif any(each.decision == "allow" for each in outcomes):
            # This skips the usual question. Rules still hold, and so do the guards on secrets.
            accesses = [a if a.guard else evolve(a, default="allow") for a in accesses]
        return _Checked(checked.asked, call, accesses, _contexts(outcomes))

    def _for_tool(
        self, event: str, checked: _Checked, context: ToolContext, output: ToolOutput | None = None
    ) -> Do[Sequence[Outcome], ToolError]:
        tool = checked.call.name
        chosen: dict[CommandHook, str] = {}
        for hook in self.hooks:
            name = next(filter(hook.is_for, calls.their_names(tool)), None)
            if hook.event == event and name and _concerns(hook, checked.accesses):
                chosen[hook] = name
        if not chosen:
            return ()
        given = calls.their_input(tool, _arguments(checked.call))
        if calls.has_file(tool) and isinstance(given.get("file_path"), str):
            given["file_path"] = (yield from service(Files).locate(given["file_path"])).named
        facts = {"tool_input": given, "tool_use_id": checked.call.id}
        if output is not None:
            facts["tool_response"] = calls.their_response(tool, given, output.text)
        jobs = {hook: {"tool_name": name, **facts} for hook, name in chosen.items()}
        return (yield from self._fire(jobs, context.view))

    def step(self, inner: Loop, session: str) -> Do[Continue | Paused | Done, RunError]:
        if self._stopped:
            view = yield from service(Sessions).view(session)
            if error := self._stopping(view):
                yield from service(Sessions).append(session, {f"end{view.length}": Ended(error)})
                yield from fail(error)
        return (yield from inner.step(session))

    def _stopping(self, view: View) -> RunError | None:
        """Each subagent ends first, and the main agent last."""
        info = view.info
        why = self._stopped.get(info.root) if info.parent else self._stopped.pop(info.root, None)
        return RunError(f"a hook stopped the run: {why}", session=info.id) if why else None

    def loop(
        self, inner: Loop, session: str, opening: Opening | None = None
    ) -> Do[Answer, RunError]:
        view = yield from service(Sessions).view(session)
        if view.info.parent is not None:  # These two events are the main agent's alone.
            return (yield from inner.run(session, opening))
        self._stopped.pop(session, None)
        entries = opening(view) if opening else {}
        if view.answer is not None and not entries:  # It only gives its old answer again.
            return (yield from inner.run(session, opening))
        for id, entry in entries.items():
            if opening and isinstance(entry, Prompted):
                opening = _Adding(opening, id, (yield from self._submitted(entry, view)))
        answer = yield from inner.run(session, opening)
        for round in range(MAX_STOPS + 1):
            view = yield from service(Sessions).view(session)
            facts = {"stop_hook_active": round > 0, "last_assistant_message": answer.text}
            outcomes = yield from self._fire(self._all("Stop", facts), view)
            reasons = "\n".join(each.reason for each in outcomes if each.decision == "deny")
            if self._stopped.pop(session, None) or not reasons:
                break
            if round == MAX_STOPS:
                problem = f"a Stop hook still objects after {MAX_STOPS} more tries: {reasons}"
                yield from service(Events).emit(Warned(view.source, problem))
                break
            answer = yield from inner.run(session, _Nudging(f"A hook says to go on: {reasons}"))
        return answer

    def _submitted(self, entry: Prompted, view: View) -> Do[Sequence[str], RunError]:
        jobs = self._all("UserPromptSubmit", {"prompt": entry.message.text})
        outcomes = yield from self._fire(jobs, view)
        if error := self._stopping(view):
            yield from fail(error)
        if reasons := "\n".join(each.reason for each in outcomes if each.decision == "deny"):
            yield from fail(RunError(f"a hook blocked the prompt: {reasons}", session=view.info.id))
        return _contexts(outcomes)

    def _all(self, event: str, facts: Mapping[str, Any]) -> dict[CommandHook, Mapping[str, Any]]:
        return {hook: facts for hook in self.hooks if hook.event == event}

    def _fire(self, jobs: Mapping[CommandHook, Mapping[str, Any]], view: View) -> Do[list[Outcome]]:
        info = view.info
        common = {
            "session_id": info.root,
            "transcript_path": os.devnull,  # The log is in the store, so there is no such file.
            "cwd": self.workspace,
            "permission_mode": "plan" if is_planning(view.profile.rules) else "default",
            **({"agent_id": info.id, "agent_type": view.profile.name} if info.parent else {}),
        }
        once = {(hook.command, hook.folder): hook for hook in jobs}.values()
        runs = (run_hook(h, {**common, "hook_event_name": h.event, **jobs[h]}) for h in once)
        outcomes = list((yield from gather(runs)))
        for outcome in outcomes:
            if outcome.warning:
                yield from service(Events).emit(Warned(view.source, outcome.warning))
            if outcome.stop:
                self._stopped[info.root] = outcome.stop
        return outcomes


@frozen
class _Adding:
    """An opening whose prompt is followed by what the hooks printed."""

    opening: Opening
    id: str
    notes: Sequence[str]

    def __call__(self, view: View, /) -> Mapping[str, Entry]:
        entries = dict(self.opening(view))
        if isinstance(entry := entries.get(self.id), Prompted) and self.notes:
            text = "\n\n".join([entry.message.text, *self.notes])
            entries[self.id] = evolve(entry, message=evolve(entry.message, text=text))
        return entries


@frozen
class _Nudging:
    text: str

    def __call__(self, view: View, /) -> Mapping[str, Entry]:
        return {f"n{view.length}": Nudged(self.text)}


def _concerns(hook: CommandHook, accesses: Sequence[Access]) -> bool:
    """Whether the hook's `if` covers the call. A command that cannot be parsed might be meant."""
    return not hook.only_if or any(
        each.guard == "unparsed" or verdict([hook.only_if], each) == "deny" for each in accesses
    )


def _arguments(call: ToolCall) -> dict[str, Any]:
    return dict(json.loads(call.arguments))


def _contexts(outcomes: Sequence[Outcome]) -> list[str]:
    return [f"A hook adds: {each.context}" for each in outcomes if each.context]
