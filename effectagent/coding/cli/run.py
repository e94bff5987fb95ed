"""`effectagent run` and `effectagent resume`."""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NoReturn, cast

import anyio
import typer
from attrs import Factory, asdict, evolve, frozen
from returns.result import Failure, Result, Success
from typer import Argument, Option

from effectagent import Agent, Runtime, Supply, defaults, open_runtime
from effectagent.backends.providers.catalog import PROVIDERS, name_problem
from effectagent.backends.recordings import read_tape, record, replay
from effectagent.backends.temporal.layer import temporal as on_temporal
from effectagent.coding.cli import commands
from effectagent.coding.cli.asking import approval
from effectagent.coding.cli.display import Display, totals
from effectagent.coding.cli.options import (
    Continue,
    Json,
    Options,
    chosen_session,
    look_up,
    remembered,
    with_options,
)
from effectagent.coding.cli.output import (
    FAILED,
    INTERRUPTED,
    PAUSED,
    USAGE,
    beside,
    interruptible,
    line,
    note,
    print_json,
    stop,
    warned,
)
from effectagent.coding.cli.project import check_obeyed, user_config
from effectagent.coding.cli.sessions import Events, printing
from effectagent.coding.cli.setup import Setup, build, database
from effectagent.domain import (
    AgentSpec,
    Answer,
    Decision,
    Paused,
    Question,
    RunError,
    SessionNotFound,
    Source,
    ToolCall,
    Usage,
    View,
)
from effectagent.features.replay.replays import Diverged
from effectagent.features.subagents.roster import roster
from effectagent.features.tool_search.shortlist import FINDER
from effectagent.kernel import Do, Effect, catch, effect, fail, locally, service, succeed
from effectagent.rules import delegations
from effectagent.services import Sessions, Store
from effectagent.tool_names import BUILTIN

Record = Annotated[Path | None, Option("--record", help="Record the run to this file.")]
Replay = Annotated[Path | None, Option("--replay", help="Replay a recording, offline.")]
Temporal = Annotated[
    str | None, Option("--temporal", metavar="ADDRESS", help="Run on Temporal's workers.")
]
_sessions = service(Sessions)


@with_options
def run(
    prompt: Annotated[str, Argument(help="The task. With -, it is read from standard input.")],
    options: Options,
    session: Annotated[str | None, Option(metavar="ID", help="Start or add to this one.")] = None,
    latest: Continue = False,
    stdin: Annotated[bool, Option("--stdin", help="Wait for slow piped input.")] = False,
    subtask: Annotated[str | None, Option(metavar="NAME", help="Give it to a subagent.")] = None,
    image: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Attach a picture. Repeatable.")
    ] = None,
    record: Record = None,
    replay: Replay = None,
    temporal: Temporal = None,
    as_json: Json = False,
    events: Events = False,
) -> None:
    """Give the agent a task. Piped input is sent after the prompt."""
    text = commands.piped() if prompt == "-" else prompt
    attached = "" if prompt == "-" else commands.piped() if stdin else commands.offered()
    if stdin and prompt != "-" and not attached.strip():
        note("warning: standard input is empty, so only the prompt is sent")
    images = commands.pictures(image or ())
    if not text.strip():
        stop("the prompt is empty: say what the agent should do")
    session = chosen_session(session, latest, options)
    job = _Job(options, session, as_json, record, replay, temporal, events)
    if session is not None:
        job = job.remembering(session, same_run=False)
    setup = job.build()
    if subtask is not None:
        if not (spec := roster(cast("Sequence[AgentSpec]", setup.agent.subagents)).get(subtask)):
            stop(f"no subagent is named {subtask!r}: `effectagent agents` lists them")
        check_obeyed(spec.refusal)
    job.carry_out(
        setup,
        _sessions.create(session, title=text),
        lambda id: commands.ask(
            setup.agent,
            setup.folder,
            text,
            session=id,
            images=images,
            subagent=subtask,
            attached=attached,
        ),
    )


@with_options
def resume(
    id: Annotated[str, Argument(help="The session.", metavar="ID")],
    options: Options,
    answer: Annotated[
        Decision | None, Option(help="Answer the questions that it is paused on.")
    ] = None,
    session: Annotated[str | None, Option(hidden=True)] = None,
    record: Record = None,
    replay: Replay = None,
    temporal: Temporal = None,
    as_json: Json = False,
    events: Events = False,
) -> None:
    """Go on with a session that was paused, interrupted or failed."""
    if session not in (None, id):
        stop(f"--session names {session}, but the session to resume is {id}")
    job = _Job(options, id, as_json, record, replay, temporal, events)
    if (view := look_up(id, options.db).value_or(None)) and view.profile.program:
        _answer_workflow(job, view, answer)
    job = job.remembering(id, same_run=True)
    setup = job.build()
    opening = succeed(id) if temporal else _within_reach(id)
    job.carry_out(setup, opening, lambda _: _answered(setup.agent, id, answer, bool(temporal)))


def _answer_workflow(job: _Job, view: View, decision: Decision | None) -> NoReturn:
    """Only its own program, or a worker, has a workflow's code. Answers can be stored from here."""
    agent, world = Agent(), defaults(db=database(job.options.db))
    world = world.add(on_temporal(job.temporal)) if job.temporal else world
    for question in agent.questions(view.info.id).run_sync(world).value_or([]):
        is_yes_or_no = question.schema == {"type": "boolean"} and not question.approvable
        ruling = decision and (Supply(decision != "no") if is_yes_or_no else decision)
        stored = ruling and agent.decide(question, ruling).run_sync(world)
        note(f"{'answered' if isinstance(stored, Success) else 'waiting'}: {line(str(question))}")
    stop(
        f"{view.info.id} is a run of the workflow {view.profile.name}: resume it from its code",
        PAUSED,
    )


@effect
def _within_reach(session: str) -> Do[str, RunError]:
    """Going on without a program's own tools would turn its waiting calls into errors."""
    for info in (yield from service(Store).sessions(session)):
        view = yield from _sessions.view(info.id)
        ours = (*BUILTIN, FINDER.name)
        own = [n for n in view.briefing.by_name if n not in ours and not n.startswith("mcp__")]
        if own and view.answer is None:
            problem = f"session {session} uses {own[0]}, a tool from a program's own code"
            return (yield from fail(RunError(f"{problem}: resume it from that program")))
    return session


@effect
def _answered(
    agent: Agent, session: str, decision: Decision | None, fleet: bool
) -> Do[Answer, RunError]:
    if decision:
        if not (questions := (yield from agent.questions(session))):
            note("warning: no question is waiting, so --answer does nothing")
        elif fleet:  # An answer wakes the workers at once, so new options must be in force first.
            yield from catch(Paused)(locally(agent.resume(session), approval("pause")))
            still = yield from agent.questions(session)  # A new rule may have settled some.
            questions = [question for question in questions if question in still]
        for question in questions:
            yield from agent.decide(question, decision)
    return (yield from agent.resume(session))


@effect
def _latest(session: str) -> Do[View, RunError]:
    """Its usage includes that of the subagents that have yet to return theirs."""
    view = yield from _sessions.view(session)
    for child, work in delegations(view).items():
        begun = yield from catch(SessionNotFound)(service(Store).get(child, f"u{work[0].key}"))
        if begun and not isinstance(begun, SessionNotFound):
            view = evolve(view, usage=view.usage + (yield from _latest(child)).usage)
    return view


@frozen
class _Job:
    options: Options
    session: str | None
    as_json: bool
    record: Path | None
    replay: Path | None
    temporal: str | None
    events: bool
    display: Display = Factory(lambda self: Display(self.as_json or self.events), takes_self=True)

    def remembering(self, session: str, *, same_run: bool) -> _Job:
        found = look_up(session, self.options.db)
        if not isinstance(found, Failure):
            options = remembered(self.options, found.unwrap(), same_run=same_run)
            if self.temporal:
                given = {key: getattr(self.options, key) for key in ("budget_usd", "budget_tokens")}
                if options != (options := evolve(options, **given)):
                    note("warning: with --temporal, only the workers' budget counts")
            return evolve(self, options=options)
        if same_run or not isinstance(found.failure(), SessionNotFound):
            self._report(session, found, None)
        return self

    def build(self) -> Setup:
        if sum(x is not None for x in (self.record, self.replay, self.temporal)) > 1:
            stop("give only one of --record, --replay and --temporal")
        options = self.options
        if self.temporal is not None:
            for name in ("budget_usd", "budget_tokens", "fallback"):
                if getattr(options, name) not in (None, []):
                    stop(f"with --temporal, give --{name.replace('_', '-')} to `worker` instead")
            wanted = user_config().sandbox if options.sandbox is None else options.sandbox
            if wanted or options.sandbox_network:
                stop("with --temporal, give --sandbox to `worker`, and --no-sandbox here")
            if options.base_url:
                note("warning: with --temporal, only the workers' --base-url counts")
        try:
            if self.replay and not options.model:
                own = (x.request for x in read_tape(self.replay) if "/" not in x.at)  # No child's.
                models = (request.model for request in own if request)
                options = evolve(options, model=next(models, None), ambient=frozenset({"model"}))
            setup = build(options, needs_model=not (self.replay or self.temporal))
            layers = [approval(options.on_ask, self.display, setup.folder)]
            layers += [replay(self.replay)] if self.replay else []
            layers += [record(self.record)] if self.record else []
        except OSError as error:
            stop(f"cannot use {error.filename}: {error.strerror}")
        except ValueError as error:
            stop(error)
        if self.temporal is not None:
            if problem := name_problem(setup.agent.model, PROVIDERS):
                stop(problem)
            layers.append(on_temporal(self.temporal))
            from effectagent.backends.temporal.client import silence_sdk  # The extra is there.

            silence_sdk()
        return evolve(setup, interpreter=setup.interpreter.add(*layers))

    def carry_out(
        self,
        setup: Setup,
        opening: Effect[str, RunError],
        work: Callable[[str], Effect[Answer, RunError]],
    ) -> None:
        async def main() -> tuple[str | None, Result[Any, RunError] | None, View | None]:
            async with open_runtime(setup.interpreter.add(self.display.layer)) as runtime:
                opened = await runtime.run(opening)
                if isinstance(opened, Failure):
                    return self.session, opened, None
                id = opened.unwrap()
                try:
                    running = partial(interruptible, partial(self._watch, runtime, work(id)))
                    result = await (printing(runtime, id, running) if self.events else running())
                except Diverged as diverged:
                    problem, _, diff = str(diverged).partition(":\n")
                    if diff:
                        note(diff)
                    result = Failure(RunError(problem))
                return id, result, (await runtime.run(_latest(id))).value_or(None)

        self._report(*anyio.run(main))

    async def _watch(
        self, runtime: Runtime, work: Effect[Answer, RunError]
    ) -> Result[Answer, RunError]:
        async with beside(*[] if self.events else [self.display.tick]):
            return await runtime.run(work.bind(commands.whole))

    def _report(
        self,
        session: str | None,
        result: Result[Any, RunError] | None,
        view: View | None,
    ) -> None:
        """Print the outcome, and exit with its code. No result means Ctrl-C."""
        display = self.display
        error = result.failure() if isinstance(result, Failure) else None
        done, paused = isinstance(result, Success), isinstance(error, Paused)
        text = result.unwrap().text if result and done else getattr(error, "text", "")
        problem = None if done or paused else str(error or "interrupted")
        if self.as_json:
            summary = {
                "session": session,
                "status": "done" if done else "paused" if paused else "failed",
                "text": text,
                "error": problem,
                "steps": view.steps if view else 0,
                "compactions": view.compactions if view else 0,
                "usage": asdict(view.usage if view else Usage()),
                "warnings": list(dict.fromkeys(warned)),
                "denied": [_about(e.source, e.call, e.result.text) for e in display.denied],
            }
            if isinstance(error, Paused):
                summary["questions"] = [_about(q, q.call, str(q)) for q in error.questions]
            print_json(summary)
        elif not self.events:
            display.answer(text)
        again = f"effectagent resume {shlex.quote(session or '')}"
        if db := self.options.db:
            again += f" --db {'URL' if '://' in db else shlex.quote(db)}"  # It may hold a password.
        if self.temporal:
            again += f" --temporal {shlex.quote(self.temporal)}"
        if done and view:
            display.say(f"session {session}: {totals(view)}")
        elif paused:
            note(f"paused, {line(str(error), 500)}. Go on with: {again} --answer once|always|no")
        elif error:
            code = USAGE if isinstance(error, commands.Unobeyed) else FAILED
            stop(f"{error} (session {session})" if view else error, code)
        elif not done:
            display.say(f"interrupted. Go on with: {again}")
        raise typer.Exit(0 if done else PAUSED if paused else INTERRUPTED)


def _about(whose: Source | Question, call: ToolCall, text: str) -> dict[str, Any]:
    what = {"tool": call.name, "arguments": json.loads(call.arguments), "text": text}
    return {"session": whose.session, "agent": whose.agent, **what}
