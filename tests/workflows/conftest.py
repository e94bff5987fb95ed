from tests.servers import postgres, temporal_server

__all__ = ["postgres", "temporal_server"]  # Fixtures.
