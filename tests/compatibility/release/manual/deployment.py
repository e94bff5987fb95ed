from effectagent.presets import store
from effectagent.testing.contracts import StoreContract


class TestMyStore(StoreContract):
    def setup_method(self):
        from tempfile import mkdtemp

        self.path = f"{mkdtemp()}/sessions.db"  # Each test starts with no data.

    def open(self):
        return store(self.path)  # Your layer: provide(Store).owning(...)
