"""Layers made from a user's function: one that hears events, and one that answers questions."""

from collections.abc import Callable
from typing import Any, Literal

from attrs import frozen

from effectagent.domain import Approve, Event, Question, Refuse, Supply
from effectagent.features.agent_code import invoke
from effectagent.features.shown_text import keeping_words
from effectagent.kernel import Do, Interpreter, Layer, around, effect, provide, service
from effectagent.services import Approval, Events, Sessions

_WORDS = ("once", "always", "no", "pause")


def on_event(listener: Callable[[Event], object]) -> Layer:
    """Call `listener` with each event. It may be async, and the run waits for it."""
    hear = effect(listener)

    @around(Events.emit)
    def listening(inner: Events, event: Event) -> Do[None]:
        yield from hear(event)
        yield from inner.emit(event)

    return Interpreter(listening, keeping_words())


def approvals(decide: Callable[[Question], Any]) -> Layer:
    """A layer that lets a function answer each question.

    Args:
        decide: Takes the `Question`, and may be async. It gives an `Approve`, a `Refuse` or a
            `Supply`. "once" or True also approves, "no" or False refuses, and "always" approves for
            the rest of the session. With "pause", the run stops until someone calls `Agent.decide`.
    """
    return provide(Approval).value(_Callback(decide))


@frozen
class _Callback:
    decide: Callable[[Question], Any]

    @effect
    def ask(self, question: Question) -> Do[Any, Any]:
        decision = yield from invoke(self.decide, question)
        if decision is None or isinstance(decision, bool):
            return "once" if decision else "no"
        if decision not in _WORDS and not isinstance(decision, Approve | Refuse | Supply):
            kinds = "'once', 'always', 'no', 'pause', Approve, Refuse or Supply"
            raise ValueError(f"an approval is {kinds}, not {decision!r}")
        return decision


class Nobody:
    """The default `Approval`. It refuses, but for a value or in a workflow, which can wait."""

    @effect
    def ask(self, question: Question) -> Do[Literal["no", "pause"], Any]:
        if question.schema is not None:
            return "pause"
        view = yield from service(Sessions).view(question.session)
        root = yield from service(Sessions).view(view.info.root)
        return "pause" if root.profile.program else "no"
