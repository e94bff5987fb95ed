from tests.servers import postgres, temporal_server  # noqa: F401
