"""All that the command line reads from a workspace and from its user's folders."""

from __future__ import annotations

from pathlib import Path

from attrs import frozen
from returns.result import Failure

from effectagent.backends.agent_files import Loaded
from effectagent.backends.agent_files.loading import every_agent
from effectagent.backends.local.config import Config, load_config
from effectagent.backends.local.findings import Findings
from effectagent.backends.mcp import load_mcp_config
from effectagent.backends.mcp.servers import Server
from effectagent.coding.cli.output import stop
from effectagent.coding.settings import read_guards
from effectagent.coding.settings.allowed import read_allowed
from effectagent.coding.settings.layer import unconfined
from effectagent.coding.settings.source import Guards
from effectagent.coding.settings.trust import agreements, is_trusted, trust

_SHOWN_WARNINGS = 5  # Of agent files, which people download by the hundred.


@frozen
class Found:
    loaded: Loaded
    guards: Guards
    servers: dict[str, Server]
    server_warnings: list[str]
    findings: Findings

    def warnings(self, *, sandboxed: bool) -> list[str]:
        """What every run says."""
        of_agents = [str(each) for each in self.loaded.warnings[:_SHOWN_WARNINGS]]
        if len(self.loaded.warnings) > _SHOWN_WARNINGS:
            of_agents.append("there are more: `effectagent agents` lists them all")
        of_sandbox = [] if sandboxed else unconfined(self.guards)
        return [*self.findings.warnings, *of_sandbox, *self.server_warnings, *of_agents]


def user_config() -> Config:
    """Exits with a usage error if config.toml is faulty."""
    config = load_config()
    if isinstance(config, Failure):
        stop(config.failure())
    return config.unwrap()


def read_project(folder: Path, *, agree: bool) -> Found:
    """With `agree`, the user first trusts the files as they are now."""
    if agree and isinstance(agreed := trust(folder), Failure):
        stop(agreed.failure())
    trusted, findings = is_trusted(folder), Findings()
    guards = read_guards(folder, agreements(folder), findings)
    guards.granted += read_allowed(folder, findings)
    servers, warnings = load_mcp_config(folder, trusted=trusted)
    servers = {name: each for name, each in servers.items() if name not in guards.servers_off}
    return Found(every_agent(folder, trusted, findings), guards, servers, warnings, findings)
