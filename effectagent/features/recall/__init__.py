"""Finding and reading what has left the context."""
