"""A session: its log, the fold of that log, and what can be read from it."""
