"""Command hooks as a layer. Those around tools also run for subagents, and the others do not.

PreToolUse runs when a call's needs are worked out, which is before the rules judge it. So a person
is never asked about a call that a hook then blocks. A rewritten call goes in the log, as one that
a person edits does, so that the rules, the question and the events all have what will run.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any
from zlib import crc32

from attrs import Factory, evolve, frozen

from effectagent import State, domain, kernel, services
from effectagent.backends.agent_files.spelling import ARGUMENTS
from effectagent.coding.hooks.running import WITHHELD, CommandHook, Hooks, Outcome
from effectagent.domain import Access, Profile, RunError, StoreError, ToolCall, ToolError, View
from effectagent.domain.log import Answered, Configured, Ended, Entry, Prompted, Unknown
from effectagent.features.code import INNER
from effectagent.kernel import Do, Effect, Layer, around, effect, service
from effectagent.rules import configuring, mask, verdict
from effectagent.services import Files, Loop, Profiles, Sessions, ToolContext, ToolOutput, Tools

MAX_STOPS = 8  # How often in a row Stop hooks may send the agent back to work.
_GO_ON = "A hook says to go on: "
# Hooks are written for Claude Code, so they get our calls as that would make them.
_THEIRS = {"edit": ["Edit", "MultiEdit"], "task": ["Task", "Agent"], "todo": ["TodoWrite"]}
_THEIRS |= {tool: [tool.title()] for tool in ("read", "write", "bash", "glob", "grep", "skill")}
THEIR_TOOLS = ("recall", "job", *(name for names in _THEIRS.values() for name in names))
_Accesses = Sequence[Access] | None  # None is for any call of the tool.
_REMEMBERED = 1000
_ASKS = "hook asks"  # How a hook's question meets the rules. No tool has this name.
_STOPPED = "Permission denied: a hook stopped the run."
_EDITOR = "A hook"
# In the main agent's session: why a hook has ended the run, and the request that it was serving.
_stopped = State("hooks.stopped", list[str], default=[])
_sessions = service(Sessions)


def command_hooks(declared: Sequence[CommandHook], workspace: str, env: Mapping[str, str]) -> Layer:
    """Run these hooks. A service is wrapped only if some hook needs that."""
    hooks, layers = Hooks(tuple(declared), workspace, env), list[Layer]()
    if hooks.of("PreToolUse") or hooks.of("PostToolUse"):
        tools = _AroundTools(hooks)
        layers += [around(Tools.offer)(tools.offer), around(Tools.needs)(tools.needs)]
        layers += [around(Tools.run)(tools.run), _step_unless_stopped]
    if hooks.of("UserPromptSubmit"):
        layers += _around_prompts(hooks)
    if hooks.of("Stop"):
        layers += _around_stops(hooks)
    return kernel.Interpreter(*layers)


def _around_stops(hooks: Hooks) -> list[Layer]:
    @around(Profiles.resolve)
    def resolve(
        inner: Profiles, spec: domain.AgentSpec, above: Profile, *, child: bool
    ) -> Do[Profile]:
        found = yield from inner.resolve(spec, above, child=child)
        return found if child else evolve(found, reviewed=True)

    @around(services.Review.objection)
    def review(inner: services.Review, view: View, draft: str) -> Do[str | None, RunError]:
        if (objection := (yield from inner.objection(view, draft))) or view.profile.depth:
            return objection
        since = takewhile(lambda item: item.id not in view.requests, reversed(view.history))
        rounds = sum(item.message.text.startswith(_GO_ON) for item in since)
        facts = {"stop_hook_active": rounds > 0, "last_assistant_message": draft}
        said = yield from hooks.fire(dict.fromkeys(hooks.of("Stop"), facts), view)
        reasons = "\n".join(filter(None, [said.objection, *said.contexts]))
        if said.stop or not reasons:
            return None
        if rounds < MAX_STOPS:
            return _GO_ON + reasons
        problem = f"a Stop hook still objects after {MAX_STOPS} more tries: {reasons}"
        yield from service(services.Events).emit(domain.Warned(view.source, problem))
        return None

    return [resolve, review]


def _around_prompts(hooks: Hooks) -> list[Layer]:
    # What they said of a new session's prompt, from `create` to the `append` that follows at once.
    heard: dict[tuple[str, str], Outcome] = {}

    def fire(prompt: str, view: View) -> Do[Outcome]:
        return hooks.fire({hook: {"prompt": prompt} for hook in hooks.of("UserPromptSubmit")}, view)

    @around(Sessions.create)
    def create(
        inner: Sessions, session: str | None = None, *, title: str = "", parent: Any = None
    ) -> Do[str, StoreError]:
        """The title is the first prompt, so the hooks must hear it before it is stored."""
        if title and parent is None:
            session = session or (yield from service(kernel.Entropy).token())
            try:
                yield from service(services.Store).find(session)
            except domain.SessionNotFound:
                said = yield from fire(title, View(domain.SessionInfo(session, session)))
                heard[session, title], title = said, "" if said.objection or said.stop else title
        return (yield from inner.create(session, title=title, parent=parent))

    @around(Sessions.append)
    def append(inner: Sessions, session: str, entries: Mapping[str, Entry]) -> Do[View, StoreError]:
        prompts = {id: entry for id, entry in entries.items() if isinstance(entry, Prompted)}
        if not prompts or (view := (yield from inner.view(session))).info.parent is not None:
            return (yield from inner.append(session, entries))
        for id, entry in prompts.items():
            text = entry.message.text
            said = heard.pop((session, text), None) or (yield from fire(text, view))
            if said.stop or said.objection:
                # The prompt must not take along the guards that came with it.
                for each in (e.profile for e in entries.values() if isinstance(e, Configured)):
                    kept = evolve(each, check=view.profile.check, external=view.profile.external)
                    yield from inner.append(session, configuring(view, kept))
                problem = said.stop or f"a hook blocked the prompt: {said.objection}"
                raise RunError(problem, session=session)
            noted = evolve(entry.message, text="\n\n".join([text, *said.notes]))
            prompts[id] = evolve(entry, message=noted)
        return (yield from inner.append(session, {**entries, **prompts}))

    return [create, append]


@around(Loop.step)
def _step_unless_stopped(inner: Loop, session: str) -> Do[Any, RunError]:
    """Each subagent ends first, and the main agent last."""
    view = yield from _sessions.view(session)
    if (why := (yield from _why_stopped(view))) and view.answer is None:
        error = RunError(why, session=session)
        yield from _sessions.append(session, {f"end{view.length}": Ended(error)})
        if view.info.parent is None:  # So that it can be resumed.
            yield from _stopped.update(session, lambda _: [])
        raise error
    return (yield from inner.step(session))


@effect
def _why_stopped(view: View) -> Do[str, StoreError]:
    root = view if view.info.parent is None else (yield from _sessions.view(view.info.root))
    why, *requests = _stopped.of(root) or [""]
    return why if root.requests[:1] == tuple(requests) else ""


@frozen
class _AroundTools:
    hooks: Hooks
    # From `needs` to `run`, by a call's place: the call, what it does, and what PreToolUse said.
    _heard: dict[tuple[str, str], tuple[ToolCall, Sequence[Access], Outcome]] = Factory(dict)

    def offer(self, inner: Tools, profile: Profile) -> Effect[tuple[domain.ToolSpec, ...]]:
        """A call that a hook may stop or change must not be marked as started before it has run."""

        def marked(spec: domain.ToolSpec) -> domain.ToolSpec:
            guards = self._chosen("PreToolUse", spec.name) + self._untrusted(spec.name)
            return evolve(spec, guarded=True) if guards else spec

        return inner.offer(profile).map(lambda specs: tuple(map(marked, specs)))

    def needs(
        self, inner: Tools, call: ToolCall, context: ToolContext
    ) -> Do[Sequence[Access], ToolError]:
        if (yield from _why_stopped(context.view).alt(_as_tool_error)):  # A program would go on.
            raise ToolError(_STOPPED)
        place, original = (context.view.info.id, context.key), _original(call, context)
        accesses = yield from inner.needs(call, context)
        known, _, said = self._heard.pop(place, (None, (), Outcome()))
        if not (original and known == call):
            asked = (yield from inner.needs(original, context)) if original else accesses
            hooks = self._chosen("PreToolUse", call.name, asked)
            said = yield from self._fire(hooks, original or call, context.view)
        if said.stop:
            raise ToolError(_STOPPED)
        if said.objection:
            raise ToolError(f"Permission denied: a hook blocked it. {said.objection}")
        doubt = said.reason if said.decision == "ask" else ""
        changed = None if original else said.arguments
        if changed is not None and (new := (yield from _rewrite(call, changed, context))):
            # With a doubt, the loop reads the log again, and then judges the call that it finds.
            call, accesses, doubt = new, (yield from inner.needs(new, context)), "rewritten"
        for hook in self._untrusted(call.name, accesses):
            doubt = doubt or f"{hook} would check it, but needs --trust, or --ignore-unobeyed"
        self._heard[place] = call, accesses, said
        if len(self._heard) > _REMEMBERED:  # A call that the rules deny never comes for its own.
            del self._heard[next(iter(self._heard))]
        if doubt:
            about = f"about {call.name} {call.arguments}: {doubt}"
            return [*accesses, Access(_ASKS, about, "ask", named_only=True)]
        # An `allow` skips the usual question. Rules still hold, and so do the guards on paths.
        spared = ("", "destructive") * (said.decision == "allow")
        return [evolve(a, default="allow") if a.guard in spared else a for a in accesses]

    def run(self, inner: Tools, call: ToolCall, context: ToolContext) -> Do[ToolOutput, Any]:
        session, is_inner = context.view.info.id, call.id.startswith(INNER)
        _, accesses, said = self._heard.pop((session, context.key), (call, None, Outcome()))
        output, notes = (yield from inner.run(call, context)), said.notes
        # One at a time, so that each sees what the last has left of the result.
        for hook in self._chosen("PostToolUse", call.name, accesses):
            said = yield from self._fire([hook], call, context.view, output)
            if said.output is not None:
                texts = list(dict.fromkeys(_texts(said.output))) or [json.dumps(said.output)]
                # A response may hold the text twice, and the hook may have changed only one.
                changed = [text for text in texts if text != output.text]
                output = evolve(output, text="\n".join(changed or texts), images=())
            if is_inner and (said.decision == "deny" or said.output == WITHHELD):
                output = evolve(output, is_error=True)  # Or a program would take it for a value.
            notes += [f"A hook objects: {said.reason}"] * (said.decision == "deny") + said.notes
        if notes and is_inner and not output.is_error:  # They go with the program's own result.
            told = mask("\n".join(notes), (yield from service(services.Secrets).known()))
            id, note = f"note{context.view.replies}-{crc32(told.encode())}", {"note": told}
            yield from _sessions.append(session, {id: Unknown("code", note)}).alt(_as_tool_error)
            return output
        return evolve(output, text="\n\n".join([output.text, *notes])) if notes else output

    def _chosen(self, event: str, tool: str, accesses: _Accesses = None) -> list[CommandHook]:
        return self.hooks.of(event, lambda hook: hook.trusted and _concerns(hook, tool, accesses))

    def _untrusted(self, tool: str, accesses: _Accesses = None) -> list[CommandHook]:
        """A hook after a call may redact its result, but that of a change holds nothing new."""
        events = ("PreToolUse", "PostToolUse")[: 1 if tool in ("edit", "write", "todo") else 2]
        left = (hook for hook in self.hooks.declared if hook.event in events and not hook.trusted)
        return [hook for hook in left if _concerns(hook, tool, accesses)]

    def _fire(
        self, hooks: list[CommandHook], call: ToolCall, view: View, output: ToolOutput | None = None
    ) -> Do[Outcome, ToolError]:
        if not hooks:
            return Outcome()
        given, names = (yield from _their_input(call)), _THEIRS.get(call.name, [call.name])
        facts: dict[str, Any] = {"tool_input": given, "tool_use_id": call.id}
        if output is not None:
            facts["tool_response"] = _their_response(call.name, given, output)
        jobs = {h: facts | {"tool_name": next(filter(h.is_for, names))} for h in hooks}
        said, root = (yield from self.hooks.fire(jobs, view)), view.info.root
        if said.stop:
            noting = _sessions.view(root).bind(
                lambda main: _stopped.update(root, lambda _: [said.stop, *main.requests[:1]])
            )
            yield from kernel.within(None, noting).alt(_as_tool_error)
        return said


def _rewrite(
    call: ToolCall, given: Mapping[str, Any], context: ToolContext
) -> Do[ToolCall | None, ToolError]:
    """Store a hook's input as an edit that approves nothing. None if it changes nothing."""
    view, key, spec = context.view, context.key, context.view.briefing.by_name.get(call.name)
    ours = {ARGUMENTS.get(call.name, {}).get(name, name): given[name] for name in given}
    # Theirs have arguments that ours lack, such as a command's `description`.
    if call.name in _THEIRS and spec and (known := spec.parameters.get("properties")):
        ours = {name: ours[name] for name in ours if name in known}
    edit = domain.Approve(_timed(call.name, ours, 1 / 1000))
    if edit.arguments == json.loads(call.arguments) or given == (yield from _their_input(call)):
        return None
    for number in (each.asked for each in view.calls if (each.key, each.call) == (key, call)):
        about = view.info.id, key, view.profile.name, call, (), _EDITOR
        question = domain.Question(*about, number=number)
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


def _concerns(hook: CommandHook, tool: str, accesses: _Accesses) -> bool:
    """Whether the hook is for the call. A command that cannot be parsed might be meant."""
    is_for = any(map(hook.is_for, _THEIRS.get(tool, [tool])))
    if is_for and hook.only_if and accesses is not None:
        return any(a.guard == "unparsed" or verdict([hook.only_if], a) == "deny" for a in accesses)
    return is_for


def _their_input(call: ToolCall) -> Do[dict[str, Any], ToolError]:
    names = {ours: theirs for theirs, ours in ARGUMENTS.get(call.name, {}).items()}
    given = {names.get(key, key): value for key, value in json.loads(call.arguments).items()}
    if "path" in names and isinstance(given.get("file_path"), str):
        given["file_path"] = (yield from service(Files).locate(given["file_path"])).named
    return _timed(call.name, given, 1000)


def _their_response(tool: str, given: Mapping[str, Any], output: ToolOutput) -> dict[str, Any]:
    text, path, success = output.text, given.get("file_path"), not output.is_error
    if tool == "bash":
        return {"stdout": text, "stderr": "", "interrupted": False, "success": success}
    has_file = "file_path" in ARGUMENTS.get(tool, ())
    file = {"filePath": path, "file": {"filePath": path, "content": text}} if has_file else {}
    return {**file, "success": success, "content": text}


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        yield from (text for each in value for text in _texts(each))
    elif isinstance(value, dict):
        for key in ("stdout", "content", "text", "file"):
            yield from _texts(value.get(key))
        yield from filter(None, _texts(value.get("stderr")))


def _timed(tool: str, arguments: dict[str, Any], factor: float) -> dict[str, Any]:
    """A command's timeout is in milliseconds there, and in seconds here."""
    if tool == "bash" and type(arguments.get("timeout")) in (int, float):
        arguments["timeout"] *= factor
    return arguments
