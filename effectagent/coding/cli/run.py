"""`effectagent run` and `effectagent resume`."""

import json
import os
import select
import shlex
import stat
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeAlias, cast

import anyio
from attrs import Factory, asdict, evolve, frozen
from returns.result import Failure, Result, Success
from typer import Argument, Option

from effectagent import Agent, Runtime, Supply, defaults, domain, open_runtime, run_sync
from effectagent.backends.local.attachments import attached
from effectagent.backends.local.config import load_config
from effectagent.backends.local.decoding import decode, is_unicode
from effectagent.backends.providers.catalog import PROVIDERS, name_problem
from effectagent.backends.recordings import read_tape, record, replay
from effectagent.backends.temporal.layer import temporal
from effectagent.coding.cli import options, output
from effectagent.coding.cli.asking import approval
from effectagent.coding.cli.commands import Conversation
from effectagent.coding.cli.display import Display, totals
from effectagent.coding.cli.options import Options, flags, look_up, option, remembered
from effectagent.coding.cli.output import beside, line, note, stop, warn
from effectagent.coding.cli.sessions import Id, print_events
from effectagent.coding.cli.setup import Setup, build, check_obeyed
from effectagent.domain import Answer, Decision, Paused, RunError, SessionNotFound, View
from effectagent.domain.log import Replied
from effectagent.features import following
from effectagent.features.replay.replaying import Diverged
from effectagent.features.subagents import roster
from effectagent.features.tool_search import FINDER
from effectagent.kernel import Effect, catch, effect, locally, service, succeed
from effectagent.rules import delegations
from effectagent.services import Sessions, Store
from effectagent.tool_names import BUILTIN

_Outcome: TypeAlias = Result[Any, RunError] | None  # None after Ctrl-C.
_Work: TypeAlias = Callable[[str], Awaitable[Answer]]  # It is given the session.
_MAX_PIPED = 50 << 20
_SILENCE = 3.0  # Seconds. A program that starts us may leave a pipe open, and never write to it.
_POLL_SECONDS = 0.05
_store, _sessions = service(Store), service(Sessions)


@frozen(field_transformer=flags)
class Job(Options):
    record: Path | None = option("--record FILE", "Record the run to this file.")
    replay: Path | None = option("--replay FILE", "Replay a recording, offline.")
    temporal: str | None = option("--temporal ADDRESS", "Run on Temporal's workers.")
    as_json: bool = options.JSON
    events: bool = option("--events", "Print the events as JSON lines, and not the answer.", False)
    display: Display = Factory(lambda job: Display(job.as_json or job.events), takes_self=True)


def run(
    prompt: Annotated[str, Argument(help="The task. With -, it is read from standard input.")],
    job: Job,
    session: str | None = options.SESSION,
    latest: bool = options.CONTINUE,
    stdin: bool = option("--stdin", "Wait for slow piped input."),
    subtask: str | None = option("--subtask NAME", "Give it to a subagent."),
    image: list[Path] | None = option("--image FILE", "Attach a picture. Repeatable."),
) -> int:
    """Give the agent a task. Piped input is sent after the prompt."""
    text = _piped() if prompt == "-" else prompt
    piped = "" if prompt == "-" else _piped() if stdin else _offered()
    if stdin and prompt != "-" and not piped.strip():
        warn("standard input is empty, so only the prompt is sent")
    images: Sequence[domain.Image] = ()
    if image:  # Read now, so that no session is made if one cannot be sent.
        read = run_sync(attached("", image)).alt(lambda error: stop(f"--image: {error}")).unwrap()
        if read.text:
            stop("--image takes a picture or a PDF: pipe a text file in instead")
        images = read.images
    if not text.strip():
        stop("the prompt is empty: say what the agent should do")
    view = None
    if session := options.chosen_session(session, latest, job):
        found = look_up(session, job.db)
        if isinstance(found, Failure) and not isinstance(found.failure(), SessionNotFound):
            return _report(job, session, found, None)
        view = found.value_or(None)
    setup = _build(job, view, same_run=False)
    if subtask is not None:
        declared = roster(cast("Sequence[domain.AgentSpec]", setup.agent.subagents))
        if subtask not in declared:
            stop(f"no subagent is named {subtask!r}: `effectagent agents` lists them")
        check_obeyed(declared[subtask].refusal)

    def work(id: str) -> Awaitable[Answer]:
        return Conversation(setup, id).ask(text, images, subtask, piped)

    return anyio.run(_carry_out, job, setup, session, _sessions.create(session, title=text), work)


def _piped() -> str:
    """All of standard input. It must be text."""
    data = sys.stdin.buffer.read(_MAX_PIPED + 1)
    if len(data) > _MAX_PIPED:
        stop("standard input is over 50 MB: save it as a file, and name that in the prompt")
    found = decode(data)
    if found is None or "\0" in found.text[:8192]:
        stop("standard input is binary, not text")
    if not is_unicode(found.encoding):
        warn(f"standard input is read as {found.encoding}, so some letters may be wrong")
    return found.text


def _offered() -> str:
    """Standard input, if a file or a pipe that speaks was put there for us."""
    try:
        mode = os.fstat(number := sys.stdin.fileno()).st_mode
        if stat.S_ISREG(mode):  # One that is partly read belongs to a `while read` loop.
            return "" if os.lseek(number, 0, os.SEEK_CUR) else _piped()
        if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
            return ""
        if os.name != "posix" or select.select([number], [], [], _SILENCE)[0]:
            return _piped()
    except (OSError, ValueError):  # It is closed, or a stand-in with no descriptor.
        return ""
    advice = "pass --stdin to wait for it, or add < /dev/null"
    warn(f"standard input was silent for {_SILENCE:g} s, so it is not sent: {advice}")
    return ""


def resume(
    id: Id,
    job: Job,
    answer: Decision | None = option("--answer", "Answer the questions that it is paused on."),
    session: Annotated[str | None, Option(hidden=True)] = None,
) -> int:
    """Go on with a session that was paused, interrupted or failed."""
    if session not in (None, id):
        stop(f"--session names {session}, but the session to resume is {id}")
    found = look_up(id, job.db)
    if not (view := found.value_or(None)):
        return _report(job, id, found, None)
    if view.profile.program:
        return _answer_workflow(job, view, answer)
    setup = _build(job, view, same_run=True)
    work = partial(_answered, setup.agent, answer, bool(job.temporal))
    opening = succeed(id) if job.temporal else _within_reach(id)
    return anyio.run(_carry_out, job, setup, id, opening, work)


def _answer_workflow(job: Job, view: View, decision: Decision | None) -> int:
    """Only its own program, or a worker, has a workflow's code. Answers can be stored from here."""
    agent, world = Agent(), defaults(db=options.database(job.db))
    world = world.add(temporal(job.temporal)) if job.temporal else world
    for question in agent.questions(view.info.id).run_sync(world).value_or([]):
        is_yes_or_no = question.schema == {"type": "boolean"} and not question.approvable
        ruling = decision and (Supply(decision != "no") if is_yes_or_no else decision)
        stored = ruling and agent.decide(question, ruling).run_sync(world)
        note(f"{'answered' if isinstance(stored, Success) else 'waiting'}: {line(str(question))}")
    whose = f"{view.info.id} is a run of the workflow {view.profile.name}"
    output.complain(RunError(f"{whose}: resume it from its code"))
    return output.PAUSED


@effect
async def _within_reach(session: str) -> str:
    """Going on without a program's own tools would turn its waiting calls into errors."""
    for info in await _store.sessions(session):
        view, ours = await _sessions.view(info.id), (*BUILTIN, FINDER.name)
        own = [n for n in view.briefing.by_name if n not in ours and not n.startswith("mcp__")]
        if own and view.answer is None:
            problem = f"session {session} uses {own[0]}, a tool from a program's own code"
            raise RunError(f"{problem}: resume it from that program")
    return session


async def _answered(agent: Agent, decision: Decision | None, fleet: bool, session: str) -> Answer:
    if decision:
        if not (questions := await agent.questions(session)):
            warn("no question is waiting, so --answer does nothing")
        elif fleet:  # An answer wakes the workers at once, so new options must be in force first.
            await catch(Paused)(locally(agent.resume(session), approval("pause")))
            still = await agent.questions(session)  # A new rule may have settled some.
            questions = [question for question in questions if question in still]
        for question in questions:
            await agent.decide(question, decision)
    return await agent.resume(session)


def _build(given: Job, view: View | None, *, same_run: bool) -> Setup:
    job = remembered(given, view, same_run=same_run) if view else given
    if len(job.given("record", "replay", "temporal")) > 1:
        stop("give only one of --record, --replay and --temporal")
    if job.temporal is not None:
        for flag in given.given("budget_usd", "budget_tokens", "fallback"):
            stop(f"with --temporal, give {flag} to `worker` instead")
        if job.given("budget_usd", "budget_tokens"):
            warn("with --temporal, only the workers' budget counts")
            job = evolve(job, budget_usd=None, budget_tokens=None)
        usual = load_config().alt(stop).unwrap().sandbox
        if job.sandbox_network or (usual if job.sandbox is None else job.sandbox):
            stop("with --temporal, give --sandbox to `worker`, and --no-sandbox here")
        if job.base_url:
            warn("with --temporal, only the workers' --base-url counts")
    try:
        if job.replay and not (job.model or os.environ.get(options.MODEL)):
            own = (x.request for x in read_tape(job.replay) if "/" not in x.at)  # No child's.
            models = (request.model for request in own if request)
            job = evolve(job, model=next(models, None), ambient=frozenset({"model"}))
        setup = build(job, needs_model=not (job.replay or job.temporal))
        layers = [approval(job.on_ask, job.display, setup.folder)]
        layers += [replay(job.replay)] if job.replay else []
        layers += [record(job.record)] if job.record else []
    except OSError as error:
        stop(f"cannot use {error.filename}: {error.strerror}")
    except ValueError as error:
        stop(error)
    if job.temporal is not None:
        if problem := name_problem(setup.agent.model, PROVIDERS):
            stop(problem)
        layers.append(temporal(job.temporal))
        from effectagent.backends.temporal.client import silence_sdk  # The extra is there.

        silence_sdk()
    return evolve(setup, interpreter=setup.interpreter.add(*layers, job.display.layer))


async def _carry_out(
    job: Job, setup: Setup, session: str | None, opening: Effect[str, RunError], work: _Work
) -> int:
    async with open_runtime(setup.interpreter) as runtime:
        outcome: _Outcome = await runtime.run(opening)
        view = None
        if isinstance(outcome, Success):
            session = id = outcome.unwrap()
            try:
                async with _printing(runtime, id) if job.events else beside(job.display.tick):
                    outcome = await output.interruptible(lambda: runtime.run(_whole(work, id)))
            except Diverged as diverged:
                problem, _, diff = str(diverged).partition(":\n")
                if diff:
                    note(diff)
                outcome = Failure(RunError(problem))
            view = (await runtime.run(_latest(id))).value_or(None)
    return _report(job, session, outcome, view)


@effect
async def _whole(work: _Work, session: str) -> Answer:
    """Fail if the answer was cut off, so that no script takes a part of it for all."""
    answer = await work(session)
    view = await _sessions.view(answer.session)
    id = next((item.id for item in reversed(view.history) if item.is_reply), "")
    last = await _store.get(answer.session, id)
    if last and isinstance(last.entry, Replied) and last.entry.reply.finish != "stop":
        problem = "the answer was cut off or refused: ask for the rest with --continue"
        raise domain.InvalidOutput(problem, text=answer.text)
    return answer


@effect
async def _latest(session: str) -> View:
    """Its usage includes that of the subagents that have yet to return theirs."""
    view = await _sessions.view(session)
    for child, work in delegations(view).items():
        with suppress(SessionNotFound):
            if await _store.get(child, f"u{work[0].key}"):
                view = evolve(view, usage=view.usage + (await _latest(child)).usage)
    return view


@asynccontextmanager
async def _printing(runtime: Runtime, session: str) -> AsyncIterator[None]:
    """Print the lasting events that the session gains meanwhile."""
    place, over = await runtime.run(following.at_end(session)), anyio.Event()

    async def read() -> None:
        try:
            follower, last, batch = output.value_of(place), False, list[domain.Event]()
            while batch or not last:
                with anyio.move_on_after(0 if batch else _POLL_SECONDS):
                    await over.wait()
                last = over.is_set()
                await print_events(batch := output.value_of(await runtime.run(follower.read())))
        except RunError as error:
            warn(f"the events stop here: {line(str(error), 500)}")
        except OSError:  # The run outlives its reader.
            await over.wait()
            raise

    async with beside(read, finish=True):
        yield
        over.set()


def _report(job: Job, session: str | None, outcome: _Outcome, view: View | None) -> int:
    """Print the outcome, and give its exit code."""
    error = outcome.failure() if isinstance(outcome, Failure) else None
    done, paused = isinstance(outcome, Success), isinstance(error, Paused)
    text = getattr(error or (outcome and outcome.unwrap()), "text", "")
    if job.as_json:
        summary = {
            "session": session,
            "status": "done" if done else "paused" if paused else "failed",
            "text": text,
            "error": None if done or paused else str(error or "interrupted"),
            "steps": view.steps if view else 0,
            "compactions": view.compactions if view else 0,
            "usage": asdict(view.usage if view else domain.Usage()),
            "warnings": list(dict.fromkeys(output.warned)),
            "denied": [_about(e.source, e.call, e.result.text) for e in job.display.denied],
        }
        if isinstance(error, Paused):
            summary["questions"] = [_about(q, q.call, str(q)) for q in error.questions]
        output.print_json(summary)
    elif not job.events:
        job.display.answer(text)
    again = f"effectagent resume {shlex.quote(session or '')}"
    again += f" {options.db_flag(job.db)}" if job.db else ""
    again += f" --temporal {shlex.quote(job.temporal)}" if job.temporal else ""
    if paused:
        note(f"paused, {output.visible(str(error))}. Go on with: {again} --answer once|always|no")
        return output.PAUSED
    if error:
        return output.complain(error, f" (session {session})" if view else "")
    if not done:
        job.display.say(f"interrupted. Go on with: {again}")
    elif view:
        job.display.say(f"session {session}: {totals(view)}")
    return 0 if done else output.INTERRUPTED


def _about(whose: domain.Source | domain.Question, call: domain.ToolCall, text: str) -> object:
    what = {"tool": call.name, "arguments": json.loads(call.arguments), "text": text}
    return {"session": whose.session, "agent": whose.agent, **what}
