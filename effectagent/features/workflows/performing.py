"""Doing one piece of a workflow's work for real, and asking a person where that is needed."""

from __future__ import annotations

import json
from typing import Any

from effectagent.domain import Paused, Question, Refuse, Ruling, RunError, Supply
from effectagent.domain.log import Started
from effectagent.features.workflows.journal import Work
from effectagent.features.workflows.values import Kind, StepFailed
from effectagent.kernel import Do, TimedOut, effect, mistake, service, within
from effectagent.services import Questions, Sessions, Steps, Store, ToolContext

_sessions, _steps = service(Sessions), service(Steps)


def perform(work: Work, context: ToolContext, was_begun: bool) -> Do[str, Any]:
    """Give the work's result as JSON. It fails with `Paused` while it waits for an answer."""
    if work.is_timer or work.sort == "value":
        return json.dumps((yield from work.body(context)))
    if work.sort == "question":
        message = yield from work.body(context)
        return (yield from _supplied(work, context, message)) or "null"
    if not work.repeatable:
        if was_begun and (text := (yield from _settled(work, context))):
            return text
        yield from service(Store).sync()
    doing = _done(work, context)
    doing = _steps.run(work.call, context, doing) if work.sort == "step" else doing
    result: str = yield from work.start(doing)
    return result


@effect
def _done(work: Work, context: ToolContext) -> Do[str, Any]:
    try:
        value = yield from within(context, work.body(context))
    except TimedOut:
        if work.slot:  # A thread cannot be stopped, nor can what a step has set off elsewhere.
            work.slot.unsure = not work.repeatable
        raise
    except Paused as paused:
        own = (context.view.info.id, context.key)
        if work.repeatable or any((each.session, each.key) == own for each in paused.questions):
            raise
        advice = "ask the agent in the workflow itself, or mark the step repeatable"
        raise mistake(TypeError(f"the step {work.call.name} cannot pause: {advice}")) from paused
    return work.kind.dump(value, f"the result of {work.call.name}")


def _settled(work: Work, context: ToolContext) -> Do[str | None, RunError]:
    """What a person says of a step that an earlier run began. None lets it run."""
    session = context.view.info.id
    (call,) = [each for each in context.view.calls if each.key == work.key]
    asked = call.question or (call.answers[-1].question if call.answers else None)
    if call.started or (asked and asked.approvable):
        message = f"The step {work.call.name} was cut off, and may have taken effect."
        advice = "Approve it to run it again, or supply its result."
        if text := (yield from _supplied(work, context, f"{message} {advice}")):
            return text
    view = yield from _sessions.view(session)
    yield from _sessions.append(session, {f"s{work.key}-{view.length}": Started(work.key)})
    return None


def _supplied(work: Work, context: ToolContext, message: str) -> Do[str | None, RunError]:
    """The value that a person gives, as JSON. None says that they approved."""
    kind = work.kind
    view = yield from _sessions.view(context.view.info.id)
    (call,) = [each for each in view.calls if each.key == work.key]
    question, is_step = call.question, work.sort == "step"
    ruling = call.answers[-1].ruling if call.answers and not (question or call.started) else None
    while ruling is None or (problem := problem_with(kind, ruling)):
        said = message if ruling is None else f"{message} (The last answer was invalid: {problem})"
        draft = question or Question(
            view.info.id, work.key, view.profile.name, work.call, (), said, kind.shape.schema,
            approvable=is_step,
        )  # fmt: skip
        # A callback that gives one wrong answer would give it for ever.
        question, ruling = None, (yield from service(Questions).put(draft, ruling is None))
    if isinstance(ruling, Supply):
        return json.dumps(ruling.value, ensure_ascii=False)
    if ruling != "no" and not isinstance(ruling, Refuse):
        return None
    if not is_step and kind.shape.schema.get("type") == "boolean":
        return "false"
    if work.slot:
        work.slot.unsure = is_step
    reason = f": {ruling.reason}" if isinstance(ruling, Refuse) else ""
    raise StepFailed(f"`{message}` was refused{reason}", work.call.name)


def problem_with(kind: Kind, ruling: Ruling) -> str | None:
    try:
        if isinstance(ruling, Supply):
            kind.shape.from_data(ruling.value)
    except ValueError as error:
        return str(error)
    return None
