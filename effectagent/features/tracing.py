"""OpenTelemetry spans, by the GenAI semantic conventions.

A span's parent travels with the handlers, as `locally` scopes them, because only that follows an
effect under every runtime. OpenTelemetry's own current span is set only while the effect is
actually running, so that other instrumentation nests, and interleaved work never sees it.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, TypeVar
from urllib.parse import urlsplit

from attrs import frozen

from effectagent.domain import (
    AgentSpec,
    Answer,
    AssistantMessage,
    Compacted,
    Event,
    Message,
    ModelError,
    ModelRequest,
    Paused,
    Profile,
    Pruned,
    Reply,
    Retrying,
    RunError,
    StoreError,
    ToolCall,
    ToolError,
    ToolResult,
    Usage,
    UserMessage,
    View,
)
from effectagent.domain.log import Configured
from effectagent.extras import require
from effectagent.kernel import (
    Do,
    Effect,
    Interpreter,
    Layer,
    around,
    catch,
    effect,
    locally,
    provide,
    resuming,
    service,
    succeed,
)
from effectagent.services import (
    Compaction,
    Events,
    Loop,
    Model,
    Opening,
    Remote,
    Sessions,
    Steps,
    ToolContext,
    ToolOutput,
    Tools,
)

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span, Tracer, TracerProvider

Attributes: TypeAlias = Mapping[str, Any]
T = TypeVar("T")
E = TypeVar("E", bound=Exception)
_PROVIDERS = {  # Where the conventions' name is not ours.
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "kimi": "moonshot_ai",
    "mistral": "mistral_ai",
    "vertex": "gcp.vertex_ai",
    "xai": "x_ai",
}
_FINISHES = {"refusal": "content_filter", "malformed": "error"}


def tracing(*, tracer_provider: TracerProvider | None = None, content: bool = False) -> Layer:
    """Trace agents, model calls, tools, prunes and compactions.

    Args:
        tracer_provider: By default, the global one.
        content: Also record prompts, replies, tool arguments and results, and error messages.
    """
    require("otel")
    from opentelemetry import trace

    class Parent(_Parent, Protocol):
        """A service of this layer alone, since two layers may trace to two places."""

    tracer = trace.get_tracer("effectagent", tracer_provider=tracer_provider)
    spans = _Spans(tracer, content, Parent)

    @around(Loop.run)
    def run(inner: Loop, session: str, opening: Opening | None = None) -> Do[Answer, RunError]:
        operation = yield from _agent(session, opening)
        return (yield from spans.span(operation, inner.run(session, opening)))

    @around(Remote.call)
    def remote(
        inner: Remote, agent: AgentSpec, prompt: str, conversation: str
    ) -> Effect[str, ToolError]:
        return spans.span(
            _remote(agent, prompt, conversation), inner.call(agent, prompt, conversation)
        )

    @around(Model.complete)
    def complete(inner: Model, request: ModelRequest) -> Effect[Reply, ModelError]:
        return spans.span(_chat(request), inner.complete(request))

    @around(Tools.run)
    def tool(
        inner: Tools, call: ToolCall, context: ToolContext
    ) -> Effect[ToolOutput, ToolError | RunError]:
        return spans.span(_tool(call, context), inner.run(call, context))

    @around(Steps.run)
    def step(inner: Steps, call: ToolCall, context: ToolContext, work: Any) -> Effect[str, Any]:
        output = inner.run(call, context, work).map(ToolOutput)
        return spans.span(_tool(call, context), output).map(lambda given: given.text)

    @around(Compaction.prune)
    def prune(inner: Compaction, session: str) -> Effect[Pruned, StoreError]:
        return spans.span(_edit("prune", session), inner.prune(session))

    @around(Compaction.process)
    def compact(inner: Compaction, session: str) -> Effect[Literal["continue", "stop"], RunError]:
        return spans.span(_edit("compact", session), inner.process(session))

    @around(Events.emit)
    def emit(inner: Events, event: Event) -> Do[None]:
        yield from spans.note(event)
        yield from inner.emit(event)

    return Interpreter(spans.under(None), run, remote, complete, tool, step, prune, compact, emit)


@frozen
class _Operation:
    name: str
    attributes: Attributes
    outcome: Callable[[Any], Attributes] = lambda _: {}
    # Content is made only if it is wanted, since a long history is slow to encode.
    asked: Callable[[], Attributes] = dict
    answered: Callable[[Any], Attributes] = lambda _: {}
    remote: bool = False


class _Parent(Protocol):
    def span(self) -> Effect[Span | None]: ...


@frozen
class _Under:
    _span: Span | None

    def span(self) -> Effect[Span | None]:
        return succeed(self._span)


@frozen(eq=False)
class _Spans:
    tracer: Tracer
    content: bool
    parent: Callable[..., _Parent]

    def under(self, span: Span | None) -> Layer:
        return provide(self.parent).value(_Under(span))

    def span(self, operation: _Operation, work: Effect[T, E]) -> Effect[T, E]:
        return self._span(operation, work)

    @effect
    def _span(self, operation: _Operation, work: Effect[Any, Any]) -> Do[Any, Any]:
        from opentelemetry import trace

        parent = yield from service(self.parent).span()
        span = self.tracer.start_span(
            operation.name,
            trace.set_span_in_context(parent) if parent else None,
            trace.SpanKind.CLIENT if operation.remote else trace.SpanKind.INTERNAL,
            _known(operation.attributes),
        )
        content = self.content and span.is_recording()
        try:
            if content:
                span.set_attributes(operation.asked())
            work = locally(work, self.under(span))
            value = yield from _within(trace.set_span_in_context(span), work)
            outcome = _known(operation.outcome(value))
            span.set_attributes({**outcome, **(operation.answered(value) if content else {})})
            if "error.type" in outcome:
                span.set_status(trace.StatusCode.ERROR)
            return value
        except BaseException as error:
            if isinstance(error, Paused):
                span.set_attribute("effectagent.paused", True)
            elif isinstance(error, Exception):
                span.set_attribute("error.type", _error_type(error))
                span.set_status(trace.StatusCode.ERROR, str(error) if content else None)
            else:
                span.set_attribute("effectagent.cancelled", True)
            raise
        finally:
            span.end()

    def note(self, event: Event) -> Do[None]:
        span = yield from service(self.parent).span()
        if span and isinstance(event, Retrying):
            span.add_event("retry", {"error.type": _error_type(event.error), "n": event.attempt})
        elif span and isinstance(event, Pruned | Compacted):
            facts = ("reason", "before", "after")
            span.set_attributes({f"effectagent.context.{k}": getattr(event, k) for k in facts})


def _within(context: Context, work: Effect[T, E]) -> Effect[T, E]:
    """Do the work with `context` current whenever it runs, and never while it waits."""
    from opentelemetry.context import attach, detach, get_current

    def through(resume: Callable[[Any], Any], value: Any) -> Any:
        nonlocal context
        token = attach(context)
        try:
            return resume(value)
        finally:
            context = get_current()  # A tool may be inside a span of its own.
            detach(token)

    return resuming(work, through)


def _agent(session: str, opening: Opening | None) -> Do[_Operation]:
    view = yield from catch(StoreError)(service(Sessions).view(session))
    profile = Profile(name="")
    if isinstance(view, View):  # Otherwise the run is about to report the error.
        entries = opening(view).values() if opening else ()
        profile = next((e.profile for e in entries if isinstance(e, Configured)), view.profile)
    return _Operation(
        f"invoke_agent {profile.name}".strip(),
        {**_common("invoke_agent", profile.name, session), **_model(profile.model)},
        lambda answer: _usage(answer.usage),
        answered=lambda answer: _output(AssistantMessage(answer.text), "stop"),
    )


def _remote(agent: AgentSpec, prompt: str, conversation: str) -> _Operation:
    return _Operation(
        f"invoke_agent {agent.name}",
        {**_common("invoke_agent", agent.name, conversation), "gen_ai.provider.name": "a2a"},
        asked=lambda: {"gen_ai.input.messages": _json([_message(UserMessage(prompt))])},
        answered=lambda text: _output(AssistantMessage(text), "stop"),
        remote=True,
    )


def _chat(request: ModelRequest) -> _Operation:
    def finish(reply: Reply) -> str:
        calling = reply.finish == "stop" and reply.message.calls
        return "tool_call" if calling else _FINISHES.get(reply.finish, reply.finish)

    def outcome(reply: Reply) -> Attributes:
        server = urlsplit(f"//{reply.server}")
        return {
            **_usage(reply.usage),
            "gen_ai.response.id": reply.id,
            "gen_ai.response.model": reply.model,
            "server.address": server.hostname,
            "server.port": server.port,
            "gen_ai.response.finish_reasons": [finish(reply)],
            "error.type": "malformed" if reply.finish == "malformed" else None,
        }

    model = _model(request.model)
    return _Operation(
        f"chat {model['gen_ai.request.model']}".strip(),
        {
            **_common("chat", request.source.agent, request.source.session),
            **model,
            "gen_ai.request.temperature": request.temperature,
            "gen_ai.request.top_p": request.top_p,
            "effectagent.purpose": request.purpose,
        },
        outcome,
        lambda: {
            "gen_ai.system_instructions": _json([{"type": "text", "content": request.system}]),
            "gen_ai.input.messages": _json([_message(each) for each in request.messages]),
        },
        lambda reply: _output(reply.message, finish(reply)),
        remote=True,
    )


def _tool(call: ToolCall, context: ToolContext) -> _Operation:
    source = context.view.source
    return _Operation(
        f"execute_tool {call.name}",
        {
            **_common("execute_tool", source.agent, source.session),
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.call.id": call.id,
            "gen_ai.tool.type": "function",
        },
        lambda output: {"error.type": "ToolError"} if output.is_error else {},
        lambda: {"gen_ai.tool.call.arguments": call.arguments},
        lambda output: {"gen_ai.tool.call.result": output.text},
    )


def _edit(name: str, session: str) -> _Operation:
    return _Operation(name, {"gen_ai.conversation.id": session})


def _known(attributes: Attributes) -> Attributes:
    return {key: value for key, value in attributes.items() if value not in (None, "")}


def _error_type(error: Exception) -> str:
    return error.kind if type(error) is ModelError else type(error).__name__


def _common(operation: str, agent: str, session: str) -> Attributes:
    return {
        "gen_ai.operation.name": operation,
        "gen_ai.agent.name": agent,
        "gen_ai.conversation.id": session,
    }


def _model(name: str) -> Attributes:
    provider, _, model = name.partition("/") if "/" in name else ("", "", name)
    provider = provider.strip().lower()
    return {
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": model,
    }


def _usage(usage: Usage) -> Attributes:
    if not usage.total:  # It was not reported.
        return {}
    return {
        "gen_ai.usage.input_tokens": usage.total - usage.output,  # With the cached ones.
        "gen_ai.usage.output_tokens": usage.output,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write,
        "effectagent.cost": usage.cost,
    }


def _output(message: AssistantMessage, finish: str) -> Attributes:
    return {"gen_ai.output.messages": _json([{**_message(message), "finish_reason": finish}])}


def _message(message: Message) -> dict[str, Any]:
    if isinstance(message, ToolResult):
        part = {"type": "tool_call_response", "id": message.call_id, "response": message.text}
        return {"role": "tool", "parts": [part]}
    parts = [{"type": "text", "content": message.text}] if message.text else []
    if isinstance(message, UserMessage):
        return {"role": "user", "parts": parts}
    parts += [
        {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}
        for call in message.calls
    ]
    return {"role": "assistant", "parts": parts}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
