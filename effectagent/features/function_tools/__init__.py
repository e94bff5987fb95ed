"""Tools and typed answers from Python functions and type hints."""
