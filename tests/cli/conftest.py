import pytest

from tests.cli.harness import Cli


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)
