"""Layers for text that streams: keeping the words of a stopped reply, and holding text back."""

from effectagent.domain import (
    AssistantMessage,
    Event,
    ModelError,
    ModelRequest,
    ReasoningDelta,
    Reply,
    Retrying,
    StepStarted,
    TextDelta,
)
from effectagent.domain.log import Replied
from effectagent.kernel import (
    Do,
    Effect,
    Interpreter,
    Layer,
    around,
    attempt,
    ensuring,
    service,
    succeed,
)
from effectagent.services import Events, Model, Sessions

_MARK = "\n\n[cut off]"
_sessions = service(Sessions)


def keeping_words() -> Layer:
    """It goes with each layer that shows text. Of several, the first to store the words counts."""
    shown: dict[str, list[str]] = {}  # For each session whose model is writing.

    @around(Events.emit)
    def noting(inner: Events, event: Event) -> Effect[None]:
        if (parts := shown.get(event.source.session)) is not None:
            if isinstance(event, TextDelta):
                parts.append(event.text)
            elif isinstance(event, Retrying | StepStarted):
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
                reply = Reply(AssistantMessage(text + _MARK), finish="length")
                entry = {f"a{view.replies + 1}": Replied(reply, view.length, wrap_up=True)}
                yield from ensuring(succeed(None), attempt(_sessions.append(session, entry)))
            raise
        finally:
            del shown[session]

    return Interpreter(noting, keeping)


@around(Events.emit)
def dropping_deltas(inner: Events, event: Event) -> Effect[None]:
    """The live half of `hold_text`. Lasting events hold their text back as they are derived."""
    is_live = isinstance(event, TextDelta | ReasoningDelta) and not event.position
    return succeed(None) if is_live else inner.emit(event)
