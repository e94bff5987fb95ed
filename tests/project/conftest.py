from pathlib import Path

import pytest

from effectagent.adapters.config import config_folder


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
