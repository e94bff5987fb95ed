"""Our three stores, on both event loops."""

import pytest

from effectagent.kernel import provide
from effectagent.layers import store
from effectagent.services import Store
from effectagent.testing import MemoryStore
from effectagent.testing.contracts import StoreContract


class OnBothLoops(StoreContract):
    @pytest.fixture(autouse=True, params=["asyncio", "trio"])
    def _backend(self, request):
        self.backend = request.param

    def open(self):
        return store(self.db)


class TestMemory(StoreContract):
    def setup_method(self):
        self.store = MemoryStore()

    def open(self):
        return provide(Store).value(self.store)

    def reopen(self):
        return provide(Store).value(self.store.reopened())


class TestSqlite(OnBothLoops):
    @pytest.fixture(autouse=True)
    def _file(self, tmp_path):
        self.db = tmp_path / "sessions.db"


@pytest.mark.postgres
class TestPostgres(OnBothLoops):
    @pytest.fixture(autouse=True)
    def _database(self, url):
        self.db = url
