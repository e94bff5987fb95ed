"""Code mode: the model writes a program that calls its tools, and sees only what that prints."""

INNER = "code:"  # Starts the id of a call that a program made. No model's id has a colon.
