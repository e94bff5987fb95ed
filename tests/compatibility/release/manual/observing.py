from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from effectagent import Agent
from effectagent.layers import tracing
from effectagent.testing import ScriptedModel, doubles

exporter, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))

interpreter = doubles(ScriptedModel("Hello.")).add(tracing(tracer_provider=provider))
Agent("openai/gpt-5").run_sync("Hi", interpreter=interpreter)
assert [span.name for span in exporter.get_finished_spans()] == ["chat gpt-5", "invoke_agent main"]
