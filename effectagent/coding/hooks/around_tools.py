"""PreToolUse and PostToolUse, which run for subagents too.

PreToolUse runs when a call's needs are worked out, which is before the rules judge it. So a person
is never asked about a call that a hook then blocks. A rewritten call goes in the log, as one that
a person edits does, so that the rules, the question and the events all have what will run.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import Factory, evolve, frozen

from effectagent import State
from effectagent.coding.hooks import calls
from effectagent.coding.hooks.declaration import CommandHook
from effectagent.coding.hooks.running import Hooks, Outcome, contexts, objections, stop_reason
from effectagent.domain import (
    Access,
    Approve,
    Continue,
    Done,
    Paused,
    Profile,
    Question,
    RunError,
    StoreError,
    ToolCall,
    ToolError,
    ToolSpec,
    View,
)
from effectagent.domain.log import Answered, Ended
from effectagent.kernel import Do, Effect, around, effect, fail, service, within
from effectagent.rules import verdict
from effectagent.services import Files, Loop, Sessions, ToolContext, ToolOutput, Tools

_REMEMBERED = 1000
_ASKS = "hook asks"  # How a hook's question meets the rules. No tool has this name.
_STOPPED = "Permission denied: a hook stopped the run."
_EDITOR = "A hook"
# In the main agent's session: why a hook has ended the run, and the request that it was serving.
_stopped = State("hooks.stopped", list[str], default=[])
_sessions = service(Sessions)


@around(Loop.step)
def step_unless_stopped(inner: Loop, session: str) -> Do[Continue | Paused | Done, RunError]:
    """Each subagent ends first, and the main agent last."""
    view = yield from _sessions.view(session)
    if (why := (yield from _why_stopped(view))) and view.answer is None:
        error = RunError(why, session=session)
        yield from _sessions.append(session, {f"end{view.length}": Ended(error)})
        if view.info.parent is None:  # So that it can be resumed.
            yield from _stopped.update(session, lambda _: [])
        yield from fail(error)
    return (yield from inner.step(session))


@effect
def _why_stopped(view: View) -> Do[str, StoreError]:
    root = view if view.info.parent is None else (yield from _sessions.view(view.info.root))
    why, *requests = _stopped.of(root) or [""]
    return why if root.requests[:1] == tuple(requests) else ""


@frozen
class AroundTools:
    hooks: Hooks
    # From `needs` to `run`, by a call's place: the call, what it does, and what PreToolUse said.
    _heard: dict[tuple[str, str], tuple[ToolCall, Sequence[Access], Sequence[Outcome]]] = Factory(
        dict
    )

    def offer(self, inner: Tools, profile: Profile) -> Effect[tuple[ToolSpec, ...]]:
        """A call that a hook may stop or change must not be marked as started before it has run."""

        def marked(spec: ToolSpec) -> ToolSpec:
            return evolve(spec, guarded=True) if self._chosen("PreToolUse", spec.name) else spec

        return inner.offer(profile).map(lambda specs: tuple(map(marked, specs)))

    def needs(
        self, inner: Tools, call: ToolCall, context: ToolContext
    ) -> Do[Sequence[Access], ToolError]:
        if (yield from _why_stopped(context.view).alt(_as_tool_error)):  # A program would go on.
            yield from fail(ToolError(_STOPPED))
        place, original = (context.view.info.id, context.key), _original(call, context)
        accesses = yield from inner.needs(call, context)
        known, _, outcomes = self._heard.pop(place, (None, (), ()))
        if not (original and known == call):
            asked = (yield from inner.needs(original, context)) if original else accesses
            hooks = self._chosen("PreToolUse", call.name, asked)
            outcomes = yield from self._fire(hooks, original or call, context)
        if stop_reason(outcomes):
            yield from fail(ToolError(_STOPPED))
        if reasons := objections(outcomes):
            yield from fail(ToolError(f"Permission denied: a hook blocked it. {reasons}"))
        changes = [each.arguments for each in outcomes if each.arguments is not None]
        doubts = [each.reason for each in outcomes if each.decision == "ask"]
        if changes and not original and (new := (yield from _rewrite(call, changes[-1], context))):
            # With a doubt, the loop reads the log again, and then judges the call that it finds.
            call, accesses, doubts = new, (yield from inner.needs(new, context)), ["rewritten"]
        self._heard[place] = call, accesses, outcomes
        if len(self._heard) > _REMEMBERED:  # A call that the rules deny never comes for its own.
            del self._heard[next(iter(self._heard))]
        if doubts:
            doubt = f"about {call.name} {call.arguments}: {' '.join(doubts)}"
            return [*accesses, Access(_ASKS, doubt, "ask", named_only=True)]
        # An `allow` skips the usual question. Rules still hold, and so do the guards on paths.
        spared = ("", "destructive") * any(each.decision == "allow" for each in outcomes)
        return [evolve(a, default="allow") if a.guard in spared else a for a in accesses]

    def run(
        self, inner: Tools, call: ToolCall, context: ToolContext
    ) -> Do[ToolOutput, ToolError | RunError]:
        heard = self._heard.pop((context.view.info.id, context.key), None)
        _, accesses, outcomes = heard or (call, None, ())
        output, notes = (yield from inner.run(call, context)), contexts(outcomes)
        # One at a time, so that each sees what the last has left of the result.
        for hook in self._chosen("PostToolUse", call.name, accesses):
            (after,) = yield from self._fire([hook], call, context, output)
            if after.output is not None:
                output = evolve(output, text=calls.our_text(after.output, output.text), images=())
            notes += [f"A hook objects: {after.reason}"] * (after.decision == "deny")
            notes += contexts([after])
        return evolve(output, text="\n\n".join([output.text, *notes])) if notes else output

    def _chosen(
        self, event: str, tool: str, accesses: Sequence[Access] | None = None
    ) -> list[CommandHook]:
        found = {
            (hook.command, hook.folder, hook.plugin): hook
            for hook in self.hooks.declared
            if hook.event == event and any(map(hook.is_for, calls.their_names(tool)))
            if accesses is None or _concerns(hook, accesses)
        }
        return list(found.values())

    def _fire(
        self,
        hooks: Sequence[CommandHook],
        call: ToolCall,
        context: ToolContext,
        output: ToolOutput | None = None,
    ) -> Do[Sequence[Outcome], ToolError]:
        if not hooks:
            return ()
        given, names = (yield from _their_input(call)), calls.their_names(call.name)
        facts: dict[str, Any] = {"tool_input": given, "tool_use_id": call.id}
        if output is not None:
            facts["tool_response"] = calls.their_response(call.name, given, output)
        jobs = {h: facts | {"tool_name": next(n for n in names if h.is_for(n))} for h in hooks}
        outcomes = yield from self.hooks.fire(jobs, context.view)
        if why := stop_reason(outcomes):
            root = context.view.info.root
            noting = _sessions.view(root).bind(
                lambda view: _stopped.update(root, lambda _: [why, *view.requests[:1]])
            )
            yield from within(None, noting).alt(_as_tool_error)
        return outcomes


def _their_input(call: ToolCall) -> Do[dict[str, Any], ToolError]:
    given = calls.their_input(call.name, json.loads(call.arguments))
    if calls.has_file(call.name) and isinstance(given.get("file_path"), str):
        given["file_path"] = (yield from service(Files).locate(given["file_path"])).named
    return given


def _rewrite(
    call: ToolCall, given: Mapping[str, Any], context: ToolContext
) -> Do[ToolCall | None, ToolError]:
    """Store a hook's input as an edit that approves nothing. None if it changes nothing."""
    view, key, spec = context.view, context.key, context.view.briefing.by_name.get(call.name)
    edit = Approve(calls.our_arguments(call.name, given, spec.parameters if spec else {}))
    if edit.arguments == json.loads(call.arguments) or given == (yield from _their_input(call)):
        return None
    for number in (each.asked for each in view.calls if (each.key, each.call) == (key, call)):
        question = Question(view.info.id, key, view.profile.name, call, (), _EDITOR, number=number)
        entries = {f"hook{key}-{number}": Answered(key, edit, number, question)}
        yield from _sessions.append(view.info.id, entries).alt(_as_tool_error)
        return evolve(call, arguments=json.dumps(edit.arguments, ensure_ascii=False))
    raise ToolError("Permission denied: a hook would rewrite a call that a layer has made.")


def _original(call: ToolCall, context: ToolContext) -> ToolCall | None:
    """The call as it was before a hook rewrote it, unless a person has edited it since."""
    logged = (each for each in context.view.calls if (each.key, each.call) == (context.key, call))
    answers = (given for each in logged for given in each.answers)
    edits = [a.question for a in answers if getattr(a.ruling, "arguments", None) is not None]
    return edits[-1].call if edits and edits[-1].message == _EDITOR else None


def _as_tool_error(error: StoreError) -> ToolError:
    return ToolError(f"What a hook decided cannot be stored: {error}")


def _concerns(hook: CommandHook, accesses: Sequence[Access]) -> bool:
    """Whether the hook's `if` covers the call. A command that cannot be parsed might be meant."""
    return not hook.only_if or any(
        each.guard == "unparsed" or verdict([hook.only_if], each) == "deny" for each in accesses
    )
