"""OpenTelemetry spans, by the GenAI semantic conventions.

A span's parent travels with the handlers, as `locally` scopes them, because only that follows an
effect under every runtime. OpenTelemetry's own current span is set only while the effect is
actually running, so that other instrumentation nests, and interleaved work never sees it.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias
from urllib.parse import urlsplit

from effectagent import domain, kernel, services
from effectagent.domain import AssistantMessage, Message, ModelRequest, Reply, ToolCall, ToolResult
from effectagent.domain.log import Configured
from effectagent.extras import require
from effectagent.kernel import Do, Effect, Layer, around, locally, provide, service
from effectagent.services import Compaction, Events, Loop, Model, Remote, Steps, ToolContext, Tools

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span, TracerProvider

# A function stands for content. It is called only if that is wanted, since a history is long.
Attributes: TypeAlias = Mapping[str, Any]
# A span's name, its attributes, and those that follow from its result.
_Operation: TypeAlias = tuple[str, Attributes, Callable[[Any], Attributes]]
_Traced: TypeAlias = Do[Any, Any]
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

    tracer = trace.get_tracer("effectagent", tracer_provider=tracer_provider)

    class Parent(Protocol):
        """A span is provided as this, for this layer alone, since two may trace to two places."""

    def traced(operation: _Operation, work: Effect[Any, Any], client: bool = False) -> _Traced:
        name, attributes, outcome = operation
        parent: Span | None = yield kernel.provided(Parent)
        context = trace.set_span_in_context(parent) if parent else None
        kind = trace.SpanKind.CLIENT if client else trace.SpanKind.INTERNAL
        span = tracer.start_span(name.strip(), context, kind, _known(attributes, content=False))
        try:
            if wanted := content and span.is_recording():
                span.set_attributes(_known(attributes, content=True))
            under = locally(work, provide(Parent).value(span))
            value = yield from _within(trace.set_span_in_context(span), under)
            span.set_attributes(learnt := _known(outcome(value), wanted))
            if "error.type" in learnt:
                span.set_status(trace.StatusCode.ERROR)
            return value
        except BaseException as error:
            if isinstance(error, domain.Paused):
                span.set_attribute("effectagent.paused", True)
            elif isinstance(error, Exception):
                span.set_attribute("error.type", _error_type(error))
                span.set_status(trace.StatusCode.ERROR, str(error) if content else None)
            else:
                span.set_attribute("effectagent.cancelled", True)
            raise
        finally:
            span.end()

    @around(Loop.run)
    def run(inner: Loop, session: str, opening: services.Opening | None = None) -> _Traced:
        return (yield from traced((yield from _run(session, opening)), inner.run(session, opening)))

    @around(Remote.call)
    def remote(inner: Remote, agent: domain.AgentSpec, prompt: str, conversation: str) -> _Traced:
        attributes = _common("invoke_agent", agent.name, conversation)
        attributes |= {"gen_ai.provider.name": "a2a", **_input(domain.UserMessage(prompt))}
        operation = f"invoke_agent {agent.name}", attributes, _answer
        return traced(operation, inner.call(agent, prompt, conversation), client=True)

    @around(Model.complete)
    def complete(inner: Model, request: ModelRequest) -> _Traced:
        return traced(_chat(request), inner.complete(request), client=True)

    @around(Tools.run)
    def tool(inner: Tools, call: ToolCall, context: ToolContext) -> _Traced:
        return traced(_tool(call, context), inner.run(call, context))

    @around(Steps.run)
    def step(inner: Steps, call: ToolCall, context: ToolContext, work: Any) -> _Traced:
        output = inner.run(call, context, work).map(services.ToolOutput)
        return (yield from traced(_tool(call, context), output)).text

    @around(Compaction.prune)
    def prune(inner: Compaction, session: str) -> _Traced:
        return traced(("prune", _common("", "", session), lambda _: {}), inner.prune(session))

    @around(Compaction.process)
    def compact(inner: Compaction, session: str) -> _Traced:
        return traced(("compact", _common("", "", session), lambda _: {}), inner.process(session))

    @around(Events.emit)
    def emit(inner: Events, event: domain.Event) -> Do[None]:
        span: Span | None = yield kernel.provided(Parent)
        if span and isinstance(event, domain.Retrying):
            span.add_event("retry", {"error.type": _error_type(event.error), "n": event.attempt})
        elif span and isinstance(event, domain.Pruned | domain.Compacted):
            facts = ("reason", "before", "after")
            span.set_attributes({f"effectagent.context.{k}": getattr(event, k) for k in facts})
        yield from inner.emit(event)

    return kernel.Interpreter(run, remote, complete, tool, step, prune, compact, emit)


def _within(context: Context, work: Effect[Any, Any]) -> Effect[Any, Any]:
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

    return kernel.resuming(work, through)


def _known(attributes: Attributes, content: bool) -> Attributes:
    wanted = {key: value for key, value in attributes.items() if content or not callable(value)}
    made = {key: value() if callable(value) else value for key, value in wanted.items()}
    return {key: value for key, value in made.items() if value not in (None, "")}


def _error_type(error: Exception) -> str:
    return error.kind if type(error) is domain.ModelError else type(error).__name__


def _run(session: str, opening: services.Opening | None) -> Do[_Operation]:
    view = yield from kernel.catch(domain.StoreError)(service(services.Sessions).view(session))
    profile = domain.Profile(name="")
    if isinstance(view, domain.View):  # Otherwise the run is about to report the error.
        new = opening(view).values() if opening else ()
        profile = next((e.profile for e in new if isinstance(e, Configured)), view.profile)
    attributes = _common("invoke_agent", profile.name, session, profile.model)
    return f"invoke_agent {profile.name}", attributes, lambda a: _usage(a.usage) | _answer(a.text)


def _chat(request: ModelRequest) -> _Operation:
    attributes = {
        **_common("chat", request.source.agent, request.source.session, request.model),
        **_input(*request.messages),
        "gen_ai.system_instructions": lambda: _json({"type": "text", "content": request.system}),
        "gen_ai.request.temperature": request.temperature,
        "gen_ai.request.top_p": request.top_p,
        "effectagent.purpose": request.purpose,
    }
    return f"chat {attributes['gen_ai.request.model']}", attributes, _reply


def _reply(reply: Reply) -> Attributes:
    calling, server = reply.finish == "stop" and reply.message.calls, urlsplit(f"//{reply.server}")
    finish = "tool_call" if calling else _FINISHES.get(reply.finish, reply.finish)
    return {
        **_usage(reply.usage),
        **_output(reply.message, finish),
        "gen_ai.response.id": reply.id,
        "gen_ai.response.model": reply.model,
        "gen_ai.response.finish_reasons": [finish],
        "server.address": server.hostname,
        "server.port": server.port,
        "error.type": "malformed" if reply.finish == "malformed" else None,
    }


def _tool(call: ToolCall, context: ToolContext) -> _Operation:
    attributes = {
        **_common("execute_tool", context.view.source.agent, context.view.source.session),
        "gen_ai.tool.name": call.name,
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": call.id,
        "gen_ai.tool.call.arguments": lambda: call.arguments,
    }

    def outcome(output: services.ToolOutput) -> Attributes:
        error = "ToolError" if output.is_error else None
        return {"error.type": error, "gen_ai.tool.call.result": lambda: output.text}

    return f"execute_tool {call.name}", attributes, outcome


def _common(operation: str, agent: str, session: str, model: str = "") -> dict[str, Any]:
    provider, _, model = model.partition("/") if "/" in model else ("", "", model)
    provider = provider.strip().lower()
    return {
        "gen_ai.operation.name": operation,
        "gen_ai.agent.name": agent,
        "gen_ai.conversation.id": session,
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": model,
    }


def _usage(usage: domain.Usage) -> dict[str, Any]:
    if not usage.total:  # It was not reported.
        return {}
    return {
        "gen_ai.usage.input_tokens": usage.total - usage.output,  # With the cached ones.
        "gen_ai.usage.output_tokens": usage.output,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write,
        "effectagent.cost": usage.cost,
    }


def _input(*messages: Message) -> dict[str, Any]:
    return {"gen_ai.input.messages": lambda: _json(*map(_message, messages))}


def _output(said: AssistantMessage, finish: str) -> dict[str, Any]:
    return {"gen_ai.output.messages": lambda: _json({**_message(said), "finish_reason": finish})}


def _answer(text: str) -> dict[str, Any]:
    return _output(AssistantMessage(text), "stop")


def _message(message: Message) -> Attributes:
    if isinstance(message, ToolResult):
        part = {"type": "tool_call_response", "id": message.call_id, "response": message.text}
        return {"role": "tool", "parts": [part]}
    parts = [{"type": "text", "content": message.text}] if message.text else []
    if not isinstance(message, AssistantMessage):
        return {"role": "user", "parts": parts}
    for it in message.calls:
        parts.append({"type": "tool_call", "id": it.id, "name": it.name, "arguments": it.arguments})
    return {"role": "assistant", "parts": parts}


def _json(*items: object) -> str:
    return json.dumps(items, ensure_ascii=False)
