"""What a user says to an agent: a prompt, which may come twice, a message, or an answer."""

import re
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any

from attrs import evolve
from returns.result import Failure, Result

from effectagent import Reader, domain
from effectagent.domain import Answer, Message, Profile, Question, RunError, UserMessage, View, log
from effectagent.features.function_tools.external import ExternalTool
from effectagent.features.history import starting_with
from effectagent.features.nesting import in_session
from effectagent.features.refusals import rejected
from effectagent.features.subagents import handing_over
from effectagent.kernel import Do, Effect, Entropy, Place, effect, locally, service
from effectagent.rules import Prompting, answer_of, configuring, edited, run_on, run_prompt
from effectagent.services import Catalog, Durable, Loop, Sessions, Store, main_only, owned

_QUESTION_ID = re.compile(r"(.+):([\w.]+):(\d+):\w+", re.DOTALL | re.ASCII).fullmatch
_sessions, _store = service(Sessions), service(Store)


@effect
def start(
    said: Effect[UserMessage, RunError],
    session: str | None,
    owner: str | None,
    key: str | None,
    aside: bool,
    subagent: str | None,
    earlier: Sequence[Message],
    profile: Profile,
) -> Do[Answer, RunError]:
    """Run a prompt. If it has a key or a place in a program, it is stored only once."""
    message = _not_empty((yield from said))
    call = None if subagent is None else (yield from handing_over(profile, subagent, message.text))
    keyed = key and f"key-{blake2b(repr((owner, profile.name, key)).encode()).hexdigest()[:24]}"

    def work(id: str, placed: str | None) -> Do[Answer, RunError]:
        view = yield from _root(id, placed is not None or session is None)
        prompt = keyed or placed
        if not (prompt and (stored := (yield from _store.get(id, prompt)))):
            prompt = prompt or (yield from _message_id(view))
            hidden = rejected(view, profile.model)
            opening = Prompting(profile, prompt, message, call, aside, rejected=hidden)
            return (yield from run_prompt(view, opening))
        if stored.entry != log.Prompted(message):
            what = f"the key {key!r}" if key else "this place in the program"
            raise RunError(f"{what} was used for another prompt", session=id)
        if aside and not any(prompt in turn.requests for turn in view.parked):
            view = evolve(view, parked=())  # It takes up no turn that waits.
        return (yield from _again(view, profile, prompt))

    run = in_session(session or keyed or session, owner, message.text, work, profile.name)
    return (yield from locally(run, starting_with(earlier, profile)) if earlier else run)


def kept(
    run: Effect[Answer, RunError],
    agent: str,
    prompt: str,
    files: Any,
    output: Any,
    at: Place | None,
) -> Effect[Answer[Any], RunError]:
    """In a workflow, a run's answer is stored at its place."""
    if at and isinstance(at.scope, Durable):
        asked = {"prompt": prompt} | ({"files": files} if files else {})
        return at.scope.keep(at, agent, asked, output, run)
    return run


def _again(view: View, profile: Profile, prompt: str) -> Do[Answer, RunError]:
    """Go on with a prompt that is stored, or give the answer that it had."""
    if prompt in view.requests:
        return (yield from run_on(view, profile))
    reader, found = Reader(view.info), False
    while prompt not in view.rewound and (moments := (yield from reader.read())):
        for moment in moments:
            found = found or moment.record.id == prompt
            if found and moment.after.answer is not None:
                return answer_of(moment.after)
    raise RunError("that prompt was taken back: use another key", session=view.info.id)


@effect
def resume(profile: Profile, session: str) -> Do[Answer, RunError]:
    return (yield from run_on((yield from _root(session)), profile))


@effect
def send(session: str, text: str) -> Do[bool, RunError]:
    """Store a message at once, and say whether an unfinished run will see it."""
    entry = log.Prompted(_not_empty(UserMessage(text)))
    id = yield from _message_id((yield from _root(session, below=True)))
    # The view from the append itself, so that a run which ends meanwhile is judged rightly.
    view = yield from _sessions.append(session, log.Sound({id: entry}))
    return bool(view.source.session) and view.failure is None and not view.reopened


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


def _not_empty(message: UserMessage) -> UserMessage:
    if not (message.text.strip() or message.images):
        raise RunError("the prompt is empty")
    return message


@effect
def shaped(
    answer: Answer, profile: Profile, parse: Callable[[str], Result[Any, str]], final: bool
) -> Do[Answer[Any], RunError]:
    """Give the answer its value. Only one that a run gave without this `output` can be invalid."""
    if isinstance(parsed := parse(answer.text), Failure) and not final:
        request = f"That is not valid: {parsed.failure()}. Answer with the corrected JSON alone."

        def correcting(view: View) -> dict[str, log.Entry]:  # Its request stays the active one.
            return configuring(view, profile) | {f"n{view.length}": log.Nudged(request)}

        answer = yield from service(Loop).run(answer.session, correcting)
        parsed = parse(answer.text)
    if isinstance(parsed, Failure):
        problem = f"the answer is invalid: {parsed.failure()}"
        raise domain.InvalidOutput(problem, answer.text, session=answer.session)
    return evolve(answer, value=parsed.unwrap())


@effect
def named(id: str, owner: str | None) -> Do[Question, domain.StoreError]:
    """The question that has this `Question.id`, whether or not it still waits."""
    if parts := _QUESTION_ID(id):
        view = yield from _sessions.view((yield from owned(parts[1], owner)).id)
        for each in (each for turn in (*view.parked, view.turn) for each in turn.calls):
            if each.question and each.question.id == id:
                return each.question
        record = yield from _store.get(view.info.id, f"q{parts[2]}#{parts[3]}")
        if record and isinstance(record.entry, log.Asked):
            question = evolve(record.entry.question, session=view.info.id)  # It differs in a fork.
            if question.id == id:
                return question
    raise domain.QuestionClosed(f"no question has the id {id!r:.80}")


@effect
def vetted(question: Question, decision: domain.Ruling) -> Do[None, domain.InvalidAnswer]:
    """Check now what the tool would find wrong later, while the person can still mend it."""
    tools, name = (yield from service(Catalog).tools()), question.call.name
    tool = tools.get(f"{question.agent}/{name}") or tools.get(name)
    problem = None
    if tool and tool.check and (call := edited(question.call, decision)):
        problem = tool.check(call.arguments)
    elif isinstance(tool, ExternalTool) and isinstance(decision, domain.Supply):
        problem = tool.problem(decision.value)
    if problem:
        raise domain.InvalidAnswer(problem, session=question.session)
