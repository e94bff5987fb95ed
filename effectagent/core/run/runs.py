"""What a user does to a session: prompt it, resume it, write to it while it runs, compact it."""

from collections.abc import Callable
from hashlib import blake2b
from typing import Any

from attrs import evolve
from returns.result import Failure, Result

from effectagent.core.run import overflow
from effectagent.core.run import questions as approvals
from effectagent.core.run.loop import brief
from effectagent.core.run.openings import (
    Correcting,
    Prompting,
    Resuming,
    approved_calls,
    configuring,
)
from effectagent.core.run.progress import answer_of
from effectagent.core.session import owners
from effectagent.core.session.reader import Reader
from effectagent.core.session.unfinished import can_take_up, delegations, is_idle, parked_requests
from effectagent.domain import (
    Answer,
    InvalidOutput,
    Paused,
    Profile,
    Refuse,
    RunError,
    SessionNotFound,
    Source,
    StoreError,
    ToolCall,
    UserMessage,
    View,
)
from effectagent.domain.agents import Check
from effectagent.domain.log import Prompted, Sound, Unmarked
from effectagent.kernel import (
    Do,
    Effect,
    Entropy,
    Place,
    catch,
    effect,
    fail,
    mistake,
    placed,
    service,
    succeed,
)
from effectagent.services import (
    Compaction,
    Loop,
    Opening,
    Sessions,
    Store,
    ToolContext,
    holding,
)
from effectagent.services.helpers import main_only

MAX_NESTING = 16  # Of agents that tools and steps run.
_HOOKS = 2  # The same, of those that hooks run.
_ENDLESS = (
    "the agent {} is run inside itself again and again. A hook also wraps the agents that it runs: "
    "let their calls through, as with `if request.source.depth: return inner.complete(request)`"
)
_sessions, _loop, _compaction = service(Sessions), service(Loop), service(Compaction)


def _root(session: str, below: bool = False) -> Do[View, RunError]:
    """The session of an agent that is no subagent, unless it is asked from `below` its parent."""
    view = yield from _sessions.view(session)
    if not below:
        yield from main_only(view.info)
    if view.profile.program:
        raise RunError(f"{session} is a run of the workflow {view.profile.name}: use that")
    return view


def _message_id(view: View) -> Do[str]:
    return f"u{view.length}-{(yield from service(Entropy).token())[:6]}"


def _refuse_empty(message: UserMessage) -> None:
    if not (message.text.strip() or message.images):
        raise RunError("the prompt is empty")


@effect
def start(
    profile: Profile,
    message: UserMessage,
    session: str | None,
    call: ToolCall | None,
    aside: bool = False,
    owner: str | None = None,
    key: str | None = None,
) -> Effect[Answer, RunError]:
    _refuse_empty(message)
    keyed = key and f"key-{blake2b(repr((owner, profile.name, key)).encode()).hexdigest()[:24]}"

    def work(id: str, placed: str | None) -> Do[Answer, RunError]:
        view = yield from _root(id, placed is not None or session is None)
        prompt = keyed or placed
        if not (prompt and (stored := (yield from service(Store).get(id, prompt)))):
            prompt = prompt or (yield from _message_id(view))
            return (yield from _prompt(view, profile, prompt, message, call, aside))
        if stored.entry != Prompted(message):
            what = f"the key {key!r}" if key else "this place in the program"
            raise RunError(f"{what} was used for another prompt", session=id)
        if aside and prompt not in parked_requests(view):  # It takes up no turn that waits.
            view = view.but({"parked": ()})
        return (yield from _again(view, profile, prompt))

    return owners.in_session(session or keyed or session, owner, message.text, work)


def under_caller(profile: Profile) -> Effect[Profile, RunError]:
    """An agent that a tool, a step or a hook runs is held to the rules of the run around it."""

    def at(place: Place | None) -> Effect[Profile, RunError]:
        scope = place and place.scope
        if isinstance(scope, Source):
            return _sessions.view(scope.session).map(below)
        return succeed(below(scope.view) if isinstance(scope, ToolContext) else profile)

    def below(view: View) -> Profile:
        above = view.profile
        if (depth := above.depth + 1) > MAX_NESTING or view.info.id.count("/t0.") >= _HOOKS:
            raise mistake(RecursionError(_ENDLESS.format(profile.name)))
        model, rules = profile.model or above.model, (*profile.rules, *filter(None, above.rules))
        return evolve(
            profile, model=model, rules=rules, depth=depth, max_depth=profile.max_depth + depth
        )

    return placed(at)


def _again(view: View, profile: Profile, prompt: str) -> Do[Answer, RunError]:
    """Go on with a prompt that is stored, or give the answer that it had."""
    if prompt in view.requests:
        return (yield from _resume(profile, view))
    reader, found = Reader(view.info), False
    while prompt not in view.rewound and (moments := (yield from reader.read())):
        for moment in moments:
            found = found or moment.record.id == prompt
            if found and moment.after.answer is not None:
                return answer_of(moment.after)
    raise RunError("that prompt was taken back: use another key", session=view.info.id)


def _prompt(
    view: View, profile: Profile, id: str, message: UserMessage, call: ToolCall | None, aside: bool
) -> Do[Answer, RunError]:
    session = view.info.id
    approved = frozenset(() if aside else (yield from _approved(view)))
    if approved and (view.parked or delegations(view)):  # The opening reaches only the open turn.
        yield from holding(_sessions, session, _refuse_the_rest(session))
    if approved and call:  # That call is a turn of its own, so it cannot wait behind them.
        yield from _resume(profile, (yield from _sessions.view(session)))
    opening = Prompting(profile, id, message, call, aside, approved)
    if approved and view.parked:
        return (yield from _through_parked(profile, session, opening))
    return (yield from _loop.run(session, opening))


@effect
def _refuse_the_rest(session: str) -> Do[None, StoreError]:
    for question in (yield from approvals.questions(session)):
        yield from approvals.answer(question, Refuse("the user sent a new message first"))


def _approved(view: View) -> Do[set[str], StoreError]:
    """The keys of the calls that are approved, or whose subagent has one that is."""
    keys = approved_calls(view)
    for id, work in delegations(view).items():
        child = yield from catch(SessionNotFound)(_sessions.view(id))
        if isinstance(child, View) and child.info.parent == view.info.id:
            keys |= {each.key for each in work} if (yield from _approved(child)) else set()
    return keys


@effect
def resume(profile: Profile, session: str) -> Do[Answer, RunError]:
    return (yield from _resume(profile, (yield from _root(session))))


def _resume(profile: Profile, view: View) -> Do[Answer, RunError]:
    session = view.info.id
    if problem := _unchecked(view, profile):
        raise RunError(problem, session=session)
    if not view.parked:
        return (yield from _loop.run(session, Resuming(profile)))
    # Taking up a turn that still waits lets `Approval` and new rules have their say.
    first = view.parked[0].calls[0].key if is_idle(view) else None
    opening = Resuming(profile, (yield from _ready(view)) or first)
    return (yield from _through_parked(profile, session, opening))


def _through_parked(profile: Profile, session: str, opening: Opening) -> Do[Answer, RunError]:
    """Run, and then take up each turn that was set aside and has all its answers."""
    while True:
        outcome = yield from catch(Paused)(_loop.run(session, opening))
        if not (take := (yield from _ready((yield from _sessions.view(session))))):
            return (yield from fail(outcome)) if isinstance(outcome, Paused) else outcome
        opening = Resuming(profile, take)


def _ready(view: View) -> Do[str | None, StoreError]:
    """A call of a turn that was set aside and has all its answers, unless the open one can move."""
    if not can_take_up(view):
        return None
    if view.calls and not (yield from approvals.questions_of(view, view.calls)):
        return None
    for turn in view.parked:
        if not (yield from approvals.questions_of(view, turn.calls)):
            return turn.calls[0].key
    return None


def _unchecked(view: View, profile: Profile) -> str | None:
    """Why going on under `profile` would skip a check that an unfinished run was started with."""
    checks = [turn.check for turn in view.parked]
    checks += [view.profile.check] if view.answer is None and not view.reopened else []
    given = profile.check or Check()
    for check in filter(None, checks):
        if check.schema is not None and given.schema is None:
            return "this run was asked for structured output: pass the same output= to resume"
        if check.validated and not given.validated:
            return "this run's answer must be validated: resume it with an agent that has validate="
    return None


@effect
def send(session: str, text: str) -> Do[bool, RunError]:
    """Store a message at once, and say whether an unfinished run will see it."""
    message = UserMessage(text)
    _refuse_empty(message)
    id = yield from _message_id((yield from _root(session, below=True)))
    # The view from the append itself, so that a run which ends meanwhile is judged rightly.
    view = yield from _sessions.append(session, Sound({id: Prompted(message)}))
    return bool(view.source.session) and view.failure is None and not view.reopened


def compact(session: str, focus: str, profile: Profile) -> Effect[View, RunError]:
    return holding(_sessions, session, _compact(session, focus, profile))


@effect
def _compact(session: str, focus: str, profile: Profile) -> Do[View, RunError]:
    view = yield from _sessions.view(session)
    # New settings with no new run, so an unfinished one keeps its check and its external tools.
    profile = evolve(profile, check=view.profile.check, external=view.profile.external)
    if not view.info.is_subagents and (entries := configuring(view, profile)):
        view = yield from _sessions.append(session, entries)
    yield from brief(view)
    yield from _compaction.create(session, auto=False, focus=focus)
    try:
        yield from overflow.process((yield from _sessions.view(session)))
    except RunError:  # Or the next run would have to try it again first.
        view = yield from _sessions.view(session)
        yield from _sessions.append(session, {f"unmark{view.length}": Unmarked()})
        raise
    return (yield from _sessions.view(session))


@effect
def shaped(
    answer: Answer, profile: Profile, parse: Callable[[str], Result[Any, str]], final: bool
) -> Do[Answer[Any], RunError]:
    """Give the answer its value. Only one that a run gave without this `output` can be invalid."""
    if isinstance(parsed := parse(answer.text), Failure) and not final:
        request = f"That is not valid: {parsed.failure()}. Answer with the corrected JSON alone."
        answer = yield from _loop.run(answer.session, Correcting(profile, request))
        parsed = parse(answer.text)
    if isinstance(parsed, Failure):
        problem = f"the answer is invalid: {parsed.failure()}"
        raise InvalidOutput(problem, answer.text, session=answer.session)
    return evolve(answer, value=parsed.unwrap())
