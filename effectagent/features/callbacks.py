"""Layers for the people in a run: hearing events, seeing text stream, and answering questions."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Literal

from effectagent import domain, kernel
from effectagent.domain import Event, ModelError, ModelRequest, Question, Reply, TextDelta
from effectagent.domain.log import Replied
from effectagent.features.agent_code import invoke
from effectagent.kernel import Do, Effect, Layer, around, attempt, effect, service, succeed
from effectagent.services import Approval, Events, Model, Sessions

_WORDS = ("once", "always", "no", "pause")
_RULINGS = (domain.Approve, domain.Refuse, domain.Supply)
_sessions = service(Sessions)


def on_event(listener: Callable[[Event], object]) -> Layer:
    """Call `listener` with each event. It may be async, and the run waits for it."""
    hear = effect(listener)

    @around(Events.emit)
    def listening(inner: Events, event: Event) -> Do[None]:
        yield from hear(event)
        yield from inner.emit(event)

    return kernel.Interpreter(listening, keeping_words())


def approvals(decide: Callable[[Question], Any]) -> Layer:
    """A layer that lets a function answer each question.

    Args:
        decide: Takes the `Question`, and may be async. It gives an `Approve`, a `Refuse` or a
            `Supply`. "once" or True also approves, "no" or False refuses, and "always" approves for
            the rest of the session. With "pause", the run stops until someone calls `Agent.decide`.
    """

    def ask(question: Question) -> Do[Any, Any]:
        decision = yield from invoke(decide, question)
        if decision is None or isinstance(decision, bool):
            return "once" if decision else "no"
        if decision not in _WORDS and not isinstance(decision, _RULINGS):
            kinds = "'once', 'always', 'no', 'pause', Approve, Refuse or Supply"
            raise ValueError(f"an approval is {kinds}, not {decision!r}")
        return decision

    return kernel.Interpreter().provide(Approval, SimpleNamespace(ask=ask))


class Patient:
    """A workflow provides it to all that it runs, whichever session that is in."""


PAUSING = kernel.provide(Approval).value(SimpleNamespace(ask=lambda question: "pause"))
"""Leaves every question in the log, for someone elsewhere to answer."""


class Nobody:
    """The default `Approval`. It refuses, but for a value or in a workflow, which can wait."""

    @effect
    def ask(self, question: Question) -> Do[Literal["no", "pause"], Any]:
        if question.schema is not None or (yield from kernel.provided(Patient)):
            return "pause"
        view = yield from _sessions.view(question.session)  # A worker may run the workflow.
        root = yield from _sessions.view(view.info.root)
        return "pause" if root.profile.program else "no"


def keeping_words() -> Layer:
    """It goes with each layer that shows text. Of several, the first to store the words counts."""
    shown: dict[str, list[str]] = {}  # For each session whose model is writing.

    @around(Events.emit)
    def noting(inner: Events, event: Event) -> Effect[None]:
        if (parts := shown.get(event.source.session)) is not None:
            if isinstance(event, TextDelta):
                parts.append(event.text)
            elif isinstance(event, domain.Retrying | domain.StepStarted):
                parts.clear()
        return inner.emit(event)

    @around(Model.complete)
    def keeping(inner: Model, request: ModelRequest) -> Do[Reply, ModelError]:
        session = request.source.session
        if request.purpose != "turn" or not session or session in shown:
            return (yield from inner.complete(request))
        view = (yield from attempt(_sessions.view(session))).value_or(None)
        parts = shown[session] = list[str]()
        try:
            return (yield from inner.complete(request))
        except (Exception, GeneratorExit):
            raise
        except BaseException:  # It was cancelled.
            if view and (text := "".join(parts)).strip():
                reply = Reply(domain.AssistantMessage(f"{text}\n\n[cut off]"), finish="length")
                entry = {f"a{view.replies + 1}": Replied(reply, view.length, wrap_up=True)}
                yield from kernel.ensuring(succeed(None), attempt(_sessions.append(session, entry)))
            raise
        finally:
            del shown[session]

    return kernel.Interpreter(noting, keeping)


@around(Events.emit)
def dropping_deltas(inner: Events, event: Event) -> Effect[None]:
    """The live half of `hold_text`. Lasting events hold their text back as they are derived."""
    is_live = isinstance(event, TextDelta | domain.ReasoningDelta) and not event.position
    return succeed(None) if is_live else inner.emit(event)
