"""`effectagent doctor` and `effectagent prompt`: what applies here, and what the model is told."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Annotated

from attrs import asdict
from returns.result import Failure
from typer import Exit, Option

from effectagent import run_sync
from effectagent.backends.agent_files.spelling import parse_rule
from effectagent.backends.local.commands import discover_commands
from effectagent.backends.local.config import config_folder, load_config
from effectagent.backends.local.findings import Finding, Findings, Status
from effectagent.backends.local.project import LocalProject
from effectagent.backends.providers import model_problem
from effectagent.backends.rules.builtin import idle_pattern, unknown_tool
from effectagent.coding.cli.display import Display
from effectagent.coding.cli.options import Json, Options, with_options, workspace
from effectagent.coding.cli.output import FAILED, line, plain, print_json, value_of
from effectagent.coding.cli.project import Found, read_project
from effectagent.coding.cli.setup import build
from effectagent.domain import Profile, SessionInfo, StoreError, View
from effectagent.features.subagents.roster import roster
from effectagent.features.tool_search.shortlist import shortlist
from effectagent.kernel import Do, effect, service
from effectagent.layers import on_event
from effectagent.rules import estimate, schema_text
from effectagent.services import SystemPrompt, Tools

_HEADINGS = {
    "applies": "Applies",
    "left out": "Left out",
    "warning": "Warnings",
    "refusal": "No run starts with these, unless you pass --ignore-unobeyed",
}


def doctor(
    folder: Annotated[Path, Option("--dir", help="The project's folder.")] = Path(),
    trust: Annotated[bool, Option("--trust", help="First agree to the project's files.")] = False,
    strict: Annotated[bool, Option("--strict", help="Exit 1 on any warning.")] = False,
    as_json: Json = False,
) -> None:
    """List the settings that apply here, and what is left out and why. Nothing is started."""
    folder = workspace(folder)
    found = read_project(folder, agree=trust)
    findings = found.findings
    _configured(findings)
    LocalProject(folder, thorough=True).survey(findings)
    for command in discover_commands(folder, findings.warn).values():
        findings.applies(Path(command.origin), f"the command /{command.name}")
        findings.found += (_parsed(each, "left out") for each in command.warnings)
        findings.found += [_parsed(command.refusal, "warning")] if command.refusal else []
    findings.found += _declared(found)
    listed = sorted(
        dict.fromkeys(findings.found),
        key=lambda each: (list(_HEADINGS).index(each.status), each.file),
    )
    if as_json:
        print_json([asdict(each) for each in listed])
    else:
        _show(listed, folder)
    if strict and (findings.warnings or findings.refusals):
        raise Exit(FAILED)


def _configured(findings: Findings) -> None:
    path, loaded = config_folder() / "config.toml", load_config()
    if isinstance(loaded, Failure):
        findings.warn(path, f"no run can start: {loaded.failure().removeprefix(f'{path}: ')}")
        return
    config = loaded.unwrap()
    if model := os.environ.get("EFFECTAGENT_MODEL") or config.model:
        origin = Path("EFFECTAGENT_MODEL") if os.environ.get("EFFECTAGENT_MODEL") else path
        findings.applies(origin, f"the model {model}")
        if problem := model_problem(config.aliases.get(model, model), None):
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


def _declared(found: Found) -> Iterator[Finding]:
    for spec in roster(found.loaded.agents).values():
        if spec.path:
            yield Finding("applies", spec.path, f"the agent {spec.name}")
    for warning in found.loaded.warnings:
        yield Finding("warning", warning.file, f"line {str(warning)[len(warning.file) + 1 :]}")
    for name in found.servers:
        yield Finding("applies", "MCP", f"the server {name}")
    for text in found.server_warnings:
        yield _parsed(text, "warning")


def _parsed(text: str, status: Status) -> Finding:
    file, _, problem = text.partition(": ")
    return Finding(status, file, problem)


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


@with_options
def prompt(options: Options, as_json: Json = False) -> None:
    """Print the system prompt, with the tokens of each part. No model is called."""
    setup = build(options, needs_model=False)
    info = SessionInfo("", "", workspace=str(workspace(options.dir)))

    @effect
    def parts(profile: Profile) -> Do[dict[str, str], StoreError]:
        view = View(info, profile=profile)
        window = profile.context_window or view.window
        tools = shortlist((yield from service(Tools).offer(profile)), (), window, None)
        found = yield from service(SystemPrompt).build(view, tools, window)
        return found | {"tools": schema_text(tools)}

    interpreter = setup.interpreter.add(setup.agent.layer, on_event(Display()))
    result = value_of(run_sync(setup.agent.profile.bind(parts), interpreter))
    found = [(name, text, estimate(text)) for name, text in result.items()]
    if as_json:
        print_json([{"part": name, "text": text, "tokens": n} for name, text, n in found])
        return
    for name, text, tokens in found:
        print(f"--- {name}: about {tokens:,} tokens\n{plain(text)}\n")
    print(f"--- in all: about {sum(tokens for *_, tokens in found):,} tokens")
