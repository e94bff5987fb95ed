"""The permission rules and hooks in the settings files of Claude Code and opencode.

What narrows applies at once. What a repository's file widens or runs needs the user's trust.
A guard that cannot be obeyed is a refusal, and no run starts while there is one.
"""
