"""The closed core. It names no feature, and imports none."""
