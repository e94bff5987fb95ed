"""Real models, named PROVIDER/NAME. No SDK is imported until a model is used."""

from effectagent.backends.providers.catalog import PROVIDERS, model_problem
from effectagent.backends.providers.layer import providers

__all__ = ["PROVIDERS", "model_problem", "providers"]
