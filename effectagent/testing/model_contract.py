"""What the loop relies on in a `Model`, as tests that any implementation can inherit."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import anyio
import pytest
from attrs import evolve
from returns.result import Result

from effectagent import run
from effectagent.domain import Event, Image, ModelRequest, Reply, Source, TextDelta, ToolSpec, Usage
from effectagent.domain.errors import ContextOverflow, ModelError
from effectagent.domain.messages import AssistantMessage, Message, ToolCall, ToolResult, UserMessage
from effectagent.kernel import Effect, Interpreter, Layer, gather, service
from effectagent.kernel.effects import T
from effectagent.services import Events, Model

_MODEL = service(Model)
_SOURCE = Source("child", "root", "helper", 1)
_TEXT = 'Plain, "quoted" \\ 汉字 🙂\u2028\r\n\ndata: [DONE]\n\n\tand more. '
_PICTURE = Image("image/png", "iVBORw0KGgo=")
_TOOL = ToolSpec("look", "Look.", {"type": "object", "properties": {"at": {"type": "string"}}})
_CALLS = (ToolCall("a", "look", '{"at": "汉"}'), ToolCall("b", "look", '{"at": "sky"}'))
_RESULTS = (ToolResult("a", "look", _TEXT), ToolResult("b", "look", "Too dark.", is_error=True))
_FINE = Reply(AssistantMessage("Fine."), Usage(10, 2))


def _gist(message: Message) -> tuple[object, ...]:
    """What every wire format keeps of a message."""
    if isinstance(message, AssistantMessage):
        return message.text, [(c.id, c.name, json.loads(c.arguments)) for c in message.calls]
    return type(message), getattr(message, "call_id", None), message.text


class ModelContract(ABC):
    """The tests that every `Model` must pass. Subclass it as `Test...`, and write `serve`.

    Attributes:
        model: Set it to the name of a model that your implementation takes.
        backend: The event loop to test on, "asyncio" or "trio".
    """

    model = "test/model"
    backend = "asyncio"

    @abstractmethod
    def serve(
        self, answer: Callable[[ModelRequest], Reply | ModelError]
    ) -> AbstractContextManager[Layer]:
        """Give a layer that provides your `Model`, over a backend that does as `answer` says.

        Call `answer` once for each request that the backend gets, with the request as the backend
        understood it. Send a `Reply` or a `ModelError` as the real backend would; one of kind
        "connection" stands for a reply that breaks off.
        """

    def _request(self, *messages: Message, **options: Any) -> ModelRequest:
        messages = messages or (UserMessage("Hello."),)
        return ModelRequest(self.model, "Be brief.", messages, (_TOOL,), source=_SOURCE, **options)

    def _run(self, program: Effect[T, ModelError], *script: Any) -> Result[T, ModelError]:
        """The last line of the script is repeated. A line may be a function of the request."""
        self._seen: list[ModelRequest] = []
        self._heard: list[Event] = []

        def answer(request: ModelRequest) -> Any:
            self._seen.append(request)
            line = script[min(len(self._seen), len(script)) - 1]
            return line(request) if callable(line) else line

        with self.serve(answer) as layer:
            events = Interpreter().provide(Events, SimpleNamespace(emit=self._heard.append))
            return anyio.run(run, program, events.add(layer), backend=self.backend)

    def _reply(self, reply: Reply) -> Reply:
        return self._run(_MODEL.complete(self._request()), reply).unwrap()

    def _received(self, request: ModelRequest) -> ModelRequest:
        assert self._run(_MODEL.complete(request), _FINE).unwrap() and len(self._seen) == 1
        return self._seen[0]

    def _failure(self, error: ModelError) -> ModelError:
        got = self._run(_MODEL.complete(self._request()), error, _FINE).failure()
        assert len(self._seen) == 1, "a Model makes one attempt: retrying is a layer"
        assert isinstance(got, ModelError) and len(got.message.splitlines()) == 1
        return got

    def test_text_comes_back_whole_and_any_deltas_add_up_to_it(self) -> None:
        reply = self._reply(Reply(AssistantMessage(_TEXT)))
        assert (reply.message.text, reply.message.calls, reply.finish) == (_TEXT, (), "stop")
        deltas = [event for event in self._heard if isinstance(event, TextDelta)]
        assert "".join(delta.text for delta in deltas) in ("", _TEXT)
        assert all(delta.source == _SOURCE for delta in deltas)

    def test_parallel_calls_keep_their_order(self) -> None:
        message = AssistantMessage("Looking.", _CALLS)
        assert _gist(self._reply(Reply(message)).message) == _gist(message)

    def test_calls_with_the_same_id_or_none_stay_apart(self) -> None:
        calls = tuple(evolve(call, id=same) for same in ("", "x:1") for call in _CALLS)
        got = self._reply(Reply(AssistantMessage("", calls))).message.calls
        assert [json.loads(c.arguments) for c in got] == [json.loads(c.arguments) for c in calls]

    def test_a_call_cut_by_the_output_limit_is_given_as_written(self) -> None:
        cut = AssistantMessage("", (ToolCall("a", "look", '{"at": "the sk'),))
        reply = self._reply(Reply(cut, finish="length"))
        assert (reply.message.calls, reply.finish) == (cut.calls, "length")

    @pytest.mark.parametrize("finish", ["length", "refusal"])
    def test_the_finish_is_reported(self, finish: Any) -> None:
        assert self._reply(evolve(_FINE, finish=finish)).finish == finish

    def test_an_empty_reply_is_no_error(self) -> None:
        assert _gist(self._reply(Reply(AssistantMessage())).message) == ("", [])

    def test_token_counts_do_not_overlap(self) -> None:
        usage = Usage(input=11, output=7, cache_read=500, cache_write=30)
        assert evolve(self._reply(evolve(_FINE, usage=usage)).usage, cost=None) == usage

    def test_the_backend_gets_the_prompt_tools_and_history(self) -> None:
        history = (UserMessage("Summary."), UserMessage(_TEXT), AssistantMessage("So.", _CALLS))
        request = self._request(*history, *_RESULTS, UserMessage("Also."), UserMessage("And."))
        seen = self._received(request)
        assert (seen.system, seen.tools, seen.allow_calls) == (request.system, (_TOOL,), True)
        assert list(map(_gist, seen.messages)) == list(map(_gist, request.messages))

    def test_images_in_prompts_and_results_arrive(self) -> None:
        other = Image("image/jpeg", "/9j/4AAQ")
        results = evolve(_RESULTS[0], images=(other,)), _RESULTS[1]
        sent = UserMessage("", (_PICTURE,)), AssistantMessage("", _CALLS), *results
        seen = self._received(self._request(*sent)).messages
        assert [image for m in seen for image in getattr(m, "images", ())] == [_PICTURE, other]

    def test_tools_are_still_sent_when_calls_are_not_allowed(self) -> None:
        seen = self._received(self._request(allow_calls=False))
        assert (seen.tools, seen.allow_calls) == ((_TOOL,), False)

    def test_a_request_may_have_no_tools_and_no_system_prompt(self) -> None:
        seen = self._received(evolve(self._request(allow_calls=False), system="", tools=()))
        assert (seen.system, seen.tools) == ("", ())

    @pytest.mark.parametrize("edit", ["none", "ids", "calls", "history", "system"])
    def test_a_reply_can_be_sent_back_after_what_the_loop_does_to_it(self, edit: str) -> None:
        def send_back(reply: Reply) -> Effect[Reply, ModelError]:
            calls = [evolve(c, id=c.id * 2) if edit == "ids" else c for c in reply.message.calls]
            said = evolve(reply.message, calls=() if edit == "calls" else tuple(calls))
            rest: Sequence[Message] = [ToolResult(c.id, c.name, "Seen.") for c in said.calls]
            first = UserMessage("A summary." if edit == "history" else "Hello.")
            request = self._request(first, said, *(rest or [UserMessage("Again.")]))
            system = "Be thorough." if edit == "system" else request.system
            return _MODEL.complete(evolve(request, system=system))

        talk = _MODEL.complete(self._request()).bind(send_back)
        last = self._run(talk, Reply(AssistantMessage("Looking.", _CALLS)), _FINE).unwrap()
        assert last.message.text == "Fine."

    @pytest.mark.parametrize("kind", ["invalid", "auth", "quota", "rate_limit", "server"])
    def test_errors_keep_their_kind(self, kind: Any) -> None:
        error = self._failure(ModelError("It went wrong.", kind))
        assert (error.kind, isinstance(error, ContextOverflow)) == (kind, False)
        assert "It went wrong." in error.message

    def test_a_rate_limit_says_how_long_to_wait_and_is_never_an_overflow(self) -> None:
        error = self._failure(ModelError("Reduce the length of the messages.", "rate_limit", 7))
        assert (type(error), error.kind, error.retry_after) == (ModelError, "rate_limit", 7)

    def test_an_overflow_gives_the_real_limit(self) -> None:
        error = self._failure(ContextOverflow("Too long.", limit=4096))
        assert isinstance(error, ContextOverflow)
        assert (error.limit, error.transient) == (4096, False)

    def test_a_reply_that_breaks_off_is_a_transient_error(self) -> None:
        assert self._failure(ModelError("It broke off.", "connection")).transient

    def test_concurrent_requests_each_get_their_own_reply(self) -> None:
        texts = [f"This is request number {number}." for number in range(8)]
        program = gather(_MODEL.complete(self._request(UserMessage(text))) for text in texts)
        replies = self._run(program, lambda seen: Reply(AssistantMessage(seen.messages[0].text)))
        assert [reply.message.text for reply in replies.unwrap()] == texts

    def test_info_gives_a_window_and_asks_for_no_reply(self) -> None:
        assert self._run(_MODEL.info(self.model), _FINE).unwrap().window > 0 and not self._seen
