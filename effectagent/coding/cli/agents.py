"""`effectagent agents`: what is declared, what that comes to, and what is wrong with it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from effectagent.backends.agent_files import (
    FileWarning,
    Loaded,
    agents_at,
    default_name,
    every_agent,
)
from effectagent.backends.agent_files.keys import changes, rule_data, unstructure
from effectagent.backends.local.findings import Findings
from effectagent.backends.rules.builtin import FAMILIES
from effectagent.coding.cli.output import FAILED, line, print_json, stop
from effectagent.domain import AgentSpec, Custom, Disabled
from effectagent.features.subagents.roster import roster
from effectagent.rules import matches, resolve_compaction
from effectagent.tool_names import BUILTIN

if TYPE_CHECKING:
    from rich.table import Table


def agents(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(help="List only these files and folders.", metavar="PATH"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 on any warning.")] = False,
    folder: Annotated[Path, typer.Option("--dir", help="The project's folder.")] = Path(),
) -> None:
    """List the declared agents, their compaction, and any trouble with their files."""
    for path in paths or ():
        if not os.path.lexists(path):
            stop(f"no such file or folder: {path}")
    if not os.path.isdir(folder):
        stop(f"--dir is not a folder: {folder}")
    findings = Findings()
    loaded = agents_at(paths, False, findings) if paths else every_agent(folder, False, findings)
    in_use = {spec.name: spec for spec in roster(loaded.agents).values()}
    listed = list(loaded.agents if paths else in_use.values())
    if as_json:
        print_json(_objects(listed, loaded))
    else:
        _show(listed, loaded.warnings)
        for finding in findings.found:
            print(f"note: {line(str(finding), 1000)}")
    if strict and loaded.warnings:
        raise typer.Exit(FAILED)


def _objects(listed: list[AgentSpec], loaded: Loaded) -> list[dict[str, Any]]:
    """One object for each agent, and one for each file that gave none, to carry its warnings."""
    objects = [_object(spec) for spec in listed]
    by_name = {found["name"]: found for found in objects}
    # An agent that is shadowed and not listed leaves its warnings with the one that is.
    owners = {
        spec.path: by_name.get(spec.name, by_name.get("general-purpose")) for spec in loaded.agents
    }
    owners |= {found["path"]: found for found in objects}
    for warning in loaded.warnings:
        owner = owners.get(warning.file)
        if owner is None:
            blank = AgentSpec(default_name(warning.file), tools=(), path=warning.file)
            owner = owners[warning.file] = _object(blank) | {"loaded": False}
            objects.append(owner)
        owner["warnings"].append(str(warning))
    return objects


def _object(spec: AgentSpec) -> dict[str, Any]:
    compaction: object = "disabled" if isinstance(spec.compaction, Disabled) else "inherit"
    if isinstance(spec.compaction, Custom):
        compaction = unstructure(spec.compaction.config)
    return {
        "name": spec.name,
        "description": spec.description,
        "path": spec.path,
        "tools": _tools(spec),
        "model": next(iter(spec.models), None),
        "compaction": compaction,
        "warnings": [],
        "mode": spec.mode,
        "disallowedTools": spec.disallowed_tools,
        "permissions": [rule_data(rule) for rule in spec.permissions],
        "remote": spec.url is not None,
        "loaded": True,
    }


def _tools(spec: AgentSpec) -> list[str] | None:
    """What the agent is offered of the tools that the CLI has. None is all."""

    def allowed(name: str) -> bool:
        names = name, FAMILIES.get(name, name)  # To forbid `edit` is to forbid `write`.
        return not any(matches(p, each) for p in spec.disallowed_tools for each in names)

    if spec.tools is None and all(map(allowed, BUILTIN)):
        return None
    names = (
        name
        for pattern in (BUILTIN if spec.tools is None else spec.tools)
        for name in ([pattern] if pattern.startswith("mcp__") else BUILTIN)
        if matches(pattern, name)
    )
    return list(filter(allowed, dict.fromkeys([*names, *(["mcp__*"] * (spec.tools is None))])))


def _show(listed: list[AgentSpec], warnings: tuple[FileWarning, ...]) -> None:
    from rich.console import Console

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 10_000  # In a pipe, nothing is folded.
    console.print(_table(listed) if listed else "No agents.")
    for warning in warnings:
        console.print(f"warning: {line(str(warning), 1000)}", style="yellow", soft_wrap=True)


def _table(listed: list[AgentSpec]) -> Table:
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in ("Agent", "Compaction", "Source", "File"):
        table.add_column(heading, overflow="fold")
    for spec in listed:
        file = "built in" if spec.path is None else spec.path.removeprefix(os.getcwd() + os.sep)
        table.add_row(*map(Text, (line(spec.name, 200), *_compaction(spec), line(file, 300))))
    return table


def _compaction(spec: AgentSpec) -> tuple[str, str]:
    """What the agent does under a parent with no setting of its own, and why."""
    if spec.url is not None:
        return "none", "remote"
    policy = resolve_compaction(spec.compaction)
    source = "declared" if policy.source == "declared" else "inherited"
    if policy.config is None:
        return "disabled", source
    shown = (
        f"{key}: {str(value).lower() if isinstance(value, bool) else line(str(value), 24)}"
        for key, value in changes(policy.config).items()
    )
    return "\n".join(shown) or "defaults", source
