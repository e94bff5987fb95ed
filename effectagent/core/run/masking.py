"""Keeping keys and tokens out of text."""

from __future__ import annotations

from collections.abc import Sequence

MASK = "[hidden-api-key]"


def mask(text: str, secrets: Sequence[str]) -> str:
    """Give the text with a placeholder for each of these secrets."""
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text
