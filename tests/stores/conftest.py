import pytest


@pytest.fixture
def url(postgres, monkeypatch):
    """An empty Postgres schema, which is far quicker to make than a database."""
    monkeypatch.setattr("effectagent.backends.stores.postgres.GRACE_SECONDS", 0.1)
    monkeypatch.setattr("effectagent.backends.stores.postgres.CLEARING_SECONDS", 0.25)
    name = f"schema{next(postgres.numbers)}"
    postgres.sql(f"CREATE SCHEMA {name}")
    return f"{postgres.url()}?options=-csearch_path%3D{name}"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sessions.db"


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def db(request, path):
    return str(path) if request.param == "sqlite" else request.getfixturevalue("url")


@pytest.fixture(params=["memory", "sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def anywhere(request, path):
    if request.param == "postgres":
        return request.getfixturevalue("url")
    return path if request.param == "sqlite" else None
