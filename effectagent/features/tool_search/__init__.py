"""Holding tools back when there are too many, until the model searches for them."""
