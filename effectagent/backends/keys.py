"""The model providers' keys in this process's environment."""

import os
import re
from typing import TypeGuard

_PROVIDER_KEY = re.compile(
    r"(EFFECTAGENT|COMPATIBLE|ANTHROPIC|CLAUDE|OPENAI|AZURE_OPENAI|GEMINI|DEEPSEEK|KIMI|MOONSHOT"
    r"|OPENROUTER|OLLAMA|MISTRAL|GROQ|XAI)_(\w+_)?(KEY|TOKEN)"
    r"|GOOGLE_API_KEY|AWS_BEARER_TOKEN_BEDROCK"
)
_SHORTEST_KEY = 12


def is_key(value: object) -> TypeGuard[str]:
    """Whether it is long enough to be no placeholder, such as "ollama"."""
    return isinstance(value, str) and len(value) >= _SHORTEST_KEY


def provider_keys() -> dict[str, str]:
    """By the name of the variable."""
    return {name: os.environ[name] for name in os.environ if _PROVIDER_KEY.fullmatch(name)}
