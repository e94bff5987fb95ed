from openai import AsyncAzureOpenAI

from effectagent import Agent, defaults
from effectagent.presets import providers

azure = AsyncAzureOpenAI(azure_endpoint="https://example.com", api_key="...", api_version="...")
interpreter = defaults().add(
    providers(
        clients={"azure": azure},
        settings={
            "openai": {"reasoning": {"effort": "high"}},
            "anthropic/claude-sonnet-4-5": {"max_tokens": 16_000},
        },
    )
)
agent = Agent("azure/my-deployment")
