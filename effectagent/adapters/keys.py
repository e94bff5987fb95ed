"""The model providers' keys in this process's environment."""

from __future__ import annotations

import os
import re

_PROVIDER_KEY = re.compile(
    r"(EFFECTAGENT|COMPATIBLE|ANTHROPIC|CLAUDE|OPENAI|AZURE_OPENAI|GEMINI|DEEPSEEK|KIMI|MOONSHOT"
    r"|OPENROUTER|OLLAMA|MISTRAL|GROQ|XAI)_(\w+_)?(KEY|TOKEN)"
    r"|GOOGLE_API_KEY|AWS_BEARER_TOKEN_BEDROCK"
)


def provider_keys() -> dict[str, str]:
    """By the name of the variable."""
    return {name: os.environ[name] for name in os.environ if _PROVIDER_KEY.fullmatch(name)}
