"""PreToolUse and PostToolUse, which run for subagents too.

PreToolUse runs when a call's needs are worked out, which is before the rules judge it. So a person
is never asked about a call that a hook then blocks, and a rewritten call is judged as rewritten.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from attrs import Factory, evolve, frozen

from effectagent.coding.hooks import calls
from effectagent.coding.hooks.declaration import CommandHook
from effectagent.coding.hooks.firing import Hooks, contexts
from effectagent.coding.hooks.running import Outcome
from effectagent.core.run.permissions import HOOK_ASKS, verdict
from effectagent.domain import (
    Access,
    RunError,
    ToolCall,
    ToolError,
)
from effectagent.kernel import Do, fail, service
from effectagent.services import Files, ToolContext, ToolOutput, Tools

_REMEMBERED = 1000


@frozen
class _Checked:
    """What PreToolUse made of a call."""

    asked: ToolCall
    call: ToolCall
    accesses: Sequence[Access]
    notes: Sequence[str]


@frozen
class AroundTools:
    hooks: Hooks
    # Only a cache from `needs` to `run`. Without its entry, the hooks run again.
    _checked: dict[tuple[str, str], _Checked] = Factory(dict)
    _running: dict[tuple[str, str], _Checked | None] = Factory(dict)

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
            if doubts := [each for each in checked.accesses if each.tool == HOOK_ASKS]:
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
            notes += contexts(after)
        return evolve(output, text="\n\n".join([output.text, *notes])) if notes else output

    def _check(self, inner: Tools, call: ToolCall, context: ToolContext) -> Do[_Checked, ToolError]:
        checked = _Checked(call, call, (yield from inner.needs(call, context)), ())
        outcomes = yield from self._for_tool("PreToolUse", checked, context)
        if context.view.info.root in self.hooks.stopped:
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
            doubt = f"about {call.name} {call.arguments}: {' '.join(reasons)}"
            accesses = [*accesses, Access(HOOK_ASKS, doubt, "ask")]
        elif any(each.decision == "allow" for each in outcomes):
            # This skips the usual question. Rules still hold, and so do the guards on secrets.
            accesses = [a if a.guard else evolve(a, default="allow") for a in accesses]
        return _Checked(checked.asked, call, accesses, contexts(outcomes))

    def _for_tool(
        self, event: str, checked: _Checked, context: ToolContext, output: ToolOutput | None = None
    ) -> Do[Sequence[Outcome], ToolError]:
        tool = checked.call.name
        chosen: dict[CommandHook, str] = {}
        for hook in self.hooks.declared:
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
        return (yield from self.hooks.fire(jobs, context.view))


def _concerns(hook: CommandHook, accesses: Sequence[Access]) -> bool:
    """Whether the hook's `if` covers the call. A command that cannot be parsed might be meant."""
    return not hook.only_if or any(
        each.guard == "unparsed" or verdict([hook.only_if], each) == "deny" for each in accesses
    )


def _arguments(call: ToolCall) -> dict[str, Any]:
    return dict(json.loads(call.arguments))
