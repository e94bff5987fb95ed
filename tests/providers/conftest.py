import os

import pytest

from effectagent.backends.providers.catalog import PRESETS


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    """No key or address of the person who runs the tests, and a placeholder key for each."""
    prefixes = ("OPENAI_", "ANTHROPIC_", "OLLAMA_", "COMPATIBLE_", "AZURE_", "AWS_")
    prefixes += ("GOOGLE_", "CLOUD_ML_")
    keys = {key for preset in PRESETS.values() for key in preset.keys}
    for name in [name for name in os.environ if name.startswith(prefixes) or name in keys]:
        monkeypatch.delenv(name)
    for preset in PRESETS.values():
        if preset.needs_key or preset.cloud:  # So no cloud's SDK goes looking for credentials.
            monkeypatch.setenv(preset.keys[0], "test")
