import tests.conftest  # noqa: F401  # It seeds Hypothesis.
