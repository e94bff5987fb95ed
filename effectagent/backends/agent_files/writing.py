"""From an `AgentSpec` to the text of a file."""

from __future__ import annotations

import json
import re
from typing import Any

from attrs import asdict

from effectagent.backends.agent_files.keys import changes
from effectagent.domain import AgentSpec, Custom, Disabled, Rule

_UNPRINTABLE = re.compile("[\x7f-\xa0\u2028\u2029\ufeff\ufffe\uffff]")


def to_markdown(spec: AgentSpec) -> str:
    """Write `spec` as the text of an agent file.

    The file loads as `spec` again, apart from blank space round its name, description and prompt.
    """
    keys = {
        "name": spec.name,
        "description": spec.description or None,
        "mode": None if spec.mode == "all" else spec.mode,
        "model": spec.models or None,
        "tools": spec.tools,
        "disallowedTools": spec.disallowed_tools or None,
        "permissions": [rule_data(rule) for rule in spec.permissions] or None,
        "skills": spec.skills,
        "steps": spec.max_steps,
        "temperature": spec.temperature,
        "top_p": spec.top_p,
        "effort": spec.effort,
        "contextWindow": spec.context_window,
        "hidden": spec.hidden or None,
        "compaction": _compaction(spec),
        "url": spec.url,
        "headers": dict(spec.headers) or None,
    }
    lines = [f"{key}: {_yaml(value)}" for key, value in keys.items() if value is not None]
    return "\n".join(["---", *lines, "---", spec.prompt, ""])


def rule_data(rule: Rule) -> dict[str, Any]:
    return asdict(rule, filter=lambda _, value: value is not False)


def _compaction(spec: AgentSpec) -> Any:
    if not isinstance(spec.compaction, Custom):
        return False if isinstance(spec.compaction, Disabled) else None
    return changes(spec.compaction.config) or True


def _yaml(value: object) -> str:
    """JSON is YAML, and on one line no text can pass for a fence or a key."""
    text = json.dumps(value, ensure_ascii=False)
    return _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
