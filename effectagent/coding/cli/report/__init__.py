"""Seeing a run: what happened to the context of a session and of its subagents."""

from effectagent.coding.cli.report.facts import Report, collect, to_data
from effectagent.coding.cli.report.page import to_html
from effectagent.coding.cli.report.words import render

__all__ = ["Report", "collect", "render", "to_data", "to_html"]
