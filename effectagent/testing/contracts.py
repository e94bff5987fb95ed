"""Test suites for people who write services. They need the `testing` extra."""

from effectagent.testing.compaction_contract import CompactionContract
from effectagent.testing.model_contract import ModelContract
from effectagent.testing.store_contract import StoreContract

__all__ = ["CompactionContract", "ModelContract", "StoreContract"]
