"""The search behind `worlds`. It needs the `testing` extra."""
