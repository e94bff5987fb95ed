"""Seeing a run: what happened to the context of a session and of its subagents."""

from effectagent.cli.report.facts import Report, collect, to_data
from effectagent.cli.report.page import to_html
from effectagent.cli.report.terminal import render

__all__ = ["Report", "collect", "render", "to_data", "to_html"]
