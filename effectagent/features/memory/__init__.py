"""Facts that outlast a session."""
