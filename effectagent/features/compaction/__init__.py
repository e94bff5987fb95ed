"""The strategies that keep a session inside its window."""
