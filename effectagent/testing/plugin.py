"""The pytest plugin. It loads in every project that installs us, so it acts only when asked."""

from collections.abc import Callable
from typing import Any

import pytest

from effectagent.backends.runtimes.simulation import run_pure
from effectagent.kernel import Effect, Layer
from effectagent.services import Model
from effectagent.testing import MemoryFiles, MemoryStore, Trace, doubles

_GUARD = "Fail any test that calls a real model, unless it is marked real_model."

for _suite in ("contracts", "model_contract", "store_contract"):
    pytest.register_assert_rewrite(f"effectagent.testing.{_suite}")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--no-real-models", action="store_true", help=_GUARD)
    parser.addini("no_real_models", _GUARD, type="bool", default=False)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "real_model: may call a real model under --no-real-models")


@pytest.fixture(autouse=True)
def _guard_real_models(request: pytest.FixtureRequest) -> None:
    wanted = request.config.getoption("no_real_models") or request.config.getini("no_real_models")
    if wanted and not request.node.get_closest_marker("real_model"):
        request.getfixturevalue("no_real_models")


@pytest.fixture
def no_real_models(monkeypatch: pytest.MonkeyPatch) -> None:
    """Fail this test if it calls a real model."""

    def refuse(_: object, subject: Any) -> None:
        pytest.fail(f"The test called the real model {getattr(subject, 'model', subject)!r}.")

    for method in ("info", "complete"):
        monkeypatch.setattr(f"effectagent.backends.providers.router.Router.{method}", refuse)


@pytest.fixture
def memory_store() -> MemoryStore:
    """The store that `run_with` uses."""
    return MemoryStore()


@pytest.fixture
def memory_files() -> MemoryFiles:
    """The files that `run_with` uses."""
    return MemoryFiles()


@pytest.fixture
def effect_trace() -> Trace:
    """The service calls that `run_with` has made."""
    return Trace()


@pytest.fixture
def run_with(
    memory_store: MemoryStore, memory_files: MemoryFiles, effect_trace: Trace
) -> Callable[..., Any]:
    """`run_with(effect, model, *layers)` runs on doubles, with no I/O, and gives the `Result`."""

    def run(effect: Effect[Any, Any], model: Model, *layers: Layer) -> Any:
        interpreter = doubles(model, store=memory_store, files=memory_files)
        return run_pure(effect, interpreter.add(*layers, effect_trace.layer()))

    return run
