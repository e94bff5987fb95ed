"""The commands about what a workspace declares: `doctor`, `prompt`, `agents` and `mcp`."""

import os
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import anyio
from attrs import asdict
from returns.result import Failure
from typer import Argument

from effectagent import run_sync
from effectagent.backends.agent_files import Loaded, agents_at, default_name, every_agent, keys
from effectagent.backends.agent_files.spelling import parse_rule
from effectagent.backends.local.commands import discover_commands
from effectagent.backends.local.config import config_folder, load_config
from effectagent.backends.local.project import LocalProject
from effectagent.backends.local.text import Finding, Findings
from effectagent.backends.mcp import HttpServer, load_mcp_config
from effectagent.backends.mcp.servers import can_log_in
from effectagent.backends.providers import model_problem
from effectagent.backends.rules.builtin import FAMILIES, idle_pattern, unknown_tool
from effectagent.coding.cli import output
from effectagent.coding.cli.display import Display
from effectagent.coding.cli.options import DIR, JSON, MODEL, TRUST, Options, option, workspace
from effectagent.coding.cli.output import FAILED, line, note, plain, print_json, stop, value_of
from effectagent.coding.cli.setup import build, read_project
from effectagent.coding.settings.trust import is_trusted, trust
from effectagent.domain import AgentSpec, Custom, Disabled, SessionInfo, View
from effectagent.extras import require
from effectagent.features.subagents import roster
from effectagent.features.tool_search import shortlist
from effectagent.kernel import effect, service
from effectagent.layers import on_event
from effectagent.rules import estimate, matches, resolve_compaction, schema_text
from effectagent.services import SystemPrompt, Tools
from effectagent.tool_names import BUILTIN

_Name = Annotated[str, Argument(help="The server's name in .mcp.json, or in your mcp.json.")]
_STRICT = option("--strict", "Exit 1 on any warning.")
_HEADINGS = {
    "applies": "Applies",
    "left out": "Left out",
    "warning": "Warnings",
    "refusal": "No run starts with these, unless you pass --ignore-unobeyed",
}


def doctor(
    folder: Path | None = DIR, agree: bool = TRUST, strict: bool = _STRICT, as_json: bool = JSON
) -> int:
    """List the settings that apply here, and what is left out and why. Nothing is started."""
    folder = workspace(folder)
    found = read_project(folder, agree=agree)
    findings = found.findings
    _configured(findings)
    LocalProject(folder, thorough=True).survey(findings)
    for command in discover_commands(folder, findings.warn).values():
        findings.applies(Path(command.origin), f"the command /{command.name}")
        findings.found += (Finding("left out", *w.partition(": ")[::2]) for w in command.warnings)
        if command.refusal:
            findings.found.append(Finding("warning", *command.refusal.partition(": ")[::2]))
    for spec in roster(found.loaded.agents).values():
        if spec.path:
            findings.applies(Path(spec.path), f"the agent {spec.name}")
    for warning in found.loaded.warnings:
        findings.warn(Path(warning.file), f"line {str(warning)[len(warning.file) + 1 :]}")
    for name in found.servers:
        findings.applies(Path("MCP"), f"the server {name}")
    order = list(_HEADINGS).index
    listed = sorted(dict.fromkeys(findings.found), key=lambda each: (order(each.status), each.file))
    print_json([asdict(each) for each in listed]) if as_json else _show(listed, folder)
    return FAILED if strict and (findings.warnings or findings.refusals) else 0


def _configured(findings: Findings) -> None:
    path, loaded = config_folder() / "config.toml", load_config()
    if isinstance(loaded, Failure):
        findings.warn(path, f"no run can start: {loaded.failure().removeprefix(f'{path}: ')}")
        return
    config = loaded.unwrap()
    if model := os.environ.get(MODEL) or config.model:
        origin = Path(MODEL) if os.environ.get(MODEL) else path
        findings.applies(origin, f"the model {model}")
        url = config.base_url if config.model in (None, model) else None
        if problem := model_problem(config.aliases.get(model, model), url):
            findings.warn(origin, problem)
    for name, meant in config.aliases.items():
        findings.applies(path, f"the alias {name} for {meant}")
    for text, action in config.rules:
        rule = parse_rule(text, action)[0]
        if problem := unknown_tool(rule) or idle_pattern(rule):
            findings.warn(path, problem)
        else:
            findings.applies(path, f"{action} {text}")
    if config.sandbox:
        from effectagent.coding.sandbox.box import missing

        findings.applies(path, "the sandbox")
        if problem := missing():
            findings.warn(path, problem)


def _show(listed: list[Finding], folder: Path) -> None:
    print(f"Workspace: {line(str(folder), 1000)}")
    print(f"Your config folder: {line(str(config_folder()), 1000)}")
    if not listed:
        print("\nNo settings, instructions, agents, skills or commands were found.")
    for status, alike in groupby(listed, lambda each: each.status):
        print(f"\n{_HEADINGS[status]}")
        for file, findings in groupby(alike, lambda each: each.file):
            print(f"  {line(file.removeprefix(f'{folder}{os.sep}'), 1000)}")
            for finding in findings:
                print(f"    {line(finding.text, 1000)}")


def prompt(options: Options, as_json: bool = JSON) -> None:
    """Print the system prompt, with the tokens of each part. No model is called."""
    setup = build(options, needs_model=False)

    @effect
    async def parts() -> dict[str, str]:
        profile = await setup.agent.profile
        view = View(SessionInfo("", "", workspace=str(setup.folder)), profile=profile)
        window = profile.context_window or view.window
        tools = shortlist(await service(Tools).offer(profile), (), window, None)
        found = await service(SystemPrompt).build(view, tools, window)
        return found | {"tools": schema_text(tools)}

    interpreter = setup.interpreter.add(setup.agent.layer, on_event(Display()))
    result = value_of(run_sync(parts(), interpreter))
    found = [(name, text, estimate(text)) for name, text in result.items()]
    if as_json:
        print_json([{"part": name, "text": text, "tokens": n} for name, text, n in found])
        return
    for name, text, tokens in found:
        print(f"--- {name}: about {tokens:,} tokens\n{plain(text)}\n")
    print(f"--- in all: about {sum(tokens for *_, tokens in found):,} tokens")


def agents(
    paths: Annotated[list[Path] | None, Argument(help="List only these.", metavar="PATH")] = None,
    folder: Path | None = DIR,
    strict: bool = _STRICT,
    as_json: bool = JSON,
) -> int:
    """List the declared agents, their compaction, and any trouble with their files."""
    for path in paths or ():
        if not os.path.lexists(path):
            stop(f"no such file or folder: {path}")
    folder, findings = workspace(folder), Findings()
    loaded = agents_at(paths, False, findings) if paths else every_agent(folder, False, findings)
    in_use = {spec.name: spec for spec in roster(loaded.agents).values()}
    listed = list(loaded.agents if paths else in_use.values())
    if as_json:
        print_json(_objects(listed, loaded))
    else:
        _table(listed, loaded)
        for finding in findings.found:
            print(f"note: {line(str(finding), 1000)}")
    return FAILED if strict and loaded.warnings else 0


def _objects(listed: list[AgentSpec], loaded: Loaded) -> list[dict[str, Any]]:
    """One object for each agent, and one for each file that gave none, to carry its warnings."""
    objects = [_object(spec) for spec in listed]
    by_name = {found["name"]: found for found in objects}
    # An agent that is shadowed and not listed leaves its warnings with the one that is.
    usual = by_name.get("general-purpose")
    owners = {spec.path: by_name.get(spec.name, usual) for spec in loaded.agents}
    owners |= {found["path"]: found for found in objects}
    for warning in loaded.warnings:
        if (owner := owners.get(warning.file)) is None:
            blank = AgentSpec(default_name(warning.file), tools=(), path=warning.file)
            owner = owners[warning.file] = _object(blank) | {"loaded": False}
            objects.append(owner)
        owner["warnings"].append(str(warning))
    return objects


def _object(spec: AgentSpec) -> dict[str, Any]:
    compaction: object = "disabled" if isinstance(spec.compaction, Disabled) else "inherit"
    if isinstance(spec.compaction, Custom):
        compaction = keys.unstructure(spec.compaction.config)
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
        "permissions": [keys.rule_data(rule) for rule in spec.permissions],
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
    names = []
    for pattern in ("*", "mcp__*") if spec.tools is None else spec.tools:
        known = [pattern] if pattern.startswith("mcp__") else BUILTIN
        names += [name for name in known if matches(pattern, name)]
    return list(filter(allowed, dict.fromkeys(names)))


def _table(listed: list[AgentSpec], loaded: Loaded) -> None:
    from rich.table import Table

    console, table = output.console(), Table(box=None, pad_edge=False, header_style="bold")
    for heading in ("Agent", "Compaction", "Source", "File"):
        table.add_column(heading, overflow="fold")
    for spec in listed:
        file = "built in" if spec.path is None else spec.path.removeprefix(os.getcwd() + os.sep)
        table.add_row(line(spec.name, 200), *_compaction(spec), line(file, 300))
    console.print(table if listed else "No agents.")
    for warning in loaded.warnings:
        console.print(f"warning: {line(str(warning), 1000)}", style="yellow", soft_wrap=True)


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
        for key, value in keys.changes(policy.config).items()
    )
    return "\n".join(shown) or "defaults", source


def login(name: _Name, folder: Path | None = DIR, agree: bool = TRUST) -> None:
    """Log in with OAuth, in your browser. Later runs use the tokens and refresh them."""
    server = _hosted(name, workspace(folder), agree)
    from effectagent.backends.mcp.login import log_in

    if not can_log_in(server):
        stop(f"{name} has an Authorization header, which a login does not replace: remove it first")
    anyio.run(log_in, name, server)
    note(f"Logged in to {name}.")


def logout(name: _Name, folder: Path | None = DIR, agree: bool = TRUST) -> None:
    """Delete the tokens of a server, and ask it to revoke them."""
    server = _hosted(name, workspace(folder), agree)
    from effectagent.backends.mcp.login import log_out

    was_in = anyio.run(log_out, name, server)
    note(f"Logged out of {name}." if was_in else f"You were not logged in to {name}.")


mcp = login, logout


def _hosted(name: str, folder: Path, agree: bool) -> HttpServer:
    require("mcp")
    if agree:
        trust(folder).alt(stop)
    servers, warnings = load_mcp_config(folder, trusted=is_trusted(folder))
    for warning in warnings:
        output.warn(warning)
    if name not in servers:
        stop(f"no MCP server is named {name!r}. There are: {', '.join(servers) or 'none'}")
    if not isinstance(server := servers[name], HttpServer):
        stop(f"{name} is a program on this machine: only a server with a url has a login")
    return server
