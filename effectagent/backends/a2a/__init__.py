"""Agents elsewhere, over A2A. The official SDK is imported only when one is called or served."""

from effectagent.backends.a2a.layer import remote_agents

__all__ = ["remote_agents"]
