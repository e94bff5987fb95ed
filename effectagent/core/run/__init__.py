"""A run: the loop, the life of a call, questions, permissions and guards. Start with `loop`."""
