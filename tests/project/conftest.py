from pathlib import Path
from types import SimpleNamespace

import pytest

from effectagent.backends.local.config import config_folder
from effectagent.coding.cli.app import invoke
from effectagent.domain import ToolResult
from effectagent.kernel import Interpreter, provide
from effectagent.services import Model
from effectagent.testing import FunctionModel, call


@pytest.fixture(autouse=True)
def user(tmp_path, monkeypatch):
    """The user's config folder, empty."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    assert config_folder() == tmp_path / "config" / "effectagent"
    return config_folder()


@pytest.fixture
def repo(tmp_path):
    (tmp_path / "repo" / ".git").mkdir(parents=True)
    return tmp_path / "repo"


@pytest.fixture
def home():
    """The home folder that the tests stand in for the real one, empty."""
    return Path.home()


@pytest.fixture
def run(repo, monkeypatch, capsys):
    """`effectagent run` in this process. The model plays `script`, and then says it is done."""

    def run(*script, flags=(), prompt="Go.", model="ollama/test", at="", command="run"):
        lines, requests = list(script), []

        def reply(request):
            requests.append(request)
            line = lines.pop(0) if lines else "Done."
            return line if isinstance(line, str) else call(line[0], **line[1])

        layer = provide(Model).value(FunctionModel(reply))
        monkeypatch.setattr("effectagent.coding.cli.setup.providers", lambda **_: layer)
        monkeypatch.setattr(
            "effectagent.coding.cli.setup.checkpoints", Interpreter
        )  # They start git.
        flags = [*flags, "--dir", str(repo / at), *(["--model", model] if model else [])]
        code = invoke([command, prompt, *flags])
        errors = capsys.readouterr().err
        sent = (message for request in requests for message in request.messages)
        return SimpleNamespace(
            code=code,
            errors=errors,
            requests=requests,
            warnings=[line for line in errors.splitlines() if "warning: " in line],
            results=list({id(m): m.text for m in sent if isinstance(m, ToolResult)}.values()),
        )

    return run
