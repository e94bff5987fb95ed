import gc
import os
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tests.servers import postgres, temporal_server  # noqa: F401

# A shell's background job ignores Ctrl-C, and so would every command that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The tests start hundreds of interpreters, each of which would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# Seeded, unless HYPOTHESIS_PROFILE=deep asks for a long random search.
_untimed = {"deadline": None, "suppress_health_check": list(HealthCheck), "database": None}
settings.register_profile("seeded", derandomize=True, **_untimed)
settings.register_profile("deep", max_examples=3000, **_untimed)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))
# Hypothesis draws on the constants of all the modules loaded so far. A seeded test would then
# differ with the tests that ran before it, and with any edit to the package.
if settings().derandomize:
    providers._get_local_constants = providers.Constants


def pytest_collection_finish():
    """The SDKs that are now loaded would make every pass of the garbage collector slow."""
    gc.freeze()


@pytest.fixture(scope="session")
def _homes(tmp_path_factory):
    return tmp_path_factory.mktemp("homes")


@pytest.fixture(autouse=True)
def _own_home(_homes, monkeypatch):
    """No test reads or writes the settings and sessions of whoever runs it."""
    home = Path(tempfile.mkdtemp(dir=_homes))  # pytest's own would list all the earlier ones.
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("CLAUDE_CONFIG_DIR", raising=False)
    monkeypatch.delenv("OPENCODE_CONFIG", raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))
    monkeypatch.setenv("XDG_DATA_HOME", str(home / "data"))
    for name in ("EFFECTAGENT_MODEL", "EFFECTAGENT_DB", "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
