"""An agent behind a protocol, for other programs to call."""
