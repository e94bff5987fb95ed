"""The providers that we know: where each is, and what its habits are."""

from __future__ import annotations

from typing import Literal

from attrs import frozen


@frozen
class Preset:
    api: Literal["chat", "responses", "messages"]
    url: str = ""
    keys: tuple[str, ...] = ()  # The variables that may hold its key.
    url_variable: str = ""
    prices: str | None = None  # Its id in the price table.
    needs_key: bool = True
    cloud: str = ""  # The SDK's own client for it, which finds its address and credentials.
    quirks: tuple[str, ...] = ()  # Those of `quirks.QUIRKS` that it need not tell us.
    max_tools: int | None = None
    cache_key: str = ""  # The field, or the x- header, that keeps a session with its cache.
    effort: str = "reasoning_effort"  # Its field in Chat Completions. A dot goes one level down.
    cache_marks: str = ""  # A pattern for the models that cache only what is marked.
    # Many servers hold every reply to an output schema, so that no tool can be called beside it.
    output: Literal["never", "without tools", "always"] = "without tools"
    pdf: Literal["file", "document_url", "image_url"] = "file"  # Its part in Chat Completions.


PRESETS = {
    "compatible": Preset(
        "chat",
        "",
        ("COMPATIBLE_API_KEY",),
        "OPENAI_BASE_URL",
        needs_key=False,
        max_tools=128,  # It may be a gateway to OpenAI.
    ),
    "openai": Preset(
        "responses",
        "https://api.openai.com/v1",
        ("OPENAI_API_KEY",),
        "OPENAI_BASE_URL",
        prices="openai",
        max_tools=128,
        cache_key="prompt_cache_key",
        output="always",
    ),
    "anthropic": Preset(
        "messages",
        "https://api.anthropic.com",
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        "ANTHROPIC_BASE_URL",
        prices="anthropic",
        output="always",
    ),
    "ollama": Preset(
        "chat", "http://127.0.0.1:11434/v1", ("OLLAMA_API_KEY",), "OLLAMA_HOST", needs_key=False
    ),
    "gemini": Preset(
        "chat",
        "https://generativelanguage.googleapis.com/v1beta/openai",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        prices="google",
        quirks=("narrow schemas",),
        max_tools=512,
        pdf="image_url",
    ),
    "deepseek": Preset(
        "chat",
        "https://api.deepseek.com/v1",
        ("DEEPSEEK_API_KEY",),
        prices="deepseek",
        max_tools=128,
        output="never",
    ),
    "kimi": Preset(
        "chat",
        "https://api.moonshot.ai/v1",
        ("MOONSHOT_API_KEY", "KIMI_API_KEY"),
        prices="moonshotai",
        quirks=("narrow schemas",),
        max_tools=128,
        cache_key="prompt_cache_key",
    ),
    "openrouter": Preset(
        "chat",
        "https://openrouter.ai/api/v1",
        ("OPENROUTER_API_KEY",),
        prices="openrouter",
        max_tools=128,  # The least of the providers behind it.
        cache_key="prompt_cache_key",
        effort="reasoning.effort",
        cache_marks="^~?anthropic/",  # Gemini would count the marked tokens twice.
    ),
    "mistral": Preset(
        "chat",
        "https://api.mistral.ai/v1",
        ("MISTRAL_API_KEY",),
        prices="mistral",
        quirks=("stream_options", "short ids", "answered results"),
        max_tools=128,
        cache_key="prompt_cache_key",
        pdf="document_url",
    ),
    "groq": Preset(
        "chat", "https://api.groq.com/openai/v1", ("GROQ_API_KEY",), prices="groq", max_tools=128
    ),
    "xai": Preset(
        "chat",
        "https://api.x.ai/v1",
        ("XAI_API_KEY",),
        prices="x-ai",
        max_tools=200,
        cache_key="x-grok-conv-id",
    ),
    "azure": Preset(
        "responses",
        "",
        ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
        "AZURE_OPENAI_ENDPOINT",
        prices="azure",
        max_tools=128,
        cache_key="prompt_cache_key",
        output="always",
    ),
    "bedrock": Preset(
        "messages",
        "",
        ("AWS_BEARER_TOKEN_BEDROCK",),
        "ANTHROPIC_BEDROCK_BASE_URL",
        prices="aws",
        needs_key=False,
        cloud="AsyncAnthropicBedrock",
        output="always",
    ),
    "vertex": Preset(
        "messages",
        "",
        ("ANTHROPIC_VERTEX_ACCESS_TOKEN",),
        "ANTHROPIC_VERTEX_BASE_URL",
        prices="google",
        needs_key=False,
        cloud="AsyncAnthropicVertex",
        output="always",
    ),
}
