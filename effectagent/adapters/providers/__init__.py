"""Real models, named PROVIDER/NAME. No SDK is imported until a model is used."""

from effectagent.adapters.providers.catalog import PROVIDERS, model_problem
from effectagent.adapters.providers.layer import providers

__all__ = ["PROVIDERS", "model_problem", "providers"]
