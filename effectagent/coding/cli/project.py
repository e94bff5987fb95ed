"""All that the command line reads from a workspace and from its user's folders."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from attrs import evolve, frozen
from returns.result import Failure

from effectagent.backends.agent_files import Loaded, every_agent
from effectagent.backends.local.config import Config, load_config
from effectagent.backends.local.findings import Findings
from effectagent.backends.mcp import load_mcp_config
from effectagent.backends.mcp.servers import Server
from effectagent.backends.rules.builtin import MUTATING
from effectagent.coding.cli.output import stop
from effectagent.coding.settings.layer import read_guards
from effectagent.coding.settings.source import Guards
from effectagent.coding.settings.trust import agreements, is_trusted, read_allowed, trust
from effectagent.domain import Access, ToolCall, ToolError
from effectagent.kernel import Effect, around
from effectagent.services import ToolContext, Tools

ADVICE = "Mend that, or pass --ignore-unobeyed to go on without it."
_SHOWN_WARNINGS = 5  # Of agent files, which people download by the hundred.


@frozen
class Found:
    loaded: Loaded
    guards: Guards
    servers: dict[str, Server]
    server_warnings: list[str]
    findings: Findings

    def warnings(self) -> list[str]:
        """What every run says."""
        of_agents = [str(each) for each in self.loaded.warnings[:_SHOWN_WARNINGS]]
        if len(self.loaded.warnings) > _SHOWN_WARNINGS:
            of_agents.append("there are more: `effectagent agents` lists them all")
        findings = self.findings
        return [*findings.refusals, *findings.warnings, *self.server_warnings, *of_agents]


def user_config() -> Config:
    """Exits with a usage error if config.toml is faulty."""
    config = load_config()
    if isinstance(config, Failure):
        stop(config.failure())
    return config.unwrap()


def read_project(folder: Path, *, agree: bool, lenient: bool = False) -> Found:
    """With `agree`, the user first trusts the files as they are now."""
    if agree and isinstance(agreed := trust(folder), Failure):
        stop(agreed.failure())
    trusted, findings = is_trusted(folder), Findings()
    guards = read_guards(folder, agreements(folder), findings)
    guards.granted += read_allowed(folder, findings)
    servers, warnings = load_mcp_config(folder, trusted=trusted)
    servers = {name: each for name, each in servers.items() if name not in guards.servers_off}
    loaded = every_agent(folder, trusted, findings, lenient=lenient)
    return Found(loaded, guards, servers, warnings, findings)


def check_obeyed(*refusals: str) -> None:
    """Exits with a usage error if a guard cannot be obeyed."""
    if any(refusals):
        stop(f"{'; '.join(refusals)}. {ADVICE}")


@around(Tools.needs)
def asking_for_mcp(
    inner: Tools, call: ToolCall, context: ToolContext
) -> Effect[Sequence[Access], ToolError]:
    """The user did not choose these tools one by one, so those that may change things ask."""
    return inner.needs(call, context).map(
        lambda found: [evolve(a, default="ask") if a.family == MUTATING else a for a in found]
    )
