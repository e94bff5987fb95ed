"""JSON as editors let people write it, with comments and trailing commas."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from effectagent.backends.local.text import MAX_BYTES, Warn, read_text

# Strings match too, so that nothing in one changes.
_NOT_JSON = re.compile(
    r'("(?:[^"\\\n]|\\.)*+"?)|//[^\n]*|/\*.*?(?:\*/|\Z)|,(?=\s*+[}\]])|\xa0', re.DOTALL
)


def read_json(
    path: Path,
    warn: Warn,
    *,
    within: Path | None = None,
    lost: Warn | None = None,
    limit: int = MAX_BYTES,
) -> Any:
    """The file's value. A missing or empty file gives `{}`, and so does a bad one, with a warning.

    `lost` is told in place of `warn` when the file, or more than a remark in it, is not read.
    """
    if not os.path.lexists(path):
        return {}
    lost, problems = lost or warn, list[str]()

    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and (first := found.pop(key)) != value:
                is_remark = isinstance(first, str) and first.lower() not in ("ask", "deny", "plan")
                (warn if is_remark else lost)(
                    path, f"{key!r:.60} is given twice, and only the last counts"
                )
            found[key] = value
        return found

    read = read_text(path, lambda _, problem: problems.append(problem), within=within, limit=limit)
    for problem in problems:
        (lost if read is None else warn)(path, problem)
    plain = text = read or ""
    for _ in range(2):  # A comma shows as trailing only once the comment after it has gone.
        plain = _NOT_JSON.sub(lambda found: found[1] or re.sub(r"[^\n]", " ", found[0]), plain)
    try:
        return json.loads(plain, object_pairs_hook=table) if plain.strip() else {}
    except (ValueError, RecursionError) as error:
        hint = "; use straight quotes" if set(text) & set("“”") else ""
        lost(path, f"not read: it is not valid JSON: {error}{hint}")
        return {}
